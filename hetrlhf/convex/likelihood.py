"""One member's loss as a function of its head, and the likelihood-ratio set (Eq G.1, Alg 6)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hetrlhf.convex.newton import Constraint, Quadratic, ball, central_path, minimise
from hetrlhf.errors import InputError
from hetrlhf.functional.likelihoods import Link, comparison_loss

PLAUSIBLE_MARGIN = 6.0
"""The prior's standard deviation for the logit of a typical comparison. Real ones are near 1 or 2."""

ScoreLoss = Callable[[Tensor], Tensor]
"""From records' scores [records, width] to their negative log likelihoods [records]."""


def weak_ridge(mean_square_norm: float) -> float:
    """The prior precision that puts PLAUSIBLE_MARGIN on feature differences of this mean square norm."""
    return mean_square_norm / PLAUSIBLE_MARGIN**2 or 1.0


def score_derivatives(loss: ScoreLoss, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each record's gradient [records, width] and Hessian [records, width, width] in its own scores."""
    with torch.inference_mode(False), torch.enable_grad():
        scores = scores.detach().clone().requires_grad_()
        (gradients,) = torch.autograd.grad(loss(scores).sum(), scores, create_graph=True)
        rows = [torch.autograd.grad(own.sum(), scores, retain_graph=True)[0] for own in gradients.unbind(-1)]
    return gradients.detach(), torch.stack(rows, -1)


@dataclass(frozen=True)
class HeadLoss:
    """loss(features . head), summed over records, plus ridge |head|^2 / 2."""

    features: Tensor  # [records, width, d] float64
    loss: ScoreLoss
    ridge: float

    @classmethod
    def of_comparisons(
        cls, differences: Tensor, wins: Tensor, ridge: float | None = None, link: Link = "logistic"
    ) -> Self:
        """From feature `differences` [n, d] and the first response's share of each win [n].

        The default ridge is a weak prior that adapts to the features' scale.
        """
        if differences.ndim != 2 or not len(differences) or wins.shape != differences.shape[:1]:
            shapes = f"{list(differences.shape)} and {list(wins.shape)}"
            raise InputError(
                f"differences and wins must have shapes [n, d] and [n], with n > 0, not {shapes}"
            )
        differences, wins = differences.detach().double(), wins.double()
        if not (differences.isfinite().all() and ((wins >= 0) & (wins <= 1)).all()):
            raise InputError("differences must be finite, and wins between 0 and 1")
        ridge = weak_ridge(float(differences.square().sum(-1).mean())) if ridge is None else ridge
        return cls(differences[:, None], lambda scores: comparison_loss(scores[:, 0], wins, link), ridge)

    def value(self, head: Tensor) -> float:
        return float(self.loss(self.features @ head).sum() + self.ridge * head @ head / 2)

    def derivatives(self, head: Tensor) -> tuple[Tensor, Tensor]:
        gradients, hessians = score_derivatives(self.loss, self.features @ head)
        rows = self.features.flatten(0, 1)
        weighted = hessians * self.features if hessians.shape[-1] == 1 else hessians @ self.features
        hessian = rows.T @ weighted.flatten(0, 1) + self.ridge * torch.ones_like(head).diag()
        return gradients.flatten() @ rows + self.ridge * head, hessian

    def fit(self) -> Tensor:
        """The head [d] of least loss."""
        return minimise(self, self.features.new_zeros(self.features.shape[-1]), resolution=1e-6)


@dataclass(frozen=True)
class LikelihoodRatioSet:
    """The heads whose loss is within `budget` of that of `centre`, and within `bound` of the origin."""

    loss: HeadLoss
    centre: Tensor  # [d]
    budget: float
    bound: float | None = None

    def __post_init__(self) -> None:
        if not (self.budget > 0 and (self.bound is None or self.bound > 0)):
            raise InputError("a likelihood-ratio set's budget and bound must be positive")

    def contains(self, head: Tensor) -> Tensor:
        """[d] -> []."""
        return torch.tensor(all(own.value(head.double()) <= most for own, most in self.constraints()))

    def lowest(self, directions: Tensor) -> Tensor:
        """The least value of head . direction over the set: [..., d] -> [...]."""
        start = self.interior()
        values = [self._lowest(each, start) for each in directions.double().reshape(-1, len(start))]
        return start.new_tensor(values).view(directions.shape[:-1])

    def constraints(self) -> list[Constraint]:
        return [(self.loss, self.loss.value(self.centre) + self.budget), *ball(self.centre, self.bound)]

    def interior(self) -> Tensor:
        """A head [d] strictly inside the set, which must not be empty."""
        if self.bound is None or self.centre.norm() < self.bound:
            return self.centre
        (_, most), *in_ball = self.constraints()
        for weight, head in central_path(lambda _: self.loss, in_ball, 0 * self.centre, self.budget):
            if (excess := self.loss.value(head) - most) < 0:
                return head
            if excess > weight:
                break
        raise InputError(f"no head in the confidence set has a norm under the bound, {self.bound:g}")

    def _lowest(self, direction: Tensor, start: Tensor) -> float:
        if not direction.any():
            return 0.0
        _, hessian = replace(self.loss, ridge=self.loss.ridge or 1e-9).derivatives(start)
        scale = float((2 * self.budget * direction @ torch.linalg.solve(hessian, direction)).sqrt())
        scale = min(scale, 2 * self.bound * float(direction.norm())) if self.bound else scale
        linear, constraints = Quadratic(0 * hessian, start, direction), self.constraints()
        path = central_path(lambda _: linear, constraints, start, scale)
        weight, head = next(point for point in path if point[0] < 1e-8 * scale)
        return linear.value(head) - weight * len(constraints)
