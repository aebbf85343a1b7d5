"""How format 1 chose validation rows. Its checkpoints resume only on the rows that they trained on."""

import numpy as np

from hetrlhf.feedback.records import ANONYMOUS, PADDING, Feedback


def positions(feedback: Feedback, generator: np.random.Generator) -> np.ndarray:
    """As `splits.positions`: [records, sides]."""

    def spread(labels: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(labels, return_inverse=True)
        return ((generator.permutation(len(distinct)) + 0.5) / len(distinct))[index].reshape(labels.shape)

    counts = np.bincount(feedback.prompt)
    if counts.sum() ** 2 >= 20 * np.square(counts).sum():
        return spread(feedback.prompt)[:, None]
    asked = np.column_stack([feedback.annotator, feedback.prompt, np.sort(feedback.items, axis=1)])
    whole = spread(np.unique(asked, axis=0, return_inverse=True)[1])[:, None]
    if feedback.kind != "comparisons":
        return whole
    vote = (feedback.annotator[:, None] - ANONYMOUS) * (len(feedback.responses) - PADDING) + feedback.items
    vote = np.unique(vote, return_inverse=True)[1].reshape(vote.shape)
    uses = np.bincount(vote.ravel())
    wins = np.bincount(vote.ravel(), np.hstack([feedback.values, 1 - feedback.values]).ravel())
    reused, one_sided = uses > 1, (wins == 0) | (wins == uses)
    return spread(vote) if uses[reused].sum() > vote.size / 2 and one_sided[reused].mean() > 0.95 else whole
