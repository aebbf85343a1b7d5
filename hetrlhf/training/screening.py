"""What tokenising did to the records."""

import logging

import numpy as np

from hetrlhf.data.datamodule import leave_out
from hetrlhf.feedback.records import PADDING, TRAIN, Feedback
from hetrlhf.runtime.tokens import truncated_records
from hetrlhf.training.bank import TokenBank

logger = logging.getLogger(__name__)


def screened(feedback: Feedback, bank: TokenBank) -> tuple[Feedback, dict[str, int]]:
    """Leave out the training records whose responses all have the same tokens, and count the rest."""
    if truncated := truncated_records(feedback.part(TRAIN), bank.tokens):
        logger.info(f"{truncated:,} training records are cut to {bank.backbone.text.longest:,} tokens.")
    identical = (feedback.split == TRAIN) & (feedback.kind in ("comparisons", "rankings", "opinions"))
    distinct: dict[tuple[bytes, ...], int] = {}
    columns = (map(np.ndarray.tobytes, values) for values in feedback.features.values())
    read = zip((item.response for item in bank.tokens), *columns, strict=True)
    encoded = np.array([distinct.setdefault(item, len(distinct)) for item in read])[feedback.items]
    identical &= ((encoded == encoded[:, :1]) | (feedback.items == PADDING)).all(axis=1)
    feedback = leave_out(feedback, identical, "their responses are the same once tokenised and cut to length")
    training = feedback.part(TRAIN)
    counts = {"train_records": len(training), "train_tokens": bank.encoded_length(training)}
    return feedback, counts | {"truncated": truncated, "dropped": int(identical.sum())}
