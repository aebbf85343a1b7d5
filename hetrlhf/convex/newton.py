"""Newton's method and a log barrier, for smooth convex problems in a head's few dimensions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hetrlhf.convex.solver import SolverError

_MAX_STEPS = 500
_SHRINK = 5.0
_STAGES = 16


class Smooth(Protocol):
    """A twice differentiable convex function of a head [d]."""

    def value(self, head: Tensor) -> float: ...

    def derivatives(self, head: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient [d] and the Hessian [d, d]."""


@dataclass(frozen=True)
class Quadratic:
    """(head - centre)' matrix (head - centre) / 2 + linear . head."""

    matrix: Tensor  # [d, d]
    centre: Tensor  # [d]
    linear: Tensor  # [d]

    def value(self, head: Tensor) -> float:
        offset = head - self.centre
        return float(offset @ self.matrix @ offset / 2 + self.linear @ head)

    def derivatives(self, head: Tensor) -> tuple[Tensor, Tensor]:
        return self.matrix @ (head - self.centre) + self.linear, self.matrix


Constraint = tuple[Smooth, float]
"""A function, and the most that it may be."""


def ball(like: Tensor, bound: float | None) -> list[Constraint]:
    """|head| <= bound for heads shaped like `like` [d]; no constraint if there is no bound."""
    if bound is None:
        return []
    origin = torch.zeros_like(like)
    return [(Quadratic((origin + 1).diag(), origin, origin), bound**2 / 2)]


def minimise(function: Smooth, start: Tensor, resolution: float) -> Tensor:
    """Damped Newton from `start` [d]. Once a step would gain under `resolution`, it is the last."""
    head, value = start, function.value(start)
    for _ in range(_MAX_STEPS):
        gradient, hessian = function.derivatives(head)
        step = torch.linalg.solve_ex(hessian, gradient).result
        gain = float(gradient @ step)
        if not math.isfinite(gain):
            break
        # So small a gain can be lost in the value's rounding, which would defeat the line search.
        if gain < resolution + 1e-14 * abs(value):
            return head - step if math.isfinite(function.value(head - step)) else head
        size = 1.0
        while not (trial := function.value(head - size * step)) <= value - 0.1 * size * gain:
            size /= 2
        head, value = head - size * step, trial
    raise SolverError("Newton's method did not converge; the problem may be unbounded or badly scaled")


def central_path(
    objective_at: Callable[[float], Smooth], constraints: Sequence[Constraint], start: Tensor, scale: float
) -> Iterator[tuple[float, Tensor]]:
    """Yield (weight, minimiser) as the barrier's weight falls from `scale`; stop when it is small enough.

    Each minimiser is strictly feasible, and within weight * len(constraints) of the constrained minimum of
    `objective_at(weight)`. `start` [d] must be strictly feasible.
    """
    previous = head = start
    for stage in range(1, _STAGES + 1):
        weight = scale / _SHRINK**stage
        barrier = _Barrier(objective_at(weight), constraints, weight)
        extrapolated = head + (head - previous) / _SHRINK
        previous, head = head, minimise(barrier, min(head, extrapolated, key=barrier.value), 1e-4 * weight)
        yield weight, head
    raise SolverError("the interior-point method could not certify an optimum")


@dataclass(frozen=True)
class _Barrier:
    objective: Smooth
    constraints: Sequence[Constraint]
    weight: float

    def value(self, head: Tensor) -> float:
        slacks = [limit - function.value(head) for function, limit in self.constraints]
        if not all(slack > 0 for slack in slacks):
            return math.inf
        return self.objective.value(head) - self.weight * sum(map(math.log, slacks))

    def derivatives(self, head: Tensor) -> tuple[Tensor, Tensor]:
        gradient, hessian = self.objective.derivatives(head)
        for function, limit in self.constraints:
            slack = limit - function.value(head)
            own_gradient, own_hessian = function.derivatives(head)
            gradient = gradient + self.weight / slack * own_gradient
            hessian = hessian + self.weight / slack * (own_hessian + own_gradient.outer(own_gradient) / slack)
        return gradient, hessian
