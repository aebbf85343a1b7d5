"""The VCG mechanism (Eq I.3) for any convex divergence and constraints, solved with cvxpy."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hetrlhf.convex.solver import solve
from hetrlhf.errors import InputError
from hetrlhf.functional.divergences import finite_alpha
from hetrlhf.functional.numerics import narrow
from hetrlhf.functional.pooling import log_opinions

TotalDivergence = Callable[[np.ndarray, Any], Any]
"""From opinions [members, answers] and a cvxpy pool [answers] to the convex sum of their divergences."""

# Nearer than this to 0 or 1, the divergence is a small difference of large terms, lost in the solver's error.
_NEAR = 0.01


class Outcome(NamedTuple):
    pooled: Tensor  # [answers]
    costs: Tensor  # [members]


def solve_mechanism(
    opinions: Tensor,
    divergence: float | TotalDivergence,
    constraints: Callable[[Any], Sequence[Any]] = lambda pool: (),
    **solver_options: Any,
) -> Outcome:
    """Pool one profile [members, answers] and price it, with members + 1 solves over the simplex.

    `divergence` is an alpha or a function, such as `lambda opinions, pool: cvxpy.sum_squares(opinions -
    pool[None])`. `constraints` limits the pool, as in `lambda pool: [pool >= 0.05]`. Honesty stays the
    best report so long as the constraints do not depend on the reports.
    """
    import cvxpy

    if opinions.ndim != 2:
        raise InputError(f"opinions must have shape [members, answers], not {list(opinions.shape)}")
    profile = log_opinions(opinions).exp().numpy(force=True)
    total = divergence if callable(divergence) else alpha_divergence(divergence)
    pool = cvxpy.Variable(profile.shape[1], nonneg=True)
    feasible = [cvxpy.sum(pool) == 1, *constraints(pool)]

    def minimise(objective: Any) -> float:
        if not objective.is_convex():
            raise InputError("the divergence must be convex in the pool, by cvxpy's rules")
        return solve(cvxpy.Problem(cvxpy.Minimize(objective), feasible), **solver_options)

    minimise(total(profile, pool))
    pooled = pool.value / pool.value.sum()
    costs = np.zeros(len(profile))
    for member in range(len(profile)) if len(profile) > 1 else ():
        others = total(np.delete(profile, member, axis=0), pool)
        pool.value = pooled
        # A cost is never negative; the solver's tolerance can make a zero look so.
        costs[member] = max(float(others.value) - minimise(others), 0)
    parts = (narrow(torch.from_numpy(part), opinions).to(opinions.device) for part in (pooled, costs))
    return Outcome(*parts)


def alpha_divergence(alpha: float) -> TotalDivergence:
    """The members' summed `hetrlhf.functional.divergence` from the pool, as a cvxpy expression."""
    import cvxpy

    alpha = finite_alpha(alpha)

    def total(opinions: np.ndarray, pool: Any) -> Any:
        limit = float(alpha > 0.5)
        if not 0 < abs(alpha - limit) < _NEAR or not (limit or opinions.all()):
            return exact(alpha, opinions, pool)
        far, share = limit + math.copysign(_NEAR, alpha - limit), abs(alpha - limit) / _NEAR
        return (1 - share) * exact(limit, opinions, pool) + share * exact(far, opinions, pool)

    def exact(alpha: float, opinions: np.ndarray, pool: Any) -> Any:
        if alpha <= 0 and not opinions.all():
            raise InputError("at alpha <= 0 a zero makes the divergence infinite; drop the vetoed answers")
        if alpha == 0:
            return -len(opinions) * cvxpy.sum(cvxpy.entr(pool)) - np.log(opinions).sum(0) @ pool
        backed = np.flatnonzero(opinions.any(0))
        powers = (opinions[:, backed] ** alpha).sum(0)
        if alpha == 1:
            return (opinions * np.log(opinions + (opinions == 0))).sum() - powers @ cvxpy.log(pool[backed])
        # By default cvxpy rounds the exponent to a fraction, which near 0 or 1 is another problem altogether.
        raised = cvxpy.power(pool[backed], 1 - alpha, approx=False)
        return (len(opinions) - powers @ raised) / (alpha * (1 - alpha))

    return total
