"""The records that `compare` and `adapt` may learn from."""

from collections.abc import Iterable, Mapping

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.rankings import implied_rankings
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import PADDING, TEST, Feedback


def read_preferences(
    data: Source, columns: Mapping[str, str] | None, purpose: str, features: Iterable[str] | None = None
) -> Feedback:
    """Comparisons or rankings, less test rows and records that compare nothing; its notes count both.

    Ratings give the rankings that they imply.
    """
    feedback = read_feedback(data, columns, features=features)
    require_kind(feedback, ("comparisons", "rankings", "ratings"), purpose)
    feedback = implied_rankings(without(feedback, feedback.split == TEST, "are test rows, which never train"))
    alike = ((feedback.items == feedback.items[:, :1]) | (feedback.items == PADDING)).all(axis=1)
    return without(feedback, alike, "do not have two different responses")


def without(feedback: Feedback, unusable: np.ndarray, reason: str) -> Feedback:
    """Leave out the records marked in `unusable` [records], with a note; refuse if that is all of them."""
    if unusable.all():
        raise InputError(f"{feedback.source}: all {len(feedback):,} records {reason}")
    if not unusable.any():
        return feedback
    return feedback.select(~unusable).compact().noting(f"Left out {unusable.sum():,} records that {reason}.")
