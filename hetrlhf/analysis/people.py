"""Annotators who stand out in their held-out labels."""

import math

import numpy as np
from scipy import stats

from hetrlhf.analysis.validation import HeldOut
from hetrlhf.metrics.comparisons import FEWEST_RECORDS
from hetrlhf.models.pairs import shown_sides

_FALSE_DISCOVERIES, _FALSE_LEADS = 0.05, 0.2
_CLEAR_SHARE, _ALWAYS = 0.6, 0.95  # shares of a person's choices
_RANDOM_ODDS = 10
_FEWEST_FOR_RANDOM = 15  # with fewer, a run of bad luck is the likelier story
_PRIOR_LABELS = 10


def left_share(held: HeldOut) -> np.ndarray:
    """How often each chose `response_a`, where the table gives sides; else a half: [annotators]."""
    counted = _sided_weight(held)
    total = held.by_annotator(counted)
    return 0.5 + held.by_annotator(counted * np.sign(held.pairs.values[:, 0] - 0.5) / 2) / total.clip(
        min=1e-9
    )


def leaning(held: HeldOut) -> np.ndarray:
    """Who chooses one side more often than their own taste explains: [annotators] bool.

    Nearly always taking one side is a lean even where a taste could mimic it.
    """
    counted, tilt = _sided_weight(held), left_share(held) - 0.5
    strength = held.by_annotator(counted * np.square(2 * held.pairs.values[:, 0] - 1))

    def excess(model: str) -> np.ndarray:
        surprise = held.by_annotator(counted * (held.pairs.values[:, 0] - held.predictions[model]))
        return np.sign(tilt) * 2 * surprise / np.sqrt(strength.clip(min=1))

    always = 0.5 + abs(tilt) >= _ALWAYS
    score = np.where(always, np.maximum(excess("pooled"), excess("shared")), excess("shared"))
    chance = (2 * stats.norm.sf(score)).clip(max=1)
    return (stats.false_discovery_control(chance) < _FALSE_DISCOVERIES) & (0.5 + abs(tilt) >= _CLEAR_SHARE)


def minority(held: HeldOut, leaning: np.ndarray) -> tuple[list[int], list[int]]:
    """Who opposes the pooled model more often than a coin would, clearest first.

    The first list allows for how many annotators were tried, and the second does not.
    """
    counted = held.weight * (held.pairs.values[:, 0] != 0.5)
    agreement = held.by_annotator(counted * (2 * held.correct("pooled") - 1))
    if agreement.sum() < (2 * _CLEAR_SHARE - 1) * counted.sum():  # there is no majority to oppose
        return [], []
    chance = stats.norm.cdf((agreement + 0.5) / np.sqrt(held.by_annotator(counted).clip(min=1)))
    chance = np.where(leaning, 1, chance)
    order = chance.argsort(kind="stable")
    suspects = order[chance[order] < _FALSE_DISCOVERIES]
    clear = stats.false_discovery_control(chance)[suspects] < _FALSE_LEADS
    return suspects[clear].tolist(), suspects.tolist()


def worst_served(held: HeldOut) -> np.ndarray:
    """Annotators by the pooled model's accuracy, shrunk so that a few unlucky labels do not lead the list."""
    correct = held.correct("pooled")
    shortfall = held.by_annotator(held.weight * (correct - correct.mean()))
    return _lowest(held, shortfall / (held.by_annotator(held.weight) + _PRIOR_LABELS), 0, FEWEST_RECORDS)


def look_random(held: HeldOut) -> np.ndarray:
    """Annotators whose held-out labels are far likelier from a coin than from a typical annotator.

    The predictions are the personal ones, so someone who steadily opposes the majority is not listed.
    """
    correct = held.correct("shared")
    typical = float(np.clip(correct.mean(), 0.5, 0.99))
    odds = correct * math.log(2 * typical) + (1 - correct) * math.log(2 * (1 - typical))
    return _lowest(held, held.by_annotator(held.weight * odds), -math.log(_RANDOM_ODDS), _FEWEST_FOR_RANDOM)


def _sided_weight(held: HeldOut) -> np.ndarray:
    return held.weight * shown_sides(held.pairs) * (held.pairs.values[:, 0] != 0.5)


def _lowest(held: HeldOut, score: np.ndarray, below: float, fewest: int) -> np.ndarray:
    """Those with `fewest` held-out labels or more and a `score` [annotators] under `below`, lowest first."""
    order, counts = score.argsort(kind="stable"), held.by_annotator(np.ones(len(held.pairs)))
    return order[((score < below) & (counts >= fewest))[order]]
