"""`hetrlhf.fit`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hetrlhf.api.configuration import Configured
from hetrlhf.api.isolation import process_restored
from hetrlhf.api.run_directory import LAST_CHECKPOINT, claimed, require_available
from hetrlhf.api.training_run import FitResult, staying_on_device, train
from hetrlhf.models.config import Format1Backbone
from hetrlhf.training.checkpoint_files import began_in_format_1


def fit(
    config: str | Path | Sequence[str | Path],
    settings: Mapping[str, Any] | None = None,
    *,
    run_dir: str | Path | None = None,
    resume: bool = False,
) -> FitResult:
    """Train as `hetrlhf fit` does. `settings` override the configs: `{"data.path": "votes.csv"}`.

    A value may be the object itself: a class, a partial, a function, or a table for `data.path`.
    """
    own = {name: value for name, value in (("run_dir", run_dir), ("resume", resume)) if value}
    configs = [config] if isinstance(config, str | Path) else config
    with process_restored():
        return fit_configured(Configured.of(configs, {**(settings or {}), **own}))


def fit_configured(configured: Configured) -> FitResult:
    module, data, trainer = configured.model, configured.datamodule, configured.trainer
    run_dir, resume = configured.run_dir, configured.config.resume
    if trainer.is_global_zero:
        require_available(run_dir, configured.stored, resume)
    else:
        logging.getLogger("hetrlhf").setLevel(logging.ERROR)  # the first rank speaks for all
    if resume and (run_dir / LAST_CHECKPOINT).exists() and began_in_format_1(run_dir / LAST_CHECKPOINT):
        data.as_format_1 = True
        module.backbone_config = Format1Backbone(**vars(module.backbone_config))
    module.prepare(data, trainer.strategy)
    claim = claimed(run_dir, configured.stored, resume) if trainer.is_global_zero else nullcontext()
    with claim, staying_on_device(module, trainer):
        return train(module, data, trainer, run_dir, resume)
