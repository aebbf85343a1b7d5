"""The frozen backbone of `compare`: which one by default, and how long it will take."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetrlhf.feedback.records import Feedback, Prompt
from hetrlhf.models.config import NO_BACKBONE, BackboneConfig
from hetrlhf.runs.manifest import source_config
from hetrlhf.runtime.config import Precision

if TYPE_CHECKING:
    from hetrlhf.models.backbone import Backbone

logger = logging.getLogger(__name__)

QUICK_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
STRONG_BACKBONE = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u024f\u1e00-\u1eff]{2}")  # one such letter may be a symbol
_MOST_IN_OTHER_SCRIPTS = 0.02
_SAMPLED_TEXTS = 2000
_MOST_FOR_STRONG = 250_000  # characters: about a minute on two cores
_OPERATIONS_A_SECOND, _CHARACTERS_A_TOKEN = 6e10, 4  # on one core
_WORTH_A_WARNING = 20  # seconds


def default_backbone(feedback: Feedback) -> str:
    """The English encoders read other scripts as unknown tokens. The strong one has 8 times the work."""
    for texts in (map(_text, sampled(feedback.prompts)), sampled(feedback.responses)):
        foreign = [bool(_OTHER_SCRIPT.search(text)) for text in texts]
        if sum(foreign) > _MOST_IN_OTHER_SCRIPTS * len(foreign):
            return MULTILINGUAL_BACKBONE
    return STRONG_BACKBONE if _characters(feedback) <= _MOST_FOR_STRONG else QUICK_BACKBONE


def backbone_names(given: str | Path | Sequence[str | Path] | None) -> list[str]:
    """One name, or several in a list or with commas between them."""
    if isinstance(given, Path) or (isinstance(given, str) and Path(given).is_dir()):
        return [str(given)]
    names = given.split(",") if isinstance(given, str) else given or ()
    return [*dict.fromkeys(filter(None, (str(name).strip() for name in names)))]


def frozen_backbone(config: BackboneConfig, feedback: Feedback, precision: Precision) -> "Backbone":
    from hetrlhf.models.backbone import open_backbone
    from hetrlhf.runtime.devices import chosen_device, working_on

    if config.name != NO_BACKBONE:
        logger.info(f"Reading the texts with {' and '.join([config.name, *config.also])}.")
    with working_on(chosen_device()):
        backbone = (
            open_backbone(source_config(config, for_reward=True)).fit_columns(feedback).place(precision)
        )
    if config.name != NO_BACKBONE and (seconds := _seconds(backbone, feedback)) > _WORTH_A_WARNING:
        quicker = f" --backbone {QUICK_BACKBONE} is quicker, for English." * (config.name != QUICK_BACKBONE)
        logger.info(f"That takes roughly {in_time(seconds)}, unless they are in the cache.{quicker}")
    return backbone


def in_time(seconds: float) -> str:
    return f"{seconds / 60:,.0f} minutes" if seconds > 100 else f"{round(seconds, -1):.0f} seconds"


def sampled(texts: list[Any]) -> list[Any]:
    return texts[:: len(texts) // _SAMPLED_TEXTS + 1]


def _seconds(backbone: "Backbone", feedback: Feedback) -> float:
    """To encode the table on this CPU; 0 on a GPU."""
    import torch

    if backbone.model.device.type != "cpu":
        return 0
    weights = sum(
        weight.numel()
        for own in (backbone, *backbone.others)
        for layer in own.passes.layers
        for weight in layer.parameters()
    )
    operations = 2 * weights * _characters(feedback) / _CHARACTERS_A_TOKEN
    return operations / (_OPERATIONS_A_SECOND * torch.get_num_threads())


def _characters(feedback: Feedback) -> int:
    return sum(map(len, {*feedback.responses})) + sum(len(_text(prompt)) for prompt in feedback.prompts)


def _text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else " ".join(text for _, text in prompt)
