"""Which named scores people follow: the table's own numbers, and an existing reward."""

from typing import Any

import numpy as np

from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.models.representation import EXISTING, Representation


def followed_scores(
    representation: Representation, feedback: Feedback, cluster: np.ndarray | None
) -> dict[str, dict[str, Any]]:
    """The share of comparisons that each score's higher response wins: of `everyone`'s, and each cluster's.

    `cluster` is [annotators]. Ties and equal scores do not count; a share of no comparisons is None.
    """
    scores = {name: values[:, 0] for name, values in feedback.features.items() if values.shape[1] == 1}
    if (column := representation.layout.existing_column) is not None:
        scores = {EXISTING: representation.features[:, column].numpy()} | scores
    pairs, found = feedback.pairs(), {}
    groups = [] if cluster is None else range(cluster.max() + 1)
    own = np.append(() if cluster is None else cluster, ANONYMOUS).take(pairs.annotator, mode="wrap")
    for name, values in scores.items():
        first, second = values.take(pairs.items.T)
        follows = np.sign(first - second) * np.sign(pairs.values[:, 0] - 0.5)
        found[name] = {
            "everyone": _share(follows),
            "clusters": [_share(follows[own == group]) for group in groups],
        }
    return found


def _share(follows: np.ndarray) -> float | None:
    return float((follows > 0).sum() / np.count_nonzero(follows)) if follows.any() else None
