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
    annotators = len(np.unique(pairs.annotator))
    if annotators < _FEWEST_GROUPS:
        return gain_over_judgments(gains, pairs)
    variance = _squared_sums(gains - gains.mean(), pairs.annotator) * annotators / (annotators - 1)
    return _gain(gains, variance, annotators - 1)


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
    alone, judged = float(np.square(residuals).sum()), judgments(pairs)
    variances = [alone, _squared_sums(residuals.repeat(2), judged.ravel()) - alone]
    if usual_unit(pairs) == "prompt":
        prompts = len(np.unique(prompt := prompt_groups(pairs)[pairs.prompt]))
        variances.append(_squared_sums(residuals, prompt) * prompts / (prompts - 1))
    return max(variances)


def _squared_sums(residuals: np.ndarray, group: np.ndarray) -> float:
    return float(np.square(np.bincount(np.unique(group, return_inverse=True)[1], residuals)).sum())


def _gain(gains: np.ndarray, variance: float, freedom: int) -> Gain:
    mean, error = float(gains.mean()), math.sqrt(variance) / len(gains)
    if freedom < 1:
        return Gain(mean, math.inf, -math.inf, math.inf, 1.0)
    half = float(stats.t.ppf(0.975, freedom)) * error
    p = float(stats.t.sf(mean / error, freedom)) if error else float(mean <= 0)
    return Gain(mean, error, mean - half, mean + half, p)
