"""The records that `compare` and `adapt` may learn from."""

from collections.abc import Iterable, Mapping

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.ratings import on_all_axes
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import PADDING, TEST, Feedback


def read_preferences(
    data: Source,
    columns: Mapping[str, str] | None,
    purpose: str,
    features: Iterable[str] | None = None,
) -> Feedback:
    """Comparisons, rankings or ratings, less test rows and records that say nothing; its notes count both.

    Of several rated axes, the main one comes first.
    """
    feedback = read_feedback(data, columns, features=features)
    require_kind(feedback, ("comparisons", "rankings", "ratings", "mixed"), purpose)
    feedback = without(feedback, feedback.split == TEST, "are test rows, which never train")
    if feedback.kind == "ratings":
        return on_all_axes(feedback)
    alike = ((feedback.items == feedback.items[:, :1]) | (feedback.items == PADDING)).all(axis=1)
    if feedback.kind == "mixed":
        alike &= feedback.items[:, 1] != PADDING
    return on_all_axes(without(feedback, alike, "do not have two different responses"))


def without(feedback: Feedback, unusable: np.ndarray, reason: str) -> Feedback:
    """Leave out the records marked in `unusable` [records], with a note; refuse if that is all of them."""
    if unusable.all():
        raise InputError(f"{feedback.source}: all {len(feedback):,} records {reason}")
    if not unusable.any():
        return feedback
    return feedback.select(~unusable).compact().noting(f"Left out {unusable.sum():,} records that {reason}.")
