"""An experiment's runs: each is trained once, however often the experiment is started."""

import gc
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import yaml

from hetrlhf.addresses import public_name
from hetrlhf.api.arguments import flattened, shipped_config
from hetrlhf.api.isolation import process_restored
from hetrlhf.api.run_directory import LAST_CHECKPOINT, METRICS, may_change
from hetrlhf.errors import InputError
from hetrlhf.experiments.plan import Plan, Stage, Start
from hetrlhf.files import require_unused, require_writable, write_json

logger = logging.getLogger(__name__)

_LEDGER = "runs.json"
BACKBONE = "model.backbone.name"
_TOKENIZER = "model.backbone.tokenizer"


@dataclass(frozen=True)
class Fit:
    folder: Path
    configs: list[Path]
    settings: dict[str, Any]

    @property
    def finished(self) -> bool:
        """`fit` writes the metrics last."""
        return (self.folder / METRICS).is_file()

    def metrics(self) -> dict[str, Any]:
        return read_json(self.folder / METRICS)

    def command(self) -> list[str]:
        """For a process of its own. Floats go as Python writes them, since JSON has no infinity."""
        options = [
            f"--{name}={value if isinstance(value, str | Path | float) else json.dumps(value)}"
            for name, value in (self.settings | {"run_dir": self.folder}).items()
        ]
        configs = [f"--config={path}" for path in self.configs]
        return [sys.executable, "-m", "hetrlhf", "fit", *configs, *options, "--resume"]


class Runs:
    """The runs of one experiment folder, in the order in which they train."""

    def __init__(self, plan: Plan, out: Path) -> None:
        require_writable(out)
        self.plan, self.out = plan, out.resolve()
        self.fits: dict[str, Fit] = {}
        if not (out / _LEDGER).is_file():
            require_unused(out)

    def add(self, labels: list[str], stage: Stage, settings: dict[str, Any]) -> Fit:
        """A run in the folder that `labels` name. `settings` yield to the stage's and the plan's own."""
        name = "/".join(re.sub(r"[^\w.-]+", "_", label.lower()).strip(".") or "_" for label in labels)
        if name in self.fits:
            raise InputError(f"two runs would share the folder {name}; give them different labels")
        if stage.config is None:
            raise InputError(f"the run {name} names no config")
        settings = settings | flattened(stage.settings) | flattened(self.plan.settings)
        if self.plan.in_process:
            settings |= {"trainer.devices": 1}
        configs = [shipped_config(path) for path in (stage.config, *self.plan.configs)]
        self.fits[name] = Fit(self.out / name, configs, settings)
        return self.fits[name]

    def starting_from(self, labels: list[str], start: Start) -> dict[str, Any]:
        """The backbone's settings for later runs: `start` itself or, if it has that stage, its SFT run."""
        own = {BACKBONE: start.name, _TOKENIZER: start.tokenizer}  # a config's tokenizer is another model's
        if start.sft is None:
            return own
        return {BACKBONE: self.add([*labels, "sft"], start.sft, own).folder, _TOKENIZER: None}

    def train(self) -> None:
        """Skip the finished runs, resume an interrupted one, and train the rest."""
        ledger = read_json(self.out / _LEDGER) if (self.out / _LEDGER).is_file() else {}
        waiting = {name: fit for name, fit in self.fits.items() if not fit.finished}
        self._require_well_formed(waiting)
        for name in self.fits.keys() - waiting.keys():
            self._require_unchanged(name, ledger.get(name, {}))
        if done := len(self.fits) - len(waiting):
            logger.info(f"{done} of {len(self.fits)} runs are finished already.")
        for number, (name, fit) in enumerate(waiting.items(), done + 1):
            logger.info(f"Run {number} of {len(self.fits)}: {name}")
            ledger[name] = self._described(fit)
            write_json(self.out / _LEDGER, ledger)
            self._train_one(fit)
            # Nothing resumes a finished run, and an 8B model's optimiser state is tens of gigabytes.
            shutil.rmtree(fit.folder / LAST_CHECKPOINT.parent, ignore_errors=True)

    def _train_one(self, fit: Fit) -> None:
        if self.plan.in_process:
            from hetrlhf.api.fit import fit as train

            train(fit.configs, fit.settings, run_dir=fit.folder, resume=True)
            gc.collect()  # a module and its Trainer refer to each other
        else:
            subprocess.run(fit.command(), check=False)
        if not fit.finished:
            raise InputError(f"the run {fit.folder} did not finish; the same command goes on from there")

    def _require_well_formed(self, waiting: dict[str, Fit]) -> None:
        """A misspelt setting of the last run should not come to light days after the first began."""
        for name, fit in waiting.items():
            from hetrlhf.api.configuration import Configured

            try:
                with process_restored():
                    Configured.of(fit.configs, fit.settings)
            except InputError as error:
                raise InputError(f"the run {name}: {error}") from None

    def _require_unchanged(self, name: str, before: dict[str, Any]) -> None:
        before = {setting: public_name(value) for setting, value in before.items()}
        now = self._described(self.fits[name])
        for setting in sorted(before.keys() | now.keys()):
            if before.get(setting, "None") != now.get(setting, "None"):
                raise InputError(
                    f"{self.out / name} was trained with {setting} {before.get(setting, 'unset')}, and it is "
                    f"now {now.get(setting, 'unset')}; choose another folder, or delete that run"
                )

    def _described(self, fit: Fit) -> dict[str, str]:
        """All that the plan says about what a run learns. It holds when the experiment's folder moves."""
        settings: dict[str, Any] = {}
        for path in fit.configs:
            settings |= flattened(yaml.safe_load(path.read_text()))
        return {
            name: public_name(str(value)).replace(f"{self.out}{os.sep}", "")
            for name, value in (settings | fit.settings).items()
            if not may_change(name, finished=True)
        }


def read_json(path: Path) -> dict[str, Any]:
    try:
        return orjson.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: damaged: {error}") from None
