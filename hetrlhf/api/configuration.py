"""From configs and options to a module, a DataModule and a Trainer, by LightningCLI."""

import logging
import re
import sys
import time
import uuid
import warnings
from argparse import ArgumentError
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.callbacks.progress import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from hetrlhf.addresses import public_name
from hetrlhf.api.arguments import NEEDS_CONFIG, with_shipped_configs
from hetrlhf.api.run_directory import LAST_CHECKPOINT
from hetrlhf.data import FeedbackDataModule
from hetrlhf.errors import InputError
from hetrlhf.models.backbone import fastest_dtype
from hetrlhf.modules import FeedbackModule
from hetrlhf.runs.manifest import is_run
from hetrlhf.training.last_checkpoint import LastCheckpoint
from hetrlhf.training.progress import ProgressLines
from hetrlhf.training.trainer_settings import require_supported

_TRAINER_DEFAULTS = {
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
    "enable_model_summary": False,
}
_PARSER = {"prog": "hetrlhf fit", "parser_mode": "omegaconf+", "exit_on_error": False, "allow_abbrev": False}
# Each is about something that this package does on purpose.
_EXPECTED_WARNINGS = (
    "LightningCLI's args parameter",
    r"Found \d+ module\(s\) in eval mode",
    "Total length of .* is zero",
    "The .*compute.* method of metric",
    ".*LeafSpec",
)


class Configured(LightningCLI):
    """Parses and builds, and runs nothing."""

    def __init__(self, arguments: list[str]) -> None:
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        arguments, configs = with_shipped_configs(_with_nested_nulls(_with_awkward_values_joined(arguments)))
        arguments = _with_own_tokenizer(arguments)
        try:
            super().__init__(
                FeedbackModule,
                FeedbackDataModule,
                subclass_mode_model=True,
                save_config_callback=None,
                seed_everything_default=0,
                trainer_defaults=_TRAINER_DEFAULTS,
                auto_configure_optimizers=False,
                parser_kwargs=_PARSER,
                args=arguments,
                run=False,
            )
        except (ArgumentError, ValueError, TypeError, MisconfigurationException) as error:
            raise _explained(error, configs) from None
        require_supported(self.trainer)
        if self.model.backbone_config.trust_remote_code:
            _require_trust_from_user(arguments, configs)

    def stored_config(self) -> str:
        """Every setting, as YAML that is safe to share."""
        config = self.config.clone()
        for name, value in list(config.items()):
            if isinstance(value, str):
                config[name] = public_name(value)
        return self.parser.dump(config, skip_none=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--run_dir", type=str | None, help="the run folder (default: under lightning_logs/)"
        )
        parser.add_argument("--resume", action="store_true", help="go on from the folder's last checkpoint")
        parser.add_argument(
            "--checkpoint_minutes", type=float, default=10.0, help="between checkpoints; 0 is every step"
        )

    def before_instantiate_classes(self) -> None:
        if self.config.resume and not self.config.run_dir:
            raise InputError("--resume needs --run_dir, the folder to go on with")
        trainer = self.config.trainer
        fresh = f"lightning_logs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.run_dir = Path(self.config.run_dir or Path(trainer.default_root_dir or "", fresh))
        if trainer.precision is None:
            on_gpu = torch.cuda.is_available() and trainer.accelerator != "cpu"
            native = fastest_dtype(torch.device("cuda" if on_gpu else "cpu")) == torch.bfloat16
            trainer.precision = "bf16-mixed" if native else "32-true"

    def instantiate_trainer(self, **options: Any) -> Trainer:
        settings = self.config_init.trainer
        given = settings.callbacks or []
        callbacks = list(given) if isinstance(given, list) else [given]
        for callback in callbacks:
            _adopt(callback, self.run_dir / LAST_CHECKPOINT.parent)
        if settings.max_epochs is None and settings.max_steps == -1:
            options["max_epochs"] = 1
        if settings.accelerator == "auto" and not torch.cuda.is_available():
            options["accelerator"] = "cpu"  # and not a Mac's MPS
        if settings.enable_checkpointing is not False:
            callbacks.append(LastCheckpoint(self.run_dir / LAST_CHECKPOINT, self.config.checkpoint_minutes))
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if settings.enable_progress_bar is not False and not has_bar:
            options["enable_progress_bar"] = drawn = settings.enable_progress_bar or sys.stdout.isatty()
            callbacks.append(TQDMProgressBar() if drawn else ProgressLines())
        if settings.logger in (None, True):
            options["logger"] = TensorBoardLogger(self.run_dir, name="", version="", default_hp_metric=False)
        return super().instantiate_trainer(**options, callbacks=callbacks, default_root_dir=self.run_dir)


def _adopt(callback: Any, checkpoints: Path) -> None:
    """Fit a callback of the user's own into the run."""
    if isinstance(callback, EarlyStopping | ModelCheckpoint) and "/" not in (callback.monitor or "/"):
        raise InputError(
            f"trainer.callbacks: no metric is logged as '{callback.monitor}'; they are named as in "
            "TensorBoard, such as validation/log_loss for a reward and validation/loss for DPO"
        )
    if isinstance(callback, ModelCheckpoint) and Path(callback.dirpath or checkpoints).resolve() == (
        checkpoints.resolve()
    ):
        callback.CHECKPOINT_NAME_LAST = "latest"  # last.ckpt is the run's own


def _with_awkward_values_joined(arguments: list[str]) -> list[str]:
    """argparse would take the -inf or -1e-3 of `--model.alpha -inf` for a flag. Nulls are rewritten next."""
    joined: list[str] = []
    for argument in arguments:
        if joined and re.fullmatch(r"--[^=]+", joined[-1]) and re.match(r"-(\.?\d|\.?inf)|null$", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def _with_nested_nulls(arguments: list[str]) -> list[str]:
    """jsonargparse would hand the null of `--model.kl.target=null` on as the text None."""
    nested = r"^(--model\.[\w.]+)(?<!init_args)\.(\w+)=null$"
    return [re.sub(nested, r'\1={"\2": null}', argument) for argument in arguments]


def _with_own_tokenizer(arguments: list[str]) -> list[str]:
    """A config's tokenizer is for the config's model, and not for one that an option names instead."""
    given = {found[1] for each in arguments if (found := re.match(r"--model\.[\w.]*backbone\.(\w+)", each))}
    return (
        [*arguments, '--model.backbone={"tokenizer": null}']
        if given & {"name", "tokenizer"} == {"name"}
        else arguments
    )


def _require_trust_from_user(arguments: list[str], configs: list[Path]) -> None:
    """A run folder may be a stranger's, so its config cannot be what lets a model's code run."""
    if not any("trust_remote_code" in argument for argument in arguments):
        for path in configs:
            if is_run(path.parent) or (path.parent / LAST_CHECKPOINT).exists():
                raise InputError(
                    f"{path}: a run folder cannot switch on trust_remote_code; if you trust the model's "
                    "code, pass --model.backbone.trust_remote_code true"
                )


def _explained(error: BaseException, configs: list[Path]) -> InputError:
    """The parser's message, without its usage text and its list of types tried."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, InputError):
            return cause
        cause = cause.__cause__ or cause.__context__
    if stray := re.search(r'[Uu]nrecognized arguments: (.*)|Unable to load config "(.*)"', str(error)):
        return InputError(
            f"fit does not take {stray[1] or stray[2]!r} like this: name the model with --config, the table "
            "with --data.path, and the output with --run_dir (see `hetrlhf fit --help`)"
        )
    if not configs and "model" in str(error):
        return InputError(NEEDS_CONFIG)
    if unknown := re.search(
        r"(?:[Oo]ption|[Kk]ey) '([^']+)' is not (?:accepted|expected)|accept option '([^']+)'", str(error)
    ):
        name = unknown[1] or unknown[2]
        holders = [str(path) for path in configs if name.partition(".")[0] + ":" in path.read_text()]
        return InputError(
            f"{', '.join(holders) or 'options'}: unknown setting '{name}' (see `hetrlhf fit --help-all`)"
        )
    # Each level of a nested setting wraps the one inside it.
    *outer, innermost = re.split(r'Parser key "([^"]+)":', str(error))
    lines = [
        line.strip(" -") for line in re.sub(r"(?s)(Given value:[^\n]*).*", r"\1", innermost).splitlines()
    ]
    noise = (
        r"Errors:|Does not validate against|Subtypes:|Given value type|Given value: (Nested|\{)"
        r"|Expected a <class 'NoneType'>|$"
    )
    message = " ".join(line for line in lines if not re.match(noise, line))
    setting = f"{'.'.join(outer[1::2])}: " if outer else ""
    places = " or ".join([*(path.name for path in configs), "the options"])
    return InputError(f"{places}: {setting}{message:.240}")
