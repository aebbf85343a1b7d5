"""The test of disagreement: do people predictably choose the opposite of what the others would?

With one taste, however careless anyone is, the better response is chosen at least half of the time. So where
a person's own model and the common one part, theirs can be right more often only if tastes differ.
"""

import math

import numpy as np
from scipy import stats

from hetrlhf.analysis.significance import variance_of_sum
from hetrlhf.analysis.validation import FOLDS, PEERS, HeldOut

MINORITY = 0.2
"""The difference worth finding: this share of the annotators, who oppose the rest."""
# Two labels in different folds each help to predict the other, so their agreement is counted twice.
FOLD_OVERLAP = 2
_EVIDENCE_TO_FLIP = 1.3  # standard errors by which a person's training labels must oppose the rest


def reversal_score(held: HeldOut, leaning: np.ndarray) -> float:
    """A z score, about standard normal or lower under one taste. `leaning` [annotators] favour a side.

    It counts the comparisons on which the personal model contradicts both the pooled one and the person's
    peers. The peers keep a taste that depends on the prompt from passing for a personal one.
    """
    own, pooled, peers = (held.predictions[name] - 0.5 for name in ("shared", "pooled", PEERS))
    stakes = own * held.weight * ((own * pooled < 0) & (own * peers < 0))
    win = held.pairs.values[:, 0]
    habit = held.by_annotator(win) / held.by_annotator(np.ones(len(win))).clip(min=1)
    gains = stakes * (win - np.append(np.where(leaning, habit, 0.5), 0.5)[held.pairs.annotator])
    variance = max(variance_of_sum(gains, held.pairs), float(np.square(stakes * (win - 0.5)).sum()))
    return float(gains.sum()) / math.sqrt(FOLD_OVERLAP * variance) if variance else 0.0


def expected_score(held: HeldOut, labels: np.ndarray, times: float = 1) -> float:
    """`reversal_score` if a MINORITY opposed the rest as steadily as the rest follow the pooled model.

    `labels` [annotators] are each one's judgments in the table. All are multiplied by `times`.
    """
    decided = held.pairs.values[:, 0] != 0.5
    steadiness = min(2 * float(held.correct("pooled")[decided].mean()) - 1, 0.95)
    trained = times * labels * (1 - 1 / FOLDS)
    learned = stats.norm.cdf(steadiness * np.sqrt(trained / (1 - steadiness**2)) - _EVIDENCE_TO_FLIP)
    tested = times * held.by_annotator(held.weight * decided * ~np.isnan(held.predictions[PEERS]))
    return steadiness * math.sqrt(MINORITY * float(tested @ learned) / FOLD_OVERLAP)
