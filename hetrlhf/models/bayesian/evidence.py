"""What each person's own records say about their weights, given the basis: Laplace's method."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.newton import MemberLikelihoods, inverse
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.raters import Raters
from hetrlhf.models.scorer import Prior

_CERTAIN = 1e-10  # a variance that stands for 0 and can be inverted


class Evidence:
    """A rater's offset on each axis is one more weight, so that being harsh is not taken for a taste.

    Args:
        bases: of each axis, [items, k].
        ratings: on the first axes of `raters`.
    """

    def __init__(
        self,
        bases: list[Tensor],
        pairs: Pairs,
        ratings: list[Pairs],
        raters: Raters | None,
        likelihood: Likelihood,
        members: int,
    ) -> None:
        self.axes, self.members = raters.axes[: len(ratings)] if raters else [], members
        padded, self.parts = pad(bases[0], (0, len(self.axes))), list[MemberLikelihoods]()
        if len(pairs):
            first, second = pairs.items.T
            self.parts.append(
                MemberLikelihoods(
                    lambda at: padded[first[at]] - padded[second[at]], pairs, members, likelihood
                )
            )
        for axis, (basis, records, own) in enumerate(zip(bases, ratings, self.axes, strict=False)):
            if len(records):
                marks = torch.eye(len(self.axes))[axis].expand(len(basis), -1)
                self.parts.append(self._of_ratings(torch.cat([basis / own.unit, marks], 1), records, own))

    def posterior(self, prior: Prior, shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's likeliest weights [members, k], and their covariances [members, k, k].

        Their offsets are expected to be the population's plus `shifts` [members, axes].
        """
        offsets = [own.offsets[-1] + shifts[:, [axis]] for axis, own in enumerate(self.axes)]
        mean, k = torch.cat([prior[0].expand(self.members, -1), *offsets], 1), len(prior[1])
        precision = self._precision(prior[1])
        modes, hessians = self.parts[0].mode(mean, precision, mean, self.parts[1:])
        return modes[:, :k], inverse(hessians + precision)[:, :k, :k]

    def covariances(self, table: Tensor, spread: Tensor) -> Tensor:
        """Around `table` [members, k], under a prior of covariance `spread` [k, k]: [members, k, k]."""
        weights, k = torch.cat([table, *(own.offsets[:-1, None] for own in self.axes)], 1), len(spread)
        precision = self._precision(spread).expand(self.members, -1, -1)
        return inverse(sum((own.derivatives(weights)[1] for own in self.parts), precision))[:, :k, :k]

    def _precision(self, spread: Tensor) -> Tensor:
        return inverse(torch.block_diag(spread, *(own.doubts[-1:, None] + _CERTAIN for own in self.axes)))

    def _of_ratings(self, rows: Tensor, records: Pairs, raters: Raters) -> MemberLikelihoods:
        wins = raters.wins(records)
        pairs = replace(records[wins.record], win=wins.win, weight=wins.weight)
        return MemberLikelihoods(
            lambda at: rows[pairs.items[at, 0]] * wins.gain[at, None],
            pairs,
            self.members,
            Likelihood(),
            -wins.bar,
        )
