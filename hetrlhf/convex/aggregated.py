"""Pessimism for the aggregate of several members (Eq F.5, Alg 4), through certified lower bounds.

Shapes are those of `hetrlhf.convex.pessimism`. Each member is anchored on the reference's mean over each
candidate set. The worst case itself is not convex unless alpha is 0, where the first bound is exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.convex.pessimism import Pessimistic, centre_candidates, checked_policy, kl_penalty
from hetrlhf.convex.solver import solve
from hetrlhf.errors import InputError
from hetrlhf.functional.aggregation import aggregate_rewards, member_shares
from hetrlhf.functional.numerics import checked_alpha


def aggregated_pessimistic_value(
    sets: Sequence[Ellipsoid],
    features: Tensor,
    policy: Tensor,
    alpha: float,
    reference: Tensor | None = None,
    beta: float = 0.0,
    weights: Tensor | None = None,
) -> float:
    """A lower bound on a policy's gain in Agg, less its KL term, for all heads in the members' `sets`."""
    bounds, reference = _bounds(sets, features, alpha, reference, beta, weights)
    return _value(bounds, checked_policy(policy, features, "policy"), reference, beta)


def aggregated_pessimistic_policy(
    sets: Sequence[Ellipsoid],
    features: Tensor,
    alpha: float,
    reference: Tensor | None = None,
    beta: float = 0.0,
    weights: Tensor | None = None,
) -> Pessimistic:
    """The policy of greatest `aggregated_pessimistic_value`. `weights` is [members]."""
    bounds, reference = _bounds(sets, features, alpha, reference, beta, weights)
    policies = [reference, *(bound.best_policy(reference, beta) for bound in bounds)]
    # Valuing each policy afresh keeps the certificate free of the solver's tolerance.
    found = [Pessimistic(policy, _value(bounds, policy, reference, beta)) for policy in policies]
    return max(found, key=lambda pessimistic: pessimistic.value)


@dataclass(frozen=True)
class _Bound:
    """A concave function of c = (policy - reference) / prompts, flattened over all candidates y.

    sum_y min(c_y raised_y, c_y lowered_y) + sum_i lowest_i(sum_y c_y influence_yi features_y)
    """

    raised: Tensor  # [y] what probability moved onto a candidate is sure to gain
    lowered: Tensor  # [y] what probability moved off it can lose
    sets: Sequence[Ellipsoid]
    influence: Tensor  # [y, sets]
    features: Tensor  # [y, d]

    def value(self, change: Tensor) -> float:
        shifts = (change[:, None] * self.influence).T @ self.features
        members = sum(float(each.lowest(shift)) for each, shift in zip(self.sets, shifts, strict=True))
        return float(torch.minimum(change * self.raised, change * self.lowered).sum()) + members

    def best_policy(self, reference: Tensor, beta: float) -> Tensor:
        import cvxpy

        base = reference.flatten().numpy(force=True)
        policy = cvxpy.Variable(len(base), nonneg=True)
        # Summed over prompts, not averaged, so that the solver sees numbers near 1.
        change = policy - base
        raised, lowered = self.raised.numpy(force=True), self.lowered.numpy(force=True)
        objective = raised @ change
        if len(risky := (lowered > raised).nonzero()[0]):
            objective -= (lowered - raised)[risky] @ cvxpy.neg(change[risky])
        for each, influence in zip(self.sets, self.influence.T, strict=True):
            objective += _lowest_expression(each, influence[:, None] * self.features, change)
        constraints = [cvxpy.sum(cvxpy.reshape(policy, tuple(reference.shape), order="C"), axis=1) == 1]
        if beta:
            objective -= beta * cvxpy.sum(cvxpy.rel_entr(policy[base > 0], base[base > 0]))
            constraints += [policy[base == 0] == 0] if (base == 0).any() else []
        # At the reference every cone is at its tip, where the solver's last digits are unsure.
        solve(cvxpy.Problem(cvxpy.Maximize(objective), constraints), checked_later=True)
        found = torch.from_numpy(policy.value).to(reference).view_as(reference).clamp(min=0)
        found = found * (reference > 0) if beta else found
        return found / found.sum(-1, keepdim=True)


def _lowest_expression(ellipsoid: Ellipsoid, features: Tensor, change: Any) -> Any:
    """`ellipsoid.lowest(change @ features)` as a concave cvxpy expression."""
    import cvxpy

    eigenvalues, axes = torch.linalg.eigh(ellipsoid.matrix())
    covered = slice(None) if ellipsoid.ridge else slice(len(axes) - len(ellipsoid.axes), None)
    root = axes[:, covered] * eigenvalues[covered].sqrt()
    if ellipsoid.bound is None:
        whitened = torch.linalg.solve(root, features.T).numpy(force=True) @ change
        expected = (features @ ellipsoid.centre).numpy(force=True) @ change
        return expected - ellipsoid.radius * cvxpy.norm(whitened)
    centre = (ellipsoid.centre @ root).numpy(force=True)
    # The direction is split between the ellipsoid and the ball in whichever way costs least.
    whitened = cvxpy.Variable(len(centre))
    rest = features.T.numpy(force=True) @ change - root.numpy(force=True) @ whitened
    return centre @ whitened - ellipsoid.radius * cvxpy.norm(whitened) - ellipsoid.bound * cvxpy.norm(rest)


def _bounds(
    sets: Sequence[Ellipsoid],
    features: Tensor,
    alpha: float,
    reference: Tensor | None,
    beta: float,
    weights: Tensor | None,
) -> tuple[list[_Bound], Tensor]:
    alpha = checked_alpha(alpha)
    if not sets or not all(isinstance(each, Ellipsoid) for each in sets):
        raise InputError("aggregated pessimism needs one ellipsoid for each member")
    for each in sets:
        each.interior()  # refuses a set that is empty or unbounded
    centred, reference = centre_candidates(features, reference, beta, len(sets[0].centre))
    centred = centred.flatten(0, 1)
    rewards = centred @ torch.stack([each.centre for each in sets]).T
    share = member_shares(weights, rewards)
    if (share > 0).sum() == 1:  # every alpha then gives that member's reward, and at 0 the bound is exact
        alpha = 0
    lower = torch.stack([each.lowest(centred) for each in sets], -1)
    upper = -torch.stack([each.lowest(-centred) for each in sets], -1)

    bounds = []
    if alpha != 0:
        # Agg rises with each reward, so it lies between its values at the rewards' limits.
        limits = [aggregate_rewards(limit, alpha, share) for limit in (lower, upper)]
        bounds.append(_Bound(limits[0], limits[1], [], rewards[:, :0], centred))
    if math.isfinite(alpha):
        # Agg leaves its tangent plane on one side only, and by Hoeffding's lemma by at most alpha b^2 / 2.
        influence = (alpha * rewards + share.log()).softmax(-1)
        intercept = aggregate_rewards(rewards, alpha, share) - (influence * rewards).sum(-1)
        reach = torch.maximum(rewards - lower, upper - rewards).where(share > 0, 0).amax(-1)
        curved = intercept + alpha * reach.square() / 2 if alpha else intercept
        bounds.append(_Bound(intercept.minimum(curved), intercept.maximum(curved), sets, influence, centred))
    return bounds, reference


def _value(bounds: Sequence[_Bound], policy: Tensor, reference: Tensor, beta: float) -> float:
    change = (policy - reference).flatten() / len(policy)
    return max(bound.value(change) for bound in bounds) - kl_penalty(policy, reference, beta)
