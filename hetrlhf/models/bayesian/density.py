"""The gradient and curvature of the log posterior, by hand, since they are taken thousands of times.

    reward_i(y) = reliability_i z_0(y) + u_i . z_1..k(y)        z(y) = W x(y) + e_y
    reliability_i = 1 + s u_i0
    log odds that i chooses the left response = reward_i(left) - reward_i(right) + lean_i
    log odds of the share of its range that i's rating has = offset_i + reward_i(y) / unit

Every unknown is a standard normal times a scale. There is a scale for each column of z and each group of
features, so the data decide the rank, and which features each direction of disagreement reads. A scale is its
typical size times the sinh of a standard normal: it may vanish, and with evidence it may be ten times larger.

The slopes on an existing reward's score are centred on those that give that score, and all others on zero.

At rank 0 reliability is kept positive, so that members differ in noise and in nothing else.
"""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, one_hot, pad, softplus

from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.raters import Raters
from hetrlhf.runtime.products import fast_linear

_POPULATION_SCALE = 0.6
_DEVIATION_SCALE = 0.4  # of the first direction; the n-th has 1 / n of it
_RELIABILITY_SCALE = 0.3
_START_DOUBT = 0.3  # of an existing score's weight, whose units may be far from log odds
# On texts that are seldom judged, effects can only mimic noise, so their typical scale is smaller.
_FEW_JUDGMENTS, _EFFECT_SHARE = 4, 0.4
_LEAN_SCALE = 0.1  # times sinh(2 u): mostly slight, but one person in 40 all but always takes one side
_UNIT_RELIABILITY = math.log(math.e - 1)  # softplus of it is 1


class Unknowns(NamedTuple):
    """Views of one flat vector, whose prior is standard normal."""

    slopes: Tensor  # [features, columns]
    effects: Tensor  # [texts, columns]
    tastes: Tensor  # [members, columns]
    leans: Tensor  # [viewers]
    scales: Tensor  # [groups + 1, columns]; the last row is the effects'
    reliability_scale: Tensor  # [1]


class Draw(NamedTuple):
    slopes: Tensor  # [features, columns], W
    effects: Tensor  # [texts, columns], e
    effect_scale: Tensor  # [columns], of the effect of a text not seen
    members: Tensor  # [members, columns], reliability and u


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
        pairs: Pairs,
        rank: int,
        likelihood: Likelihood,
        start: Tensor | None = None,
    ) -> None:
        self.features, self.texts, self.pairs, self.rank = features, texts, pairs, rank
        self.likelihood, self.weight, self.width = likelihood, pairs.weight, pairs.items.shape[1]
        items, members, columns = len(features), int(pairs.member.max()) + 1, rank + 1
        self.by_feature = features.T.contiguous()
        self.group = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))
        self.membership = one_hot(self.group, len(groups) + 1).T.float()
        self.shapes: list[tuple[int, ...]] = [(sum(groups), columns), (texts, columns), (members, columns)]
        self.shapes += [(self._viewers(),), (len(groups) + 1, columns), (1,)]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        deviations = _DEVIATION_SCALE / torch.arange(1.0, columns)
        self.typical = torch.cat([torch.tensor([_POPULATION_SCALE]), deviations]).repeat(len(groups) + 1, 1)
        if self.width * float(pairs.weight.sum()) < _FEW_JUDGMENTS * items:
            self.typical[-1] *= _EFFECT_SHARE
        self.start = pad(start[:, None], (0, rank)) if start is not None and len(start) else None
        if self.start is not None:
            doubt = _START_DOUBT * self.membership @ self.start[:, 0].abs()
            self.typical[:, 0] = self.typical[:, 0].maximum(doubt)
        self.typical_reliability = _RELIABILITY_SCALE if members > 1 else 0.0
        # A judgment is one member's score of one item. Each is computed once, however many pairs use it.
        judgments, index = (pairs.member[:, None] * items + pairs.items).unique(return_inverse=True)
        member, item, self.sides = judgments // items, judgments % items, index.T.contiguous()
        self.by_item, self.by_member = _Bags(item, member, items), _Bags(member, item, members)
        starts = torch.searchsorted(member, torch.arange(members + 1))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            self.judged = torch.sparse_csr_tensor(starts, item, torch.zeros(len(item)), (members, items))
        sample = pairs.spread(2048).differences(features)
        self.feature_variance = sample.square().mean(0)[:, None]

    def unknowns(self, state: Tensor) -> Unknowns:
        parts = zip(state.split(self.sizes), self.shapes, strict=True)
        return Unknowns(*(part.view(shape) for part, shape in parts))

    def draw(self, unknowns: Unknowns) -> Draw:
        scales = unknowns.scales.sinh() * self.typical
        members = unknowns.tastes.clone()
        members[:, 0] = self._reliability(unknowns)[0]
        slopes = unknowns.slopes * scales.index_select(0, self.group)
        slopes = slopes if self.start is None else slopes + self.start
        return Draw(slopes, unknowns.effects * scales[-1], scales[-1], members)

    def gradient(self, state: Tensor) -> Tensor:
        """Of the log posterior: [unknowns] -> [unknowns]."""
        draw = self.draw(unknowns := self.unknowns(state))
        basis = self._basis(draw)
        margins = self._margins(draw, basis, unknowns.leans)
        surprise = -self.weight * self.likelihood.derivatives(margins, self.pairs.win)[0]
        pull = self._by_judgment(surprise, -1)
        on_basis, on_members = self.by_item(draw.members, pull), self.by_member(basis, pull)
        on_slopes = fast_linear(self.by_feature, on_basis.T.contiguous())
        return self._chain(unknowns, on_slopes, on_basis, on_members, surprise, power=1) - state

    def curvature(self, state: Tensor) -> Tensor:
        """Roughly the diagonal of the negative Hessian, which sizes the steps: [unknowns] -> [unknowns]."""
        draw = self.draw(unknowns := self.unknowns(state))
        basis = self._basis(draw)
        margins = self._margins(draw, basis, unknowns.leans)
        stiffness = self._stiffness(*self.likelihood.derivatives(margins, self.pairs.win))
        on_basis = self.by_item(draw.members.square(), self._by_judgment(stiffness, 1))
        on_members = torch.zeros_like(draw.members).index_add_(
            0, self.pairs.member, stiffness[:, None] * self.pairs.differences(basis).square()
        )
        on_slopes = self.feature_variance * on_basis.sum(0) / self.width
        curvature = self._chain(unknowns, on_slopes, on_basis, on_members, stiffness, power=2) + 1
        # A scale multiplies many unknowns at once, and the diagonal understates how stiff that makes it.
        curvature[-sum(self.sizes[-2:]) :].mul_(4).add_(7)
        return curvature

    def _stiffness(self, first: Tensor, second: Tensor) -> Tensor:
        """From the derivatives of each record's loss: [records] each."""
        return self.weight * (0.05 + 0.8 * second)

    def _viewers(self) -> int:
        return 0 if self.pairs.viewer is None else int(self.pairs.viewer.max()) + 1

    def _leans(self, leans: Tensor) -> Tensor:
        """What is added to the margins of no viewer, and then of each: [viewers] -> [viewers + 1]."""
        return pad(_LEAN_SCALE * (2 * leans).sinh(), (1, 0))

    def _on_leans(self, leans: Tensor, sums: Tensor, power: int) -> Tensor:
        """The chain rule back through `_leans`."""
        return sums[1:] * (2 * _LEAN_SCALE * (2 * leans).cosh()) ** power

    def _reliability(self, unknowns: Unknowns) -> tuple[Tensor, Tensor]:
        """Each member's reliability, and its derivative in s u_i0: [members] twice."""
        offset = unknowns.tastes[:, 0] * (unknowns.reliability_scale * self.typical_reliability)
        if self.rank:
            return 1 + offset, torch.ones_like(offset)
        argument = _UNIT_RELIABILITY + 2 * offset
        return softplus(argument), 2 * argument.sigmoid()

    def _basis(self, draw: Draw) -> Tensor:
        basis = fast_linear(self.features, draw.slopes.T.contiguous())
        basis[: self.texts] += draw.effects
        return basis

    def _margins(self, draw: Draw, basis: Tensor, leans: Tensor) -> Tensor:
        scores = torch.sparse.sampled_addmm(self.judged, draw.members, basis.T, beta=0).values()
        margins = scores.index_select(0, self.sides[0])
        for side in self.sides[1:]:
            margins -= scores.index_select(0, side)
        if self.pairs.viewer is not None:
            margins += self._leans(leans).index_select(0, self.pairs.viewer + 1)
        return margins

    def _by_judgment(self, values: Tensor, second_sign: int) -> Tensor:
        sums = torch.zeros(len(self.by_item.row)).index_add_(0, self.sides[0], values)
        for side in self.sides[1:]:
            sums.index_add_(0, side, values, alpha=second_sign)
        return sums

    def _chain(
        self,
        unknowns: Unknowns,
        on_slopes: Tensor,
        on_basis: Tensor,
        on_members: Tensor,
        on_margins: Tensor,
        power: int,
    ) -> Tensor:
        """The chain rule from a draw back to the state: power 1 carries a gradient, and 2 a curvature."""

        def raised(factor: Tensor) -> Tensor:
            return factor if power == 1 else factor.square()

        scales, on_effects = raised(unknowns.scales.sinh() * self.typical), on_basis[: self.texts]
        on_scales = self.membership @ (on_slopes * raised(unknowns.slopes))
        on_scales[-1] = (on_effects * raised(unknowns.effects)).sum(0)
        on_reliability = on_members[:, 0] * raised(self._reliability(unknowns)[1] * self.typical_reliability)
        on_members[:, 0] = on_reliability * raised(unknowns.reliability_scale)
        on_leans = unknowns.leans
        if self.pairs.viewer is not None:
            sums = torch.zeros(len(on_leans) + 1).index_add_(0, self.pairs.viewer + 1, on_margins)
            on_leans = self._on_leans(unknowns.leans, sums, power)
        parts = (
            on_slopes * scales.index_select(0, self.group),
            on_effects * scales[-1],
            on_members,
            on_leans,
            on_scales * raised(unknowns.scales.cosh() * self.typical),
            on_reliability @ raised(unknowns.tastes[:, 0]),
        )
        return torch.cat([part.flatten() for part in parts])


class RatingDensity(Density):
    """Its draws are of rewards over `raters.unit`. The leans are each rater's offset, and last a common one.

    Each rater's dispersion follows their residuals in the chain, as in stochastic EM.
    """

    def __init__(self, raters: Raters, *arguments: Any) -> None:
        self.raters = raters.replaced()
        super().__init__(*arguments)
        self.typical /= raters.unit
        self.start = None if self.start is None else self.start / raters.unit
        self._weigh(raters.dispersions)
        self.mean, self.spread = float(raters.offsets[-1]), float(raters.doubts[-1].sqrt())

    def _stiffness(self, first: Tensor, second: Tensor) -> Tensor:
        self._weigh(self.raters.dispersed(first.square(), second, self.pairs))
        return super()._stiffness(first, second)

    def _weigh(self, dispersions: Tensor) -> None:
        if not self.typical_reliability:  # one reward for all would write a minority off as noise
            dispersions = dispersions[-1].expand_as(dispersions)
        self.raters.dispersions, self.weight = dispersions, self.pairs.weight / dispersions[self.pairs.viewer]

    def _viewers(self) -> int:
        return len(self.raters.offsets)

    def _leans(self, leans: Tensor) -> Tensor:
        return pad(self.spread * leans[:-1], (1, 1)) + (self.mean + leans[-1])

    def _on_leans(self, leans: Tensor, sums: Tensor, power: int) -> Tensor:
        return torch.cat([sums[1:-1] * self.spread**power, sums.sum()[None]])
