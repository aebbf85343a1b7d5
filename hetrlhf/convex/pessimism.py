"""One member's pessimistic values and policies over candidate sets (Eq F.2, G.2).

`features` is [prompts, candidates, d]; policies and references are [prompts, candidates]. To pad a short
candidate set, repeat one of its candidates with reference probability 0.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hetrlhf.convex.confidence import ConfidenceSet
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.convex.newton import central_path
from hetrlhf.errors import InputError
from hetrlhf.functional.numerics import shares

_RELATIVE_GAP = 3e-7
_CACHED_ROWS = 1024


class Pessimistic(NamedTuple):
    policy: Tensor  # [prompts, candidates]
    value: float
    """The policy's gain over the reference, less its KL term, is at least this for every head in the set."""


def pessimistic_value(
    confidence: ConfidenceSet,
    features: Tensor,
    policy: Tensor,
    reference: Tensor | None = None,
    beta: float = 0.0,
) -> float:
    """A policy's worst mean gain over the reference (by default uniform), less beta times its KL from it."""
    centred, reference = centre_candidates(features, reference, beta, len(confidence.centre))
    policy = checked_policy(policy, features, "policy")
    shift = policy.flatten() @ centred.flatten(0, 1) / len(policy)
    return float(confidence.lowest(shift)) - kl_penalty(policy, reference, beta)


def pessimistic_policy(
    confidence: ConfidenceSet, features: Tensor, reference: Tensor | None = None, beta: float = 0.0
) -> Pessimistic:
    """The policy of greatest `pessimistic_value`. It can be stochastic even without a KL term.

    By the minimax theorem it is the best reply to the head that promises least, so the search runs over d
    numbers in place of prompts x candidates. It ends when the two sides' values agree.
    """
    centred, reference = centre_candidates(features, reference, beta, len(confidence.centre))
    promise = _BestReply(centred, reference.log() if beta else torch.zeros_like(reference), beta)
    if isinstance(confidence, Ellipsoid) and confidence.radius == 0:
        return Pessimistic(promise.policy(confidence.centre), promise.value(confidence.centre))
    start = confidence.interior()
    scale = promise.value(start)
    # If the labels allow a member who cares about nothing, no policy is sure to beat the reference.
    if scale <= 1e-12 * float(start.norm() * features.abs().max()) or confidence.contains(0 * start):
        return Pessimistic(reference, 0.0)

    def smoothed(weight: float) -> _BestReply:
        # Only about d prompts end in a tie, so the softened maximum errs by temperature * d / prompts.
        return _BestReply(centred, promise.log_base, beta or weight * max(1, len(centred) / len(start)))

    path = central_path(smoothed, confidence.constraints(), start, scale)
    while True:
        weight, head = next(path)
        if weight < _RELATIVE_GAP * scale / 4:
            policy = smoothed(weight).policy(head)
            value = pessimistic_value(confidence, features, policy, reference, beta)
            if promise.value(head) - max(value, 0) <= _RELATIVE_GAP * scale:
                return Pessimistic(policy, value) if value > 0 else Pessimistic(reference, 0.0)


def centre_candidates(
    features: Tensor, reference: Tensor | None, beta: float, dimension: int
) -> tuple[Tensor, Tensor]:
    """Check a problem, and return its features less their reference mean, with the reference, in float64."""
    if features.ndim != 3 or features.shape[-1] != dimension or not features.numel():
        raise InputError(
            f"features must have shape [prompts, candidates, {dimension}], not {list(features.shape)}"
        )
    if not (0 <= beta < math.inf and features.sum().isfinite()):
        raise InputError("features and beta must be finite, and beta not negative")
    reference = torch.ones_like(features[..., 0]) if reference is None else reference
    features, reference = features.detach().double(), checked_policy(reference, features, "reference")
    return features - reference[:, None] @ features, reference


def checked_policy(policy: Tensor, features: Tensor, name: str) -> Tensor:
    if policy.shape != features.shape[:2]:
        raise InputError(f"the {name} must have shape {list(features.shape[:2])}, not {list(policy.shape)}")
    return shares(policy.detach(), f"the {name}")


def kl_penalty(policy: Tensor, reference: Tensor, beta: float) -> float:
    return beta * float((policy.xlogy(policy) - policy.xlogy(reference)).sum(-1).mean()) if beta else 0.0


@dataclass(frozen=True)
class _BestReply:
    """What the best policy gains under a given head: the mean over prompts of a softened maximum."""

    centred: Tensor  # [prompts, candidates, d]
    log_base: Tensor  # [prompts, candidates]
    temperature: float

    def policy(self, head: Tensor) -> Tensor:
        scores = self.centred @ head
        if self.temperature == 0:
            return shares(scores == scores.amax(-1, keepdim=True), "scores")
        return (scores / self.temperature + self.log_base).softmax(-1)

    def value(self, head: Tensor) -> float:
        scores = self.centred @ head
        if self.temperature == 0:
            return float(scores.amax(-1).mean())
        return self.temperature * float((scores / self.temperature + self.log_base).logsumexp(-1).mean())

    def derivatives(self, head: Tensor) -> tuple[Tensor, Tensor]:
        policy = self.policy(head)
        means = (policy[:, None] @ self.centred)[:, 0]
        # Most prompts are soon decided, and add nothing to the curvature.
        doubt = (policy * (1 - policy)).flatten()
        undecided = (doubt > 1e-4 * doubt.max()).nonzero()[:, 0]
        candidates, mass = self.centred.flatten(0, 1), policy.flatten()
        hessian = means.new_zeros(means.shape[1], means.shape[1])
        for part in undecided.split(_CACHED_ROWS):
            rows = candidates.index_select(0, part).sub_(means.index_select(0, part // policy.shape[1]))
            hessian.addmm_(rows.T, rows * mass[part, None])
        return means.mean(0), hessian / (self.temperature * len(policy))
