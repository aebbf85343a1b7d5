"""The gradient and curvature of the log posterior, by hand, since they are taken thousands of times.

    reward_i(y) = reliability_i z_0(y) + u_i . z_1..k(y)        z(y) = W x(y) + e_y
    reliability_i = 1 + s u_i0
    on another rated axis a, the weights of z are d_a + g_a * (reliability_i, u_i) + t_a * v_ia

Every unknown is a standard normal times a scale. There is a scale for each column of z and each group of
features, so the data decide the rank, and which features each direction of disagreement reads. A scale is its
typical size times the sinh of a standard normal: it may vanish, and with evidence it may be ten times larger.

The slopes on an existing reward's score are centred on those that give that score, and all others on zero.

At rank 0 reliability is kept positive, so that members differ in noise and in nothing else.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, one_hot, pad, softplus

from hetrlhf.models.bayesian.terms import Term
from hetrlhf.runtime.products import fast_linear

_POPULATION_SCALE = 0.6
_DEVIATION_SCALE = 0.4  # of the first direction; the n-th has 1 / n of it
_RELIABILITY_SCALE = 0.3
_START_DOUBT = 0.3  # of an existing score's weight, whose units may be far from log odds
# On texts that are seldom judged, effects can only mimic noise, so their typical scale is smaller.
_FEW_JUDGMENTS, _EFFECT_SHARE = 4, 0.4
_AXIS_SHIFT, _AXIS_LINK, _AXIS_OWN = 1.0, 0.6, 0.5  # the scales of d, g and t; g's mean is its scale
_UNIT_RELIABILITY = math.log(math.e - 1)  # softplus of it is 1


class Unknowns(NamedTuple):
    """Views of one flat vector, whose prior is standard normal."""

    slopes: Tensor  # [features, columns]
    effects: Tensor  # [texts, columns]
    tastes: Tensor  # [axes, members, columns]
    own: Tensor  # those of each term in turn
    axes: Tensor  # [3, axes - 1, columns]: d, g and t
    scales: Tensor  # [groups + 1, columns]; the last row is the effects'
    reliability_scale: Tensor  # [1]


class Draw(NamedTuple):
    slopes: Tensor  # [features, columns], W
    effects: Tensor  # [texts, columns], e
    effect_scale: Tensor  # [columns], of the effect of a text not seen
    members: Tensor  # [axes * members, columns], reliability and u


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
        start: [features], the prior mean of the population's slopes; None or empty for zeros.
    """

    def __init__(
        self,
        features: Tensor,
        groups: list[int],
        texts: int,
        terms: list[Term],
        rank: int,
        start: Tensor | None = None,
    ) -> None:
        self.features, self.texts, self.terms, self.rank = features, texts, terms, rank
        records, axes = [term.records for term in terms], max(term.axis for term in terms) + 1
        items, members, columns = len(features), max(int(own.member.max()) for own in records) + 1, rank + 1
        self.by_feature = features.T.contiguous()
        self.group = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))
        self.membership = one_hot(self.group, len(groups) + 1).T.float()
        self.own_sizes = [term.size for term in terms]
        self.shapes: list[tuple[int, ...]] = [
            (sum(groups), columns),
            (texts, columns),
            (axes, members, columns),
        ]
        self.shapes += [(sum(self.own_sizes),), (3, axes - 1, columns), (len(groups) + 1, columns), (1,)]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        deviations = _DEVIATION_SCALE / torch.arange(1.0, columns)
        self.typical = torch.cat([torch.tensor([_POPULATION_SCALE]), deviations]).repeat(len(groups) + 1, 1)
        judged = sum(own.items.shape[1] * float(own.weight.sum()) for own in records)
        if judged < _FEW_JUDGMENTS * items:
            self.typical[-1] *= _EFFECT_SHARE
        self.start = pad(start[:, None], (0, rank)) if start is not None and len(start) else None
        if self.start is not None:
            doubt = _START_DOUBT * self.membership @ self.start[:, 0].abs()
            self.typical[:, 0] = self.typical[:, 0].maximum(doubt)
        self.typical_reliability = _RELIABILITY_SCALE if members > 1 else 0.0
        # A judgment is one member's score of one item. Each is computed once, however many pairs use it.
        self.rows = [term.axis * members + term.records.member for term in terms]
        asked = [row * items + own.items.T for row, own in zip(self.rows, records, strict=True)]
        judgments = torch.cat([own.flatten() for own in asked]).unique()
        self.sides = [torch.searchsorted(judgments, own.contiguous()) for own in asked]
        row, item, rows = judgments // items, judgments % items, axes * members
        self.by_item, self.by_member = _Bags(item, row, items), _Bags(row, item, rows)
        starts = torch.searchsorted(row, torch.arange(rows + 1))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            self.judged = torch.sparse_csr_tensor(starts, item, torch.zeros(len(item)), (rows, items))
        self.feature_variances = [own.spread(2048).differences(features).square().mean(0) for own in records]

    def unknowns(self, state: Tensor) -> Unknowns:
        parts = zip(state.split(self.sizes), self.shapes, strict=True)
        return Unknowns(*(part.view(shape) for part, shape in parts))

    def draw(self, unknowns: Unknowns) -> Draw:
        scales = unknowns.scales.sinh() * self.typical
        members = unknowns.tastes.clone()
        members[0, :, 0] = self._reliability(unknowns)[0]
        if len(members) > 1:
            shift, link, own = unknowns.axes[:, :, None]
            linked = _AXIS_SHIFT * shift + _AXIS_LINK * (1 + link) * members[0]
            members = torch.cat([members[:1], linked + _AXIS_OWN * own * members[1:]])
        slopes = unknowns.slopes * scales.index_select(0, self.group)
        slopes = slopes if self.start is None else slopes + self.start
        return Draw(slopes, unknowns.effects * scales[-1], scales[-1], members.flatten(0, 1))

    def gradient(self, state: Tensor) -> Tensor:
        """Of the log posterior: [unknowns] -> [unknowns]."""
        draw = self.draw(unknowns := self.unknowns(state))
        basis = self._basis(draw)
        pulls, on_own = zip(
            *(term.pulls(*given) for term, *given in self._given(draw, basis, unknowns)), strict=True
        )
        pull = self._by_judgment(pulls, -1)
        on_basis, on_members = self.by_item(draw.members, pull), self.by_member(basis, pull)
        on_slopes = fast_linear(self.by_feature, on_basis.T.contiguous())
        return self._chain(unknowns, draw, on_slopes, on_basis, on_members, on_own, power=1) - state

    def curvature(self, state: Tensor) -> Tensor:
        """Roughly the diagonal of the negative Hessian, which sizes the steps: [unknowns] -> [unknowns]."""
        draw = self.draw(unknowns := self.unknowns(state))
        basis, squares = self._basis(draw), draw.members.square()
        found, on_own = zip(
            *(term.stiffness(*given) for term, *given in self._given(draw, basis, unknowns)), strict=True
        )
        on_basis = self.by_item(squares, self._by_judgment(found, 1))
        on_members, on_slopes = torch.zeros_like(squares), torch.zeros_like(draw.slopes)
        for term, row, stiffness, variance in zip(
            self.terms, self.rows, found, self.feature_variances, strict=True
        ):
            on_members.index_add_(0, row, stiffness[:, None] * term.records.differences(basis).square())
            on_slopes += variance.outer(torch.zeros(len(squares)).index_add_(0, row, stiffness) @ squares)
        curvature = self._chain(unknowns, draw, on_slopes, on_basis, on_members, on_own, power=2) + 1
        # A scale multiplies many unknowns at once, and the diagonal understates how stiff that makes it.
        curvature[-sum(self.sizes[-3:]) :].mul_(4).add_(7)
        return curvature

    def _reliability(self, unknowns: Unknowns) -> tuple[Tensor, Tensor]:
        """Each member's reliability, and its derivative in s u_i0: [members] twice."""
        offset = unknowns.tastes[0, :, 0] * (unknowns.reliability_scale * self.typical_reliability)
        if self.rank:
            return 1 + offset, torch.ones_like(offset)
        argument = _UNIT_RELIABILITY + 2 * offset
        return softplus(argument), 2 * argument.sigmoid()

    def _basis(self, draw: Draw) -> Tensor:
        basis = fast_linear(self.features, draw.slopes.T.contiguous())
        basis[: self.texts] += draw.effects
        return basis

    def _given(self, draw: Draw, basis: Tensor, unknowns: Unknowns) -> Iterator[tuple[Term, Tensor, Tensor]]:
        """Each term, with its records' rewards and its own unknowns."""
        scores = torch.sparse.sampled_addmm(self.judged, draw.members, basis.T, beta=0).values()
        for term, sides, own in zip(self.terms, self.sides, unknowns.own.split(self.own_sizes), strict=True):
            rewards = scores.index_select(0, sides[0])
            for side in sides[1:]:
                rewards -= scores.index_select(0, side)
            yield term, rewards, own

    def _by_judgment(self, by_term: Sequence[Tensor], second_sign: int) -> Tensor:
        sums = torch.zeros(len(self.by_item.row))
        for sides, values in zip(self.sides, by_term, strict=True):
            for side, sign in zip(sides, (1, second_sign), strict=False):
                sums.index_add_(0, side, values, alpha=sign)
        return sums

    def _chain(
        self,
        unknowns: Unknowns,
        draw: Draw,
        on_slopes: Tensor,
        on_basis: Tensor,
        on_members: Tensor,
        on_own: Sequence[Tensor],
        power: int,
    ) -> Tensor:
        """The chain rule from a draw back to the state: power 1 carries a gradient, and 2 a curvature."""

        def raised(factor: Tensor) -> Tensor:
            return factor if power == 1 else factor.square()

        scales, on_effects = raised(unknowns.scales.sinh() * self.typical), on_basis[: self.texts]
        on_scales = self.membership @ (on_slopes * raised(unknowns.slopes))
        on_scales[-1] = (on_effects * raised(unknowns.effects)).sum(0)
        on_tastes, on_axes = on_members.view_as(unknowns.tastes), unknowns.axes
        if len(on_tastes) > 1:
            (_, link, own), others, main = (
                unknowns.axes[:, :, None],
                on_tastes[1:],
                draw.members[: on_tastes.shape[1]],
            )
            factors = torch.tensor(_AXIS_SHIFT), _AXIS_LINK * main, _AXIS_OWN * unknowns.tastes[1:]
            on_axes = torch.stack([(others * raised(factor)).sum(1) for factor in factors])
            on_tastes[0] += (others * raised(_AXIS_LINK * (1 + link))).sum(0)
            others *= raised(_AXIS_OWN * own)
        on_reliability = on_tastes[0, :, 0] * raised(
            self._reliability(unknowns)[1] * self.typical_reliability
        )
        on_tastes[0, :, 0] = on_reliability * raised(unknowns.reliability_scale)
        parts = (
            on_slopes * scales.index_select(0, self.group),
            on_effects * scales[-1],
            on_tastes,
            *on_own,
            on_axes,
            on_scales * raised(unknowns.scales.cosh() * self.typical),
            on_reliability @ raised(unknowns.tastes[0, :, 0]),
        )
        return torch.cat([part.flatten() for part in parts])
