"""From settings to a module, a DataModule and a Trainer."""

import os
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from hetrlhf.api.arguments import Setting, as_list, one_line, option, read_config
from hetrlhf.api.parsing import make_parser, parse, recorded
from hetrlhf.api.run_directory import BEST_CHECKPOINT, LAST_CHECKPOINT
from hetrlhf.errors import InputError
from hetrlhf.runs.manifest import is_run
from hetrlhf.runtime.packed_model import fastest_dtype
from hetrlhf.training.best_checkpoint import BestCheckpoint
from hetrlhf.training.last_checkpoint import LastCheckpoint
from hetrlhf.training.progress import ProgressLines
from hetrlhf.training.trainer_settings import require_supported

_TOKENIZER = "model.backbone.tokenizer"


class Configured:
    """Parses, seeds and builds, and runs nothing."""

    def __init__(self, settings: list[Setting]) -> None:
        options = {each.name: each.value for each in settings if each.config is None}
        if "model.backbone.name" in options and _TOKENIZER not in options:
            settings = [*settings, Setting(_TOKENIZER, None)]  # a config's is for the config's model
        table = options.get("data.path")
        if in_memory := not isinstance(table, str | os.PathLike | None):
            settings = [s._replace(value="(a table in memory)") if s.value is table else s for s in settings]
        parser = make_parser()
        self.config = config = parse(parser, settings)
        self._settle()
        try:
            if config.seed_everything is not False:
                seed = None if config.seed_everything is True else config.seed_everything
                config.seed_everything = seed_everything(seed, workers=True, verbose=False)
            self.stored = yaml.safe_dump(recorded(config), sort_keys=False, allow_unicode=True)
            """Every setting, as YAML that is safe to share."""
            built = parser.instantiate(config)
            self.model, self.datamodule = built.model, built.data
            self.trainer = self._trainer(vars(built.trainer))
        except (ValueError, TypeError, MisconfigurationException) as error:
            places = dict.fromkeys(each.config.name for each in settings if each.config)
            raise _explained(error, " or ".join([*places, "the options"])) from None
        if in_memory:
            self.datamodule.path = table
        require_supported(self.trainer)
        if self.model.backbone_config.trust_remote_code and "model.backbone.trust_remote_code" not in options:
            _require_own_configs(settings)

    @classmethod
    def of(cls, configs: Sequence[str | Path], options: Mapping[str, Any]) -> Self:
        """`options` override the configs, by dotted name."""
        layers = [*map(read_config, configs), *(option(*each) for each in options.items())]
        return cls([setting for layer in layers for setting in layer])

    def _settle(self) -> None:
        """Fill in what the settings leave to the moment and the machine."""
        config, trainer = self.config, self.config.trainer
        if config.resume and not config.run_dir:
            raise InputError("--resume needs --run_dir, the folder to go on with")
        fresh = f"lightning_logs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.run_dir = Path(config.run_dir or Path(trainer.default_root_dir or "", fresh))
        if trainer.precision is None:
            on_gpu = torch.cuda.is_available() and trainer.accelerator != "cpu"
            native = fastest_dtype(torch.device("cuda" if on_gpu else "cpu")) == torch.bfloat16
            trainer.precision = "bf16-mixed" if native else "32-true"

    def _trainer(self, given: dict[str, Any]) -> Trainer:
        callbacks = [_adopted(each, self.run_dir) for each in as_list(given["callbacks"])]
        own: dict[str, Any] = {"callbacks": callbacks, "default_root_dir": self.run_dir}
        if given["max_epochs"] is None and given["max_steps"] == -1:
            own["max_epochs"] = 1
        if given["accelerator"] == "auto" and not torch.cuda.is_available():
            own["accelerator"] = "cpu"  # and not a Mac's MPS
        monitors = [
            (str(each.monitor), each.mode)
            for each in callbacks
            if isinstance(each, EarlyStopping | ModelCheckpoint) and "validation/" in (each.monitor or "")
        ]
        if self.model.monitor and given["enable_checkpointing"] is not False:
            monitors.append(self.model.monitor)
        if monitors:
            callbacks.append(BestCheckpoint(self.run_dir / BEST_CHECKPOINT, *monitors[0]))
        if given["enable_checkpointing"] is not False:
            callbacks.append(LastCheckpoint(self.run_dir / LAST_CHECKPOINT, self.config.checkpoint_minutes))
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if given["enable_progress_bar"] is not False and not has_bar:
            own["enable_progress_bar"] = drawn = given["enable_progress_bar"] or sys.stdout.isatty()
            callbacks.append(TQDMProgressBar() if drawn else ProgressLines())
        if given["logger"] in (None, True):
            own["logger"] = TensorBoardLogger(self.run_dir, name="", version="", default_hp_metric=False)
        return Trainer(**given | own)


def _adopted(callback: Any, run_dir: Path) -> Any:
    """A callback of the user's own, fitted into the run."""
    if isinstance(callback, EarlyStopping | ModelCheckpoint) and "/" not in (callback.monitor or "/"):
        raise InputError(
            f"trainer.callbacks: no metric is logged as '{callback.monitor}'; they are named as in "
            "TensorBoard, such as validation/log_loss for a reward and validation/loss for DPO"
        )
    checkpoints = (run_dir / LAST_CHECKPOINT.parent).resolve()
    if (
        isinstance(callback, ModelCheckpoint)
        and Path(callback.dirpath or checkpoints).resolve() == checkpoints
    ):
        callback.CHECKPOINT_NAME_LAST = "latest"  # last.ckpt is the run's own
    return callback


def _require_own_configs(settings: list[Setting]) -> None:
    """A run folder may be a stranger's, so its config cannot be what lets a model's code run."""
    for path in {each.config for each in settings if each.config}:
        if is_run(path.parent) or (path.parent / LAST_CHECKPOINT).exists():
            raise InputError(
                f"{path}: a run folder cannot switch on trust_remote_code; if you trust the model's "
                "code, pass --model.backbone.trust_remote_code true"
            )


def _explained(error: BaseException, places: str) -> InputError:
    """Why a class refused its arguments. jsonargparse wraps that in the types that it tried."""
    while not isinstance(error, InputError) and error.__cause__:
        error = error.__cause__
    return error if isinstance(error, InputError) else InputError(f"{places}: {one_line(error)}")
