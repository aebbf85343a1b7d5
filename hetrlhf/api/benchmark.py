"""`hetrlhf.benchmark`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hetrlhf.analysis.candidates import Extras, Heads, named_heads
from hetrlhf.analysis.study import in_settings, measured
from hetrlhf.api.encoders import default_backbone, frozen_backbone
from hetrlhf.api.training_rows import read_preferences
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.ratings import require_variation
from hetrlhf.models.config import BackboneConfig


def benchmark(
    data: Source,
    heads: Heads = "lore,pal,vpl",
    backbone: str | Path | None = None,
    *,
    seeds: Iterable[int] = (0, 1, 2),
    columns: Mapping[str, str] | None = None,
    features: str | Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """Some heads against ours, on `compare`'s features and folds: a row for each seed, setting and model.

    The settings are `known_text`, `new_text` and `new_people`, where the table has enough of each. A row has
    `accuracy`, `log_loss`, and `over_shared`: the paired gain in each, with its interval and p. Only the
    backbone's top layer is read, so that every head has the same features.
    """
    feedback, extras = read_preferences(data, columns, "benchmark", features), Extras(named_heads(heads))
    require_variation(feedback)
    config = BackboneConfig(str(backbone or default_backbone(feedback)), frozen=1)
    config.require_something_to_read(feedback)
    representation = frozen_backbone(config, feedback, "fp32").represent(feedback)
    return [
        {"seed": seed, "setting": setting, "model": name, "comparisons": len(held.pairs)} | row
        for seed in seeds
        for setting, held in in_settings(representation, feedback.pairs(), seed, extras).items()
        if held
        for name, row in measured(held, extras.heads).items()
    ]
