"""A table's features, for a command that tells the user what was cut to length."""

import logging
from typing import TYPE_CHECKING

from hetrlhf.feedback.records import Feedback

if TYPE_CHECKING:
    from hetrlhf.models.backbone import Backbone
    from hetrlhf.models.head import Representation

logger = logging.getLogger(__name__)


def represent(backbone: "Backbone", feedback: Feedback, notes: list[str] | None = None) -> "Representation":
    """`backbone.represent`, with a warning if texts were cut; it is also added to `notes`."""
    import torch

    from hetrlhf.models.backbone import describe
    from hetrlhf.models.tokens import truncated_records

    tokens = backbone.text.encode(feedback)
    if cut := truncated_records(feedback, tokens):
        logger.warning(note := f"{cut:,} records have a text cut to {backbone.config.max_length:,} tokens.")
        if notes is not None:
            notes.append(note)
    with torch.no_grad():
        return describe(feedback, backbone(tokens, progress=True).cpu())
