"""How each person uses a rating scale. None of it is disagreement."""

from typing import Any

import numpy as np
import torch
from scipy import stats

from hetrlhf.feedback.ratings import of_axis
from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.models.head import POPULATION, Head
from hetrlhf.models.representation import Representation

_FALSE_DISCOVERIES = 0.05
_FEWEST_RATINGS = 10
_CLEAR_OFFSET = 0.25  # of the standard deviation of all ratings
_CLEAR_RATIO = 1.5  # to the median rater's spread, or correlation


def rater_habits(head: Head, representation: Representation, ratings: Feedback) -> dict[str, Any]:
    """Everyone's figures, under `raters`, and under `habits` the ids of those who stand out, clearest first.

    `head` has a member for each annotator. A rater's `offset` is from the population's rating of the same
    texts. Their `spread` is the standard deviation of their ratings, and `consistency` the correlation of
    those with their own model's, so that someone who steadily opposes the rest is not called noisy.
    """
    assert head.raters is not None
    named = (ratings := of_axis(ratings)).select(ratings.annotator != ANONYMOUS)
    people, who = np.unique(named.annotator, return_inverse=True)
    ids, given = (
        [named.annotators[at] for at in people],
        named.values[:, 0].clip(head.raters.low, head.raters.high),
    )
    item, member = torch.from_numpy(named.items[:, 0]), torch.from_numpy(named.annotator)
    own, usual = (
        head.expected_ratings(representation, item, whose)[:, 0].numpy()
        for whose in (member, torch.full_like(member, POPULATION))
    )
    counts = np.bincount(who)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(who, values) / counts

    def covariance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return mean((first - mean(first)[who]) * (second - mean(second)[who]))

    offset, spread = mean(given - usual), np.sqrt(covariance(given, given))
    consistency = covariance(given, own) / (spread * np.sqrt(covariance(own, own))).clip(min=1e-12)
    figures = {"ratings": counts, "offset": offset, "spread": spread, "consistency": consistency}
    rows = zip(*(column.tolist() for column in figures.values()), strict=True)
    raters = {name: dict(zip(figures, row, strict=True)) for name, row in zip(ids, rows, strict=True)}
    if (enough := counts >= _FEWEST_RATINGS).sum() < 2:
        return {"raters": raters, "habits": {}}

    def standing_out(scores: np.ndarray, clear: np.ndarray) -> list[str]:
        """`scores` are t statistics."""
        chance = stats.false_discovery_control(stats.t.sf(scores[enough], counts[enough] - 1))
        found = np.flatnonzero(enough)[(chance < _FALSE_DISCOVERIES / 2) & clear[enough]]
        return [ids[at] for at in found[np.argsort(-scores[found], kind="stable")]]

    error = np.sqrt(covariance(given - usual, given - usual).clip(min=given.var() / 100) / counts)
    # Someone who opposes the rest rates their favourites low, which is a taste.
    higher = (offset - np.median(offset[enough])) * (covariance(given, usual) > -1e-9)
    ratio = spread.clip(min=1e-12) / max(np.median(spread[enough]), 1e-12)
    wider = np.log(ratio) * np.sqrt(2 * counts) * (not head.raters.votes)  # a vote's follows from its mean
    typical = np.median(consistency[enough])
    looser = np.arctanh(min(typical, 0.99)) - np.arctanh(consistency.clip(-0.99, 0.99))
    habits = {
        "harsh": standing_out(-higher / error, -higher >= _CLEAR_OFFSET * given.std()),
        "lenient": standing_out(higher / error, higher >= _CLEAR_OFFSET * given.std()),
        "narrow": standing_out(-wider, ratio <= 1 / _CLEAR_RATIO),
        "wide": standing_out(wider, ratio >= _CLEAR_RATIO),
        "noisy": standing_out(
            looser * np.sqrt((counts - 3).clip(min=0)), (consistency <= typical / _CLEAR_RATIO) & (spread > 0)
        ),
    }
    return {"raters": raters, "habits": {name: ids for name, ids in habits.items() if ids}}
