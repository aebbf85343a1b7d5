"""What tokenising did to the records."""

import numpy as np

from hetrlhf.feedback.records import PADDING, Feedback
from hetrlhf.runtime.tokens import Tokens


def identical_as_encoded(feedback: Feedback, tokens: list[Tokens]) -> np.ndarray:
    """Preference records whose responses all have the same tokens, and so teach nothing: [records]."""
    if feedback.kind not in ("comparisons", "rankings", "opinions"):
        return np.zeros(len(feedback), bool)
    distinct: dict[bytes, int] = {}
    encoded = np.array([distinct.setdefault(item.response, len(distinct)) for item in tokens])[feedback.items]
    return ((encoded == encoded[:, :1]) | (feedback.items == PADDING)).all(axis=1)
