"""`hetrlhf.fit`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hetrlhf.api.arguments import fit_arguments, flattened
from hetrlhf.api.configuration import LAST_CHECKPOINT, Configured
from hetrlhf.api.opening import report_reading
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import SPLIT_NAMES, TEST, VALIDATION
from hetrlhf.files import atomic, require_unused, write_json
from hetrlhf.models.policy import Policy
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules import RewardModule
from hetrlhf.modules.baseline import pooled_baseline
from hetrlhf.runs.folder import save
from hetrlhf.runs.manifest import FORMAT_VERSION, MODEL_FOLDER

_CONFIG = "config.yaml"


@dataclass(frozen=True)
class FitResult:
    run_dir: Path
    model: RewardModel | Policy
    metrics: dict[str, Any]
    data_path: str | None
    is_main_process: bool


def fit(
    config: str | Path | Sequence[str | Path],
    settings: Mapping[str, Any] | None = None,
    *,
    run_dir: str | Path | None = None,
    resume: bool = False,
) -> FitResult:
    """Train as `hetrlhf fit` does. `settings` override the configs: `{"data.path": "votes.csv"}`."""
    configs = [config] if isinstance(config, str | Path) else config
    arguments = fit_arguments(configs, {**(settings or {}), **({"run_dir": run_dir} if run_dir else {})})
    return fit_from_arguments([*arguments, "--resume"] if resume else arguments)


def fit_from_arguments(arguments: list[str]) -> FitResult:
    configured = Configured(arguments)
    module, data, trainer, run_dir = (
        configured.model,
        configured.datamodule,
        configured.trainer,
        configured.run_dir,
    )
    config = configured.parser.dump(configured.config, skip_none=False)
    resuming = configured.config.resume and (run_dir / _CONFIG).exists()
    if resuming:
        _require_same_experiment(run_dir / _CONFIG, config)
    elif trainer.is_global_zero:
        require_unused(run_dir)
    module.prepare(data)
    if trainer.is_global_zero:
        with atomic(run_dir / _CONFIG) as scratch:
            scratch.write_text(config)
    checkpoint = run_dir / LAST_CHECKPOINT if resuming and (run_dir / LAST_CHECKPOINT).exists() else None
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)

    metrics = {"format_version": FORMAT_VERSION, **module.counts, "steps": trainer.global_step}
    model = module.finished_model
    _write_model(model, run_dir, trainer.is_global_zero)
    for split, run_split in ((VALIDATION, trainer.validate), (TEST, trainer.test)):
        if data.has(split):
            run_split(module, datamodule=data, verbose=False)
        if results := module.results.get(SPLIT_NAMES[split]):
            if isinstance(model, RewardModel):
                results["unseen_annotator_rows"] = report_reading(
                    model, data.feedback.part(split), notes=False
                )
            metrics[SPLIT_NAMES[split]] = results
    for name, baseline in (pooled_baseline(module) if isinstance(module, RewardModule) else {}).items():
        metrics[name]["pooled"] = baseline
    metrics["notes"] = data.feedback.notes
    if trainer.is_global_zero:
        write_json(run_dir / "metrics.json", metrics)
    return FitResult(run_dir, model, metrics, data.path, trainer.is_global_zero)


def _write_model(model: RewardModel | Policy, run_dir: Path, writes: bool) -> None:
    """A resumed run may have finished before; its old model goes only once the new one is whole."""
    if not writes:
        return
    staging = run_dir / ".saving"
    shutil.rmtree(staging, ignore_errors=True)
    save(model, staging)
    if (run_dir / MODEL_FOLDER).exists():
        (run_dir / MODEL_FOLDER).rename(staging / "replaced")
    (staging / MODEL_FOLDER).rename(run_dir / MODEL_FOLDER)
    shutil.rmtree(staging)


def _require_same_experiment(saved: Path, config: str) -> None:
    """The Trainer's settings may change on resuming, to train for longer; the model's and data's may not."""
    before, now = (flattened(yaml.safe_load(text)) for text in (saved.read_text(), config))
    for name in sorted(before.keys() & now.keys()):
        if (
            name.startswith(("model.", "data.", "seed_"))
            and name != "data.path"
            and before[name] != now[name]
        ):
            raise InputError(
                f"cannot resume {saved.parent}: {name} was {before[name]}, and is now {now[name]}"
            )
