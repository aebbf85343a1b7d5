"""The gradient and curvature of the log posterior, by hand, since they are taken thousands of times.

    reward_i(y) = care_i z_0(y) + u_i . z_1..k(y)        z(y) = W x(y) + e_y
    care_i = softplus(c + s u_i0)

Every unknown is a standard normal times a scale, and each scale is a standard normal times its typical size.
There is a scale for each column of z and each group of features, so the data decide the rank, and which
features each direction of disagreement reads.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, softplus

from hetrlhf.models.bayesian.pairs import Pairs

_POPULATION_SCALE = 1.5
_DEVIATION_SCALE = 1.0  # of the first direction; the n-th has 1 / n of it
_DECAY = 1.0
_CARE_SCALE = 0.6
_UNIT_CARE = math.log(math.e - 1)  # softplus of it is 1


class Unknowns(NamedTuple):
    """Views of one flat vector, whose prior is standard normal."""

    slopes: Tensor  # [features, columns]
    effects: Tensor  # [texts, columns]
    tastes: Tensor  # [members, columns]
    scales: Tensor  # [groups + 1, columns]; the last row is the effects'
    care_scale: Tensor  # [1]


class Draw(NamedTuple):
    slopes: Tensor  # [features, columns], W
    effects: Tensor  # [texts, columns], e
    effect_scale: Tensor  # [columns], of the effect of a text not seen
    members: Tensor  # [members, columns], care and u


class _Bags:
    """Weighted sums of table rows by group, without an array of [entries, columns] in between."""

    def __init__(self, group: Tensor, row: Tensor, groups: int) -> None:
        self.order = group.argsort(stable=True)
        self.row = row[self.order]
        self.starts = torch.searchsorted(group[self.order], torch.arange(groups))

    def __call__(self, table: Tensor, weights: Tensor) -> Tensor:
        weights = weights.index_select(0, self.order)
        return embedding_bag(self.row, table, self.starts, mode="sum", per_sample_weights=weights)


class Density:
    """
    Args:
        features: [items, features], in `groups` of columns. The first `texts` items have effects.
        rank: directions of disagreement.
        uneven: whether members differ in how carefully they follow the population's reward.
    """

    def __init__(
        self, features: Tensor, groups: list[int], texts: int, pairs: Pairs, rank: int, uneven: bool
    ) -> None:
        self.features, self.texts, self.pairs = features, texts, pairs
        items, members, columns = len(features), int(pairs.member.max()) + 1, rank + 1
        self.group = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))
        self.shapes = [(sum(groups), columns), (texts, columns), (members, columns)]
        self.shapes += [(len(groups) + 1, columns), (1,)]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        deviations = _DEVIATION_SCALE / torch.arange(1.0, columns) ** _DECAY
        self.typical = torch.cat([torch.tensor([_POPULATION_SCALE]), deviations])
        self.typical_care = _CARE_SCALE if uneven else 0.0
        # A judgment is one member's score of one item. Each is computed once, however many pairs use it.
        judgments, index = (pairs.member[:, None] * items + pairs.items).unique(return_inverse=True)
        self.member, self.item, self.sides = judgments // items, judgments % items, index.T.contiguous()
        self.by_item = _Bags(self.item, self.member, items)
        self.by_member = _Bags(self.member, self.item, members)
        sample = pairs.spread(2048).differences(features)
        self.feature_variance = sample.square().mean(0)[:, None]

    def unknowns(self, state: Tensor) -> Unknowns:
        parts = zip(state.split(self.sizes), self.shapes, strict=True)
        return Unknowns(*(part.view(shape) for part, shape in parts))

    def draw(self, state: Tensor) -> Draw:
        unknowns = self.unknowns(state)
        scales = unknowns.scales * self.typical
        members = unknowns.tastes.clone()
        members[:, 0] = softplus(self._care_argument(unknowns))
        return Draw(unknowns.slopes * scales[self.group], unknowns.effects * scales[-1], scales[-1], members)

    def gradient(self, state: Tensor) -> Tensor:
        """Of the log posterior: [unknowns] -> [unknowns]."""
        draw = self.draw(state)
        basis = self._basis(draw)
        surprise = self.pairs.weight * (self.pairs.win - self._margins(draw, basis).sigmoid())
        pull = self._by_judgment(surprise, -1)
        on_basis, on_members = self.by_item(draw.members, pull), self.by_member(basis, pull)
        return self._chain(state, self.features.T @ on_basis, on_basis, on_members, power=1) - state

    def curvature(self, state: Tensor) -> Tensor:
        """Roughly the diagonal of the negative Hessian, which sizes the steps: [unknowns] -> [unknowns]."""
        draw = self.draw(state)
        basis = self._basis(draw)
        chance = self._margins(draw, basis).sigmoid()
        stiffness = self.pairs.weight * (0.05 + 0.8 * chance * (1 - chance))
        on_basis = self.by_item(draw.members.square(), self._by_judgment(stiffness, 1))
        on_members = torch.zeros_like(draw.members).index_add_(
            0, self.pairs.member, stiffness[:, None] * self.pairs.differences(basis).square()
        )
        on_slopes = self.feature_variance * on_basis.sum(0) / 2
        curvature = self._chain(state, on_slopes, on_basis, on_members, power=2) + 1
        # A scale multiplies many unknowns at once, and the diagonal understates how stiff that makes it.
        curvature[-sum(self.sizes[-2:]) :].mul_(4).add_(7)
        return curvature

    def _care_argument(self, unknowns: Unknowns) -> Tensor:
        return _UNIT_CARE + unknowns.tastes[:, 0] * (unknowns.care_scale * self.typical_care)

    def _basis(self, draw: Draw) -> Tensor:
        basis = self.features @ draw.slopes
        basis[: self.texts] += draw.effects
        return basis

    def _margins(self, draw: Draw, basis: Tensor) -> Tensor:
        scores = basis.index_select(0, self.item).mul_(draw.members.index_select(0, self.member))
        scores = scores @ scores.new_ones(scores.shape[1])
        return scores.index_select(0, self.sides[0]) - scores.index_select(0, self.sides[1])

    def _by_judgment(self, values: Tensor, second_sign: int) -> Tensor:
        sums = torch.zeros(len(self.item)).index_add_(0, self.sides[0], values)
        return sums.index_add_(0, self.sides[1], values, alpha=second_sign)

    def _chain(
        self, state: Tensor, on_slopes: Tensor, on_basis: Tensor, on_members: Tensor, power: int
    ) -> Tensor:
        """The chain rule from a draw back to the state: power 1 carries a gradient, and 2 a curvature."""
        unknowns = self.unknowns(state)
        scales = (unknowns.scales * self.typical) ** power
        on_effects = on_basis[: self.texts]
        on_scales = torch.zeros_like(scales).index_add_(0, self.group, on_slopes * unknowns.slopes**power)
        on_scales[-1] = (on_effects * unknowns.effects**power).sum(0)
        on_care = on_members[:, 0] * (self._care_argument(unknowns).sigmoid() * self.typical_care) ** power
        on_members[:, 0] = on_care * unknowns.care_scale**power
        parts = (
            on_slopes * scales[self.group],
            on_effects * scales[-1],
            on_members,
            on_scales * self.typical**power,
            on_care @ unknowns.tastes[:, 0] ** power,
        )
        return torch.cat([part.flatten() for part in parts])
