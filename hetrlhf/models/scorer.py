"""A head's scores of some items as a function of its members' weights, with all else in it held fixed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hetrlhf.models.descent import minimise
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.newton import MemberLikelihoods, inverse
from hetrlhf.models.pairs import Pairs

Prior = tuple[Tensor, Tensor]
"""A Gaussian over one member's weights: its mean [k] and covariance [k, k]."""

_WIDEST_FOR_NEWTON = 160


@dataclass(frozen=True)
class Scorer:
    """Each `table` here is [members, k], in place of the head's own weights."""

    scores: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From a table, items and members, as `Head.forward` takes those two."""
    likelihood: Likelihood
    basis: Tensor | None = None
    """[items, k], if every score is this times the member's weights."""
    bound: float | None = None

    def gradients(self, table: Tensor, item: Tensor, member: Tensor) -> Tensor:
        """Of each score in its member's weights; the indices broadcast: [...] twice -> [..., k]."""
        if self.basis is not None:
            return self.basis[item]
        with torch.inference_mode(False), torch.enable_grad():
            item, member = (index.clone() for index in torch.broadcast_tensors(item, member))
            own = table.detach()[member.flatten()].clone().requires_grad_()
            scores = self.scores(own, item.flatten(), torch.arange(len(own)))
            return torch.autograd.grad(scores.sum(), own)[0].view(*item.shape, table.shape[1])

    def differences(self, table: Tensor, pairs: Pairs) -> Callable[[Tensor], Tensor]:
        """The gradient of the margin of the pairs at some places: [...] -> [..., k]."""

        def rows(at: Tensor) -> Tensor:
            first, second = (self.gradients(table, side[at], pairs.member[at]) for side in pairs.items.T)
            return first - second

        return rows

    def margins(self, table: Tensor, pairs: Pairs) -> Tensor:
        """[pairs]."""
        return -self.scores(table, pairs.items, pairs.member[:, None]).diff()[:, 0]

    def log_likelihoods(self, table: Tensor, pairs: Pairs, members: int) -> Tensor:
        """Of the pairs of each of `members` under each row of `table`: [members, rows]."""
        items = int(pairs.items.max()) + 1 if len(pairs) else 0
        scores = self.scores(table, torch.arange(items)[:, None], torch.arange(len(table)))
        losses = self.likelihood.comparison_loss(pairs.differences(scores), pairs.win[:, None])
        return -losses.new_zeros(members, len(table)).index_add(
            0, pairs.member, losses * pairs.weight[:, None]
        )

    def hessians(self, table: Tensor, pairs: Pairs) -> Tensor:
        """Of each member's loss, with the margins taken as linear around `table`: [members, k, k]."""
        rows, margins = self.differences(table, pairs), self.margins(table, pairs)
        return MemberLikelihoods(rows, pairs, len(table), self.likelihood, margins).derivatives(0 * table)[1]

    @torch.no_grad()
    def mode(self, start: Tensor, pairs: Pairs, prior: Prior, iterations: int = 200) -> Tensor:
        """The table of greatest posterior density. `iterations` limit the search where it is not Newton's."""
        mean, covariance = prior
        if self.basis is not None and len(covariance) <= _WIDEST_FOR_NEWTON:
            likelihoods = MemberLikelihoods(
                self.differences(start, pairs), pairs, len(start), self.likelihood
            )
            table = likelihoods.mode(mean, inverse(covariance), start)[0]
        else:
            root = torch.linalg.cholesky(covariance)
            free = torch.linalg.solve_triangular(root, (start - mean).T, upper=False).T.contiguous()

            def objective() -> Tensor:
                losses = self.likelihood.comparison_loss(self.margins(mean + free @ root.T, pairs), pairs.win)
                return pairs.weight.double() @ losses.double() + free.square().sum() / 2

            minimise(objective, [free.requires_grad_()], iterations)
            table = mean + free @ root.T
        return table if self.bound is None else table.renorm(2, 0, self.bound)


def linear_scores(basis: Tensor, table: Tensor, item: Tensor, member: Tensor) -> Tensor:
    """basis[item] . table[member], where the two indices broadcast: [items, k], [members, k] -> [...]."""
    if len(basis) * len(table) <= torch.broadcast_shapes(item.shape, member.shape).numel() * basis.shape[1]:
        return (basis @ table.T)[item, member]  # the smaller of the two arrays
    return (basis[item] * table[member]).sum(-1)
