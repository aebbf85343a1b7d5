"""Training a configured module, and writing its model and metrics into the run folder."""

import logging
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from hetrlhf.api.opening import report_reading
from hetrlhf.api.run_directory import LAST_CHECKPOINT, METRICS, STAGING
from hetrlhf.data.datamodule import FeedbackDataModule, repeating_training
from hetrlhf.feedback.records import SPLIT_NAMES, TEST, TRAIN, VALIDATION
from hetrlhf.files import write_json
from hetrlhf.models.policy import Policy
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules import FeedbackModule, RewardModule
from hetrlhf.modules.reward.baseline import pooled_baseline
from hetrlhf.runs.manifest import FORMAT_VERSION, MODEL_FOLDER
from hetrlhf.runtime.private import replaced
from hetrlhf.training.best_checkpoint import BestCheckpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitResult:
    run_dir: Path
    model: RewardModel | Policy
    metrics: dict[str, Any]
    data_path: str | None
    is_main_process: bool


@contextmanager
def staying_on_device(module: FeedbackModule, trainer: Trainer) -> Iterator[None]:
    """After each stage, Lightning would copy the weights and the optimiser's moments to the CPU."""
    teardown = trainer.strategy.teardown

    def in_place() -> None:
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        with replaced(module, "cpu", lambda: module):
            teardown()

    with replaced(trainer.strategy, "teardown", in_place):
        yield


def train(
    module: FeedbackModule, data: FeedbackDataModule, trainer: Trainer, run_dir: Path, resume: bool
) -> FitResult:
    checkpoint = run_dir / LAST_CHECKPOINT if resume and (run_dir / LAST_CHECKPOINT).exists() else None
    _round_limits(trainer, {split: len(data.loader(module.batching, split)) for split in SPLIT_NAMES})
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    except SIGTERMException:  # with checkpoints off; its exit status would say that the run had finished
        raise SystemExit(128 + signal.SIGTERM) from None
    run_dir = trainer.strategy.broadcast(run_dir)  # each rank has made up its own default name
    kept, notes = {}, list(module.notes)
    for best in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(best, BestCheckpoint) and (step := best.restore(module)) is not None:
            kept["kept_step"] = step
            notes.append(f"Kept the weights of step {step:,}, where {best.monitor} was best.")
    # A run resumed after its last step may not be finished.
    model, feedback = module.finish_fit(), module.rows.feedback
    metrics: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **module.counts,
        "steps": trainer.global_step,
        **kept,
    }
    _write_model(module, run_dir)
    for split, run_split in ((VALIDATION, trainer.validate), (TEST, trainer.test)):
        if (feedback.split == split).any():
            run_split(module, datamodule=data, verbose=False)
        if results := module.results.get(SPLIT_NAMES[split]):
            if isinstance(model, RewardModel):
                results["unseen_annotator_rows"] = report_reading(model, feedback.part(split), notes=False)
            metrics[SPLIT_NAMES[split]] = results
            if repeated := int(repeating_training(feedback, split).sum()):
                results["trained_records"] = repeated
    for name, baseline in (pooled_baseline(module) if isinstance(module, RewardModule) else {}).items():
        metrics[name]["pooled"] = baseline
    choices = {"layers": module.layers, "head": module.choice} if isinstance(module, RewardModule) else {}
    for part, choice in choices.items():
        if choice:
            metrics[part] = choice
            notes.append(f"Kept the {choice['kept']} {part}, {_grounds(choice['validation_log_loss'])}.")
    for note in notes:
        logger.info(note)
    metrics["notes"] = (*feedback.notes, *notes)
    if trainer.is_global_zero:
        write_json(run_dir / METRICS, metrics)
    source = None if data.path is None else feedback.source
    return FitResult(run_dir, model, metrics, source, trainer.is_global_zero)


def _grounds(losses: dict[str, float]) -> str:
    if not losses:
        return "by the number of training records, since there are no validation rows to choose on"
    return "by log loss on the validation rows: " + ", ".join(f"{name} {losses[name]:.3f}" for name in losses)


def _write_model(module: FeedbackModule, run_dir: Path) -> None:
    """A resumed run may have finished before; its old model goes only once the new one is whole."""
    staging = run_dir / STAGING
    module.save(staging)
    if module.trainer.is_global_zero:
        (run_dir / METRICS).unlink(missing_ok=True)
        if (run_dir / MODEL_FOLDER).exists():
            (run_dir / MODEL_FOLDER).rename(staging / "replaced")
        (staging / MODEL_FOLDER).rename(run_dir / MODEL_FOLDER)
        shutil.rmtree(staging)


def _round_limits(trainer: Trainer, batches: dict[int, int]) -> None:
    """Round a share up to one batch, and an interval down to an epoch.

    Users cannot foresee the number of batches, and Lightning would stop on these: for test rows, at the end.
    """
    for split, name in {TRAIN: "train", VALIDATION: "val", TEST: "test"}.items():
        if 0 < getattr(trainer, f"limit_{name}_batches") * batches[split] < 1:
            setattr(trainer, f"limit_{name}_batches", 1)
    limit = trainer.limit_train_batches
    epoch = min(limit, batches[TRAIN]) if isinstance(limit, int) else int(limit * batches[TRAIN])
    if trainer.check_val_every_n_epoch and getattr(trainer, "val_check_interval", 1.0) > epoch:
        trainer.val_check_interval = 1.0
