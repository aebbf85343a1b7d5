"""A trained run's confidence sets and reward intervals.

A Bayesian head brings its own posterior. Any other head has the `Curvature` stored at the end of training.
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hetrlhf.convex.confidence import calibrated_radius, checked_level
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import group_indices
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.evidence import Curvature
from hetrlhf.models.head import POPULATION, Representation

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel


def by_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, floats_a_row: int, floats: int) -> Tensor:
    """`function(rows)` on about `floats` at a time, since items x members can be billions."""
    return torch.cat([function(chunk) for chunk in rows.split(max(floats // floats_a_row, 1))])


@torch.no_grad()
def member_ellipsoid(
    model: "RewardModel", member: int, level: float, bound: float | None = None
) -> Ellipsoid:
    """The default confidence set of one member's weights.

    A learned basis may be mostly noise, so the error of its first column counts as error of the weights.
    """
    head, weights = model.head, model.head.weights()[member]
    if isinstance(head, BayesianHead):
        precision = head.weight_covariances()[member].double().inverse()
        found = Ellipsoid.from_matrix(weights, precision, calibrated_radius(len(weights), level), bound)
    else:
        curvature = _curvature(model)
        radius = calibrated_radius(len(weights), level, int(curvature.labels[member]))
        found = curvature.ellipsoid(member, radius, bound)
    if (errors := head.scale_errors()) is None:
        return found
    errors = errors * found.centre[0]
    covariance = found.matrix().inverse() + errors.T @ errors / len(errors)
    return Ellipsoid.from_matrix(found.centre, covariance.inverse(), found.radius, bound)


@torch.no_grad()
def reward_intervals(
    model: "RewardModel", representation: Representation, item: Tensor, member: Tensor, level: float = 0.95
) -> Tensor:
    """Limits that hold each score of `Head.forward` with probability `level`: [n] twice -> [n, 2].

    Feedback cannot fix a reward's offset, so these take the member's mean training reward as known.
    """
    head, quantile = model.head, _quantile(level)
    if isinstance(head, BayesianHead):
        reach = quantile * head.reward_variance(representation, item, member).sqrt()
        return head(representation, item, member)[:, None] + torch.stack([-reach, reach], -1)
    basis, weights, limits = model.anchored_basis(representation), head.weights(), torch.empty(len(item), 2)
    for rows in group_indices(member.numpy()):
        whose, own = int(member[rows[0]]), basis[item[rows]]
        # The population's reward is the members' mean, and its error is at most their errors' mean.
        shares = model.member_weights().tolist() if whose == POPULATION else None
        parts = enumerate(shares) if shares else [(whose, 1.0)]
        reaches = sum(
            share * _reach(_curvature(model).ellipsoid(each, quantile), weights[each], own)
            for each, share in parts
        )
        limits[rows] = ((own + model.mean_basis) @ weights[whose])[:, None] + reaches
    return limits


def member_limits(model: "RewardModel", representation: Representation, level: float) -> Tensor:
    """Every member's `reward_intervals`, less its anchor: [items, 2, members]."""
    item, member = torch.cartesian_prod(torch.arange(len(representation)), torch.arange(len(model.members))).T
    limits = reward_intervals(model, representation, item, member, level)
    return limits.view(len(representation), -1, 2).mT - model.anchors()


def _reach(ellipsoid: Ellipsoid, weights: Tensor, basis: Tensor) -> Tensor:
    """From each reward to its limits, which cover both it and the best fit's interval: [n, k] -> [n, 2]."""
    error = ellipsoid.radius * ellipsoid.spread(basis).float()
    shift = basis @ (ellipsoid.centre.float() - weights)
    return torch.stack([(shift - error).clamp(max=0), (shift + error).clamp(min=0)], -1)


def _quantile(level: float) -> float:
    return -NormalDist().inv_cdf((1 - checked_level(level)) / 2)


def _curvature(model: "RewardModel") -> Curvature:
    if model.curvature is None or len(model.curvature.labels) != len(model.members):
        raise InputError("this model has no summary of its members' training records; call its `summarise`")
    return model.curvature
