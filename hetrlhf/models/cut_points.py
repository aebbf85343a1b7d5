"""Newton's method for the cut points of an ordered scale, and for each rater's noise on it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.functional.likelihoods import comparison_derivatives
from hetrlhf.models.pairs import Pairs

_FAR = 1e3  # stands for an infinite cut point, whose product with 0 would be NaN
_LONGEST_STEP = 0.5
_INFORMATION = 1.0  # of a typical rating, about the log of its rater's noise
_NARROWEST = 1e-3


def bounds(cuts: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """The cut points below and above each level: [levels - 1], [...] -> [...] twice."""
    return pad(cuts, (1, 0), value=-_FAR)[level], pad(cuts, (0, 1), value=_FAR)[level]


def improved(
    cuts: Tensor,
    dispersions: Tensor,
    records: Pairs,
    level: Tensor,
    margins: Tensor,
    doubts: Tensor,
    prior_ratings: float,
    population: bool,
) -> tuple[Tensor, Tensor]:
    """One step on `ordinal_loss`, for `cuts` [levels - 1] and `dispersions` [raters + 1].

    `margins` have the variances `doubts`; they and `level` are [records]. The cuts keep their mean and
    spread, which set the margins' units. They and the last dispersion move only if `population`.
    """
    gain, (lower, upper) = dispersions[records.member].rsqrt(), bounds(cuts, level)
    over, under = gain * (margins - lower), gain * (margins - upper)
    over_slope, over_bend = comparison_derivatives(over, torch.ones(()))
    under_slope, under_bend = comparison_derivatives(under, torch.zeros(()))
    gap = (gain * (upper - lower)).clamp(max=50)
    squeeze = 1 / gap.expm1()  # the slope of the part that a narrow level adds
    gap_bend = squeeze * (1 + squeeze)

    # In the log of each rater's gain, shrunk toward a common one.
    slope = (
        over * over_slope + under * under_slope - gap * squeeze + doubts * gain**2 * (over_bend + under_bend)
    )
    bend = over**2 * over_bend + under**2 * under_bend + gap**2 * gap_bend + slope.clamp(min=0)
    slope, bend = (
        records.member.bincount(records.weight * own, len(dispersions)).float() for own in (slope, bend)
    )
    logs, prior = -dispersions.log() / 2, prior_ratings * _INFORMATION
    pulls, shrink = bend * logs - slope, prior / (bend + prior)
    shrink[-1] = 1
    common = logs[-1]
    if population:
        common = common + (shrink @ (pulls - bend * common) / (shrink @ bend + 1)).clamp(
            -_LONGEST_STEP, _LONGEST_STEP
        )
    wanted = (pulls + prior * common) / (bend + prior)
    wanted[-1] = common
    dispersions = (-2 * (logs + (wanted - logs).clamp(-_LONGEST_STEP, _LONGEST_STEP))).exp()
    if not population:
        return cuts, dispersions

    def by_level(values: Tensor, power: int) -> Tensor:
        return level.bincount(records.weight * gain**power * values, len(cuts) + 1).float()

    gradient = by_level(squeeze - over_slope, 1)[1:] - by_level(squeeze + under_slope, 1)[:-1]
    diagonal = by_level(over_bend + gap_bend, 2)[1:] + by_level(under_bend + gap_bend, 2)[:-1]
    between = by_level(gap_bend, 2)[1:-1]
    step = torch.linalg.solve((diagonal + 1).diag() - between.diag(1) - between.diag(-1), gradient)
    gaps = (cuts - step).diff().clamp(cuts.diff() / 2, cuts.diff() * 2).clamp(min=_NARROWEST)
    moved = pad(gaps.cumsum(0), (1, 0))
    return cuts.mean() + (moved - moved.mean()) * cuts.std() / moved.std(), dispersions
