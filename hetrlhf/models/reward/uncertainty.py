"""Confidence sets and reward intervals, from a head's posterior."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hetrlhf.convex.confidence import calibrated_radius, share_limits
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.models.head import Head, with_population
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward.doubt import deviations, spreads

_NEGLIGIBLE = 1e-8  # of the largest variance


@torch.no_grad()
def member_ellipsoid(head: Head, member: int, level: float, bound: float | None = None) -> Ellipsoid:
    """The default confidence set of one member's weights.

    A learned basis may be mostly noise, so the error of its first column counts as error of the weights.
    """
    found, labels = head.posterior(member), int(head.laplace.labels[member]) if head.laplace else math.inf
    radius = calibrated_radius(len(found.centre), level, labels)
    if (errors := head.scale_errors()) is None:
        return replace(found, radius=radius, bound=bound)
    errors = errors * found.centre[0]
    covariance = found.matrix().inverse() + errors.T @ errors / len(errors)
    return Ellipsoid.from_matrix(found.centre, covariance.inverse(), radius, bound)


@torch.no_grad()
def reward_intervals(
    head: Head, representation: Representation, item: Tensor, member: Tensor, level: float = 0.95
) -> Tensor:
    """Limits that hold each score with probability `level`: [n] twice -> [n, 2].

    The posterior speaks for texts like those judged, and the limits widen with any further novelty.
    """
    errors = head.reward_errors(representation, item, member, z := deviations(level))
    if head.judged is not None:
        members, whose = member.unique(return_inverse=True)
        widening = z * (head.judged.novelty(representation) - 1).relu()[item] * spreads(head, members)[whose]
        errors = errors.hypot(widening[:, None]) * torch.tensor([-1, 1])
    return _with_overfitting(head, head(representation, item, member)[:, None] + errors, member, level)


def _with_overfitting(head: Head, limits: Tensor, member: Tensor, level: float) -> Tensor:
    """Stretch `limits` [n, 2] toward each member's anchor, as far as the reward may be noise."""
    if head.held_out_share is None:
        return limits
    anchors = with_population(head.anchors()[:, None], head.member_shares())[member]
    shrunk = anchors + share_limits(head.held_out_share, level)[0] * (limits - anchors)
    return torch.stack([limits[:, 0].minimum(shrunk[:, 0]), limits[:, 1].maximum(shrunk[:, 1])], 1)


@torch.no_grad()
def on_common_features(
    head: Head, representation: Representation, members: list[int], sets: list[Ellipsoid]
) -> tuple[Tensor, list[Ellipsoid]]:
    """Features [items, d] in which all these members' rewards are linear, and their sets in those terms.

    A head that is not linear is expanded around each member's weights, and the features span the results.
    """
    whose = torch.tensor(members)
    gradients = head.gradients(representation, whose).double()
    if head.exact_basis(representation[:1]) is not None:
        return gradients[:, 0].float(), sets
    moves = torch.stack([own.centre for own in sets]) - head.weights()[whose]
    means = head.anchored_rewards(representation)[:, whose] + (gradients * moves).sum(-1)
    roots = torch.linalg.cholesky(torch.stack([own.matrix() for own in sets]).inverse())
    errors = gradients.transpose(0, 1) @ roots  # [members, items, k]
    spanned = torch.cat([means, *errors], 1)
    values, vectors = torch.linalg.eigh(spanned @ spanned.T)
    features = vectors[:, values > (least := _NEGLIGIBLE * values[-1])]
    errors = features.T @ errors
    precisions = (errors @ errors.mT + least * torch.eye(features.shape[1])).inverse()
    radii = [own.radius for own in sets]
    return features.float(), list(map(Ellipsoid.from_matrix, means.T @ features, precisions, radii))
