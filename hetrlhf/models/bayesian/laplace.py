"""Each member's posterior on a fixed basis, for all members at once."""

import torch
from torch import Tensor

from hetrlhf.functional.likelihoods import comparison_loss
from hetrlhf.models.bayesian.pairs import Pairs

_BLOCK = 16
_NEWTON_STEPS = 30
_SETTLED = 1e-3


class MemberLikelihoods:
    """Pairs laid out in blocks of one member each, so that every sum over them is a batched product."""

    def __init__(self, basis: Tensor, pairs: Pairs, members: int) -> None:
        pairs = pairs[pairs.member.argsort(stable=True)]
        counts = pairs.member.bincount(minlength=members)
        block = max(_BLOCK, basis.shape[1] // 2)
        blocks = (counts + block - 1) // block
        padding = blocks * block - counts
        slot = torch.arange(len(pairs)) + (padding.cumsum(0) - padding)[pairs.member]
        self.members, self.owner = members, torch.arange(members).repeat_interleave(blocks)

        def laid_out(values: Tensor) -> Tensor:
            slots = values.new_zeros(len(self.owner) * block, *values.shape[1:])
            return slots.index_copy_(0, slot, values).unflatten(0, (len(self.owner), block))

        self.differences = laid_out(pairs.differences(basis))  # [blocks, block, k]
        self.win, self.weight = laid_out(pairs.win), laid_out(pairs.weight)

    def loss(self, weights: Tensor) -> Tensor:
        """[members, k] -> [members]."""
        return self._total((self.weight * comparison_loss(self._margins(weights), self.win)).sum(1))

    def derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Of the loss: [members, k] -> [members, k], [members, k, k]."""
        chance = self._margins(weights).sigmoid()
        slope, stiffness = self.weight * (chance - self.win), self.weight * chance * (1 - chance)
        hessian = (self.differences * stiffness[..., None]).mT @ self.differences
        return self._total((slope[:, None] @ self.differences)[:, 0]), self._total(hessian)

    def posterior(
        self, mean: Tensor, covariance: Tensor, start: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Laplace's approximation under a Gaussian prior: its mode [members, k] and [members, k, k].

        The prior, `mean` [k] and `covariance` [k, k], is common to all.
        """
        precision = torch.linalg.inv(covariance)

        def prior_slope(weights: Tensor) -> Tensor:
            return (weights - mean) @ precision

        def objective(weights: Tensor) -> Tensor:
            return self.loss(weights) + (prior_slope(weights) * (weights - mean)).sum(-1) / 2

        weights = (mean if start is None else start).expand(self.members, -1)
        for _ in range(_NEWTON_STEPS):
            slope, hessian = self.derivatives(weights)
            slope = slope + prior_slope(weights)
            step = torch.linalg.solve(hessian + precision, slope)
            if (step * slope).sum(-1).max() < _SETTLED:
                weights = weights - step
                break
            before = objective(weights) + _SETTLED
            for _ in range(10):
                if not (overshot := objective(weights - step) > before).any():
                    break
                step = step.where(~overshot[:, None], step / 2)
            weights = weights - step
        covariances = torch.linalg.inv(hessian + precision)
        return weights, (covariances + covariances.mT) / 2

    def log_bayes_factor(self, mean: Tensor, covariance: Tensor, modes: Tensor, spreads: Tensor) -> Tensor:
        """For weights drawn from a prior, against weights fixed at its mean, given `posterior`: [members]."""
        moved = modes - mean
        surprise = (torch.linalg.solve(covariance, moved.T).T * moved).sum(-1)
        gain = self.loss(mean.expand_as(modes)) - self.loss(modes)
        return gain - (surprise + covariance.logdet() - spreads.logdet()) / 2

    def _margins(self, weights: Tensor) -> Tensor:
        return (self.differences @ weights[self.owner, :, None])[..., 0]

    def _total(self, by_block: Tensor) -> Tensor:
        return by_block.new_zeros(self.members, *by_block.shape[1:]).index_add_(0, self.owner, by_block)
