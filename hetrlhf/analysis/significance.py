"""Paired tests on comparisons that are not independent of each other."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from hetrlhf.feedback.identity import judgments, prompt_groups
from hetrlhf.feedback.records import Feedback
from hetrlhf.feedback.splits import usual_unit

_FEWEST_GROUPS = 5


@dataclass(frozen=True)
class Gain:
    """A mean of paired differences, with its 95% interval and the one-sided p of its being 0 or less."""

    mean: float
    error: float
    low: float
    high: float
    p: float


def gain_over_annotators(gains: np.ndarray, pairs: Feedback) -> Gain:
    """Would other annotators like these show the gain? `gains` is [pairs].

    Annotators are the independent units. With too few of them for that, it is `gain_over_judgments`.
    """
    annotators, whose = np.unique(pairs.annotator, return_inverse=True)
    if len(annotators) < _FEWEST_GROUPS:
        return gain_over_judgments(gains, pairs)
    return _gain(gains, _clustered(gains - gains.mean(), whose), len(annotators) - 1)


def gain_over_judgments(gains: np.ndarray, pairs: Feedback) -> Gain:
    """Would more labels from these same annotators show the gain? `gains` is [pairs]."""
    if not len(gains):
        return Gain(0.0, math.inf, -math.inf, math.inf, 1.0)
    return _gain(gains, variance_of_sum(gains - gains.mean(), pairs), len(gains) - 1)


def variance_of_sum(residuals: np.ndarray, pairs: Feedback) -> float:
    """Of `residuals` [pairs], whose mean is zero.

    Two comparisons may err together if they share one annotator's judgment of a text (the dyadic variance
    of Aronow, Samii and Assenova 2015), or if they share a prompt; the larger variance is taken.
    """
    judged, prompt = _groupings(pairs)
    alone = float(np.square(residuals).sum())
    dyadic = float(np.square(np.bincount(judged, residuals.repeat(2))).sum()) - alone
    return max(alone, dyadic, 0 if prompt is None else _clustered(residuals, prompt))


def _groupings(pairs: Feedback) -> tuple[np.ndarray, np.ndarray | None]:
    """Numbers from 0 for the judgments [2 * pairs] and, where prompts are many, for the prompts [pairs].

    They take far longer than a variance, and tests come in runs on the same pairs, so the last are kept.
    """
    last, judged, prompt = pairs.memo.get(_groupings, (None, None, None))
    if last is not pairs:
        judged, prompt = np.unique(judgments(pairs).ravel(), return_inverse=True)[1], None
        if usual_unit(pairs) == "prompt":
            prompt = np.unique(prompt_groups(pairs)[pairs.prompt], return_inverse=True)[1]
        pairs.memo[_groupings] = pairs, judged, prompt
    return judged, prompt


def _clustered(residuals: np.ndarray, group: np.ndarray) -> float:
    """The variance of their sum, if only those of one `group` err together. No group's number is skipped."""
    sums = np.bincount(group, residuals)
    return float(np.square(sums).sum()) * len(sums) / (len(sums) - 1)


def _gain(gains: np.ndarray, variance: float, freedom: int) -> Gain:
    mean, error = float(gains.mean()), math.sqrt(variance) / len(gains)
    if freedom < 1:
        return Gain(mean, math.inf, -math.inf, math.inf, 1.0)
    half = float(stats.t.ppf(0.975, freedom)) * error
    p = float(stats.t.sf(mean / error, freedom)) if error else float(mean <= 0)
    return Gain(mean, error, mean - half, mean + half, p)
