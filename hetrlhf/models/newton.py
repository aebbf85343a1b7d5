"""Newton's method for every member's weights at once, where margins are linear in them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.pairs import Pairs

_BLOCK = 16
_HELD_FLOATS = 2**25
_NEWTON_STEPS = 30
_SETTLED = 1e-3


class _Blocks(NamedTuple):
    owner: Tensor  # [blocks]
    differences: Tensor  # [blocks, block, k]
    offset: Tensor  # [blocks, block], as are the rest
    win: Tensor
    weight: Tensor

    def margins(self, weights: Tensor) -> Tensor:
        return self.offset + (self.differences @ weights[self.owner, :, None])[..., 0]


class MemberLikelihoods:
    """Pairs laid out in blocks of one member each, so that every sum over them is a batched product.

    A pair's margin is its `offset` [pairs] plus its member's weights times its row of `differences`, which
    maps places among the pairs [...] to rows [..., k]. If the rows are many, they are made again each time.
    """

    def __init__(
        self,
        differences: Callable[[Tensor], Tensor],
        pairs: Pairs,
        members: int,
        likelihood: Likelihood,
        offset: Tensor | None = None,
    ) -> None:
        self.members, self.likelihood = members, likelihood
        order, counts = pairs.member.argsort(stable=True), pairs.member.bincount(minlength=members)
        width = differences(order[:1]).shape[-1]
        block = max(_BLOCK, width // 2)
        blocks = (counts + block - 1) // block
        padding = blocks * block - counts
        slot = torch.arange(len(pairs)) + (padding.cumsum(0) - padding)[pairs.member[order]]
        owner = torch.arange(members).repeat_interleave(blocks)
        slots = torch.full((len(owner) * block,), -1).index_copy_(0, slot, order).view(-1, block)
        offsets = torch.zeros(len(pairs)) if offset is None else offset

        def laid_out(span: Tensor) -> _Blocks:
            at, rows = slots[span], differences(slots[span])
            columns = (offsets[at], pairs.win[at], pairs.weight[at] * (at >= 0))
            return _Blocks(owner[span].to(rows.device), rows, *(column.to(rows) for column in columns))

        spans = torch.arange(len(owner)).split(max(_HELD_FLOATS // (block * width), 1))
        held = [laid_out(spans[0])] if len(spans) == 1 else None
        self._blocks: Callable[[], Iterable[_Blocks]] = lambda: held or map(laid_out, spans)

    def loss(self, weights: Tensor) -> Tensor:
        """[members, k] -> [members]."""
        total = weights.new_zeros(self.members)
        for own in self._blocks():
            losses = self.likelihood.comparison_loss(own.margins(weights), own.win)
            total.index_add_(0, own.owner, (own.weight * losses).sum(1))
        return total

    def derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's gradient and Hessian: [members, k] -> [members, k], [members, k, k]."""
        gradient = weights.new_zeros(weights.shape)
        hessian = gradient.diag_embed()
        for own in self._blocks():
            first, second = self.likelihood.derivatives(own.margins(weights), own.win)
            gradient.index_add_(0, own.owner, ((own.weight * first)[:, None] @ own.differences)[:, 0])
            weighted = own.differences * (own.weight * second)[..., None]
            hessian.index_add_(0, own.owner, weighted.mT @ own.differences)
        return gradient, hessian

    @torch.no_grad()
    def mode(
        self, mean: Tensor, precision: Tensor, start: Tensor, others: Sequence["MemberLikelihoods"] = ()
    ) -> tuple[Tensor, Tensor]:
        """The posterior's mode [members, k] under a Gaussian prior, and the loss's Hessian [members, k, k].

        The prior's `mean` is [k] or [members, k], and its `precision` [k, k] or [members, k, k]. The losses
        of `others` are added.
        """

        def prior_gradient(weights: Tensor) -> Tensor:
            return ((weights - mean)[:, None] @ precision)[:, 0]

        def objective(weights: Tensor) -> Tensor:
            penalty = (prior_gradient(weights) * (weights - mean)).sum(-1) / 2
            return sum((own.loss(weights) for own in (self, *others)), penalty)

        weights = start.expand(self.members, -1)
        for _ in range(_NEWTON_STEPS):
            gradient, hessian = self.derivatives(weights)
            for own in others:
                gradient, hessian = map(torch.add, (gradient, hessian), own.derivatives(weights))
            gradient += prior_gradient(weights)
            step = torch.linalg.solve(hessian + precision, gradient)
            if (step * gradient).sum(-1).max() < _SETTLED:
                return weights - step, hessian
            before = objective(weights) + _SETTLED
            for _ in range(10):
                if not (overshot := objective(weights - step) > before).any():
                    break
                step = step.where(~overshot[:, None], step / 2)
            weights = weights - step
        return weights, hessian


def inverse(matrices: Tensor) -> Tensor:
    """Of symmetric matrices, and exactly symmetric: [..., k, k] -> [..., k, k]."""
    inverses = torch.linalg.inv(matrices)
    return (inverses + inverses.mT) / 2
