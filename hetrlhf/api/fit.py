"""`hetrlhf.fit`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hetrlhf.api.arguments import apart_from_table, fit_arguments
from hetrlhf.api.configuration import Configured
from hetrlhf.api.run_directory import LAST_CHECKPOINT, claimed, require_available
from hetrlhf.api.training_run import FitResult, train
from hetrlhf.feedback.io.sources import Source
from hetrlhf.models.config import Format1Backbone
from hetrlhf.modules import ShardedStrategy
from hetrlhf.training.checkpoint_files import began_in_format_1


def fit(
    config: str | Path | Sequence[str | Path],
    settings: Mapping[str, Any] | None = None,
    *,
    run_dir: str | Path | None = None,
    resume: bool = False,
) -> FitResult:
    """Train as `hetrlhf fit` does. `settings` override the configs: `{"data.path": "votes.csv"}`.

    `data.path` may also be a DataFrame, a Dataset or rows.
    """
    configs = [config] if isinstance(config, str | Path) else config
    settings, table = apart_from_table(settings or {})
    arguments = fit_arguments(configs, settings | ({"run_dir": run_dir} if run_dir else {}))
    return fit_from_arguments([*arguments, "--resume"] if resume else arguments, table)


def fit_from_arguments(arguments: list[str], table: Source = None) -> FitResult:
    """`table`, which is in memory, stands for `data.path`."""
    configured = Configured(arguments)
    if table is not None:
        configured.datamodule.path = table
    run_dir, trainer, resume = configured.run_dir, configured.trainer, configured.config.resume
    config = configured.stored_config()
    if trainer.is_global_zero:
        require_available(run_dir, config, resume)
    else:
        logging.getLogger("hetrlhf").setLevel(logging.ERROR)  # the first rank speaks for all
    if resume and (run_dir / LAST_CHECKPOINT).exists() and began_in_format_1(run_dir / LAST_CHECKPOINT):
        configured.datamodule.as_format_1 = True
        configured.model.backbone_config = Format1Backbone(**vars(configured.model.backbone_config))
    configured.model.prepare(configured.datamodule, isinstance(trainer.strategy, ShardedStrategy))
    with claimed(run_dir, config, resume) if trainer.is_global_zero else nullcontext():
        return train(configured.model, configured.datamodule, trainer, run_dir, resume)
