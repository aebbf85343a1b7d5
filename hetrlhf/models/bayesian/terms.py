"""The likelihood of each kind of record, as the sampler wants it: slopes and curvatures in the margins.

log odds that i chooses the left response = reward_i(left) - reward_i(right) + lean_i
a rating's margin = offset_i + reward_i(y) / unit
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.functional.likelihoods import choice_derivatives, comparison_derivatives
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.raters import Raters

_LEAN_SCALE = 0.1  # times sinh(2 u): mostly slight, but one person in 40 all but always takes one side
_UNIT_DOUBT = 0.7  # of its log, where comparisons say what a reward of 1 is


class Term:
    """Some `records` on one `axis`, with `size` unknowns of their own, whose prior is standard normal.

    `rewards` are each record's first less any second, [records].
    """

    records: Pairs
    size: int
    axis = 0

    def pulls(self, rewards: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the log likelihood in both."""
        raise NotImplementedError

    def stiffness(self, rewards: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """Roughly its curvature in both."""
        raise NotImplementedError


class Comparisons(Term):
    """The unknowns are each viewer's lean toward the left."""

    def __init__(self, records: Pairs, likelihood: Likelihood) -> None:
        self.records, self.likelihood = records, likelihood
        self.size = 0 if records.viewer is None else int(records.viewer.max()) + 1

    def pulls(self, rewards: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        pulls = -self.records.weight * self._derivatives(rewards, own)[0]
        return pulls, self._on_leans(pulls, own, 1)

    def stiffness(self, rewards: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        stiffness = self.records.weight * _steadied(self._derivatives(rewards, own)[1])
        return stiffness, self._on_leans(stiffness, own, 2)

    def _derivatives(self, margins: Tensor, leans: Tensor) -> tuple[Tensor, Tensor]:
        if (viewer := self.records.viewer) is not None:
            margins = margins + pad(_LEAN_SCALE * (2 * leans).sinh(), (1, 0)).index_select(0, viewer + 1)
        if self.records.choice is None or not self.likelihood.logistic:
            return self.likelihood.derivatives(margins, self.records.win)
        sign = 2 * self.records.win - 1
        first, second = choice_derivatives(sign * margins, self.records.choice)
        return sign * first, second

    def _on_leans(self, values: Tensor, leans: Tensor, power: int) -> Tensor:
        if self.records.viewer is None:
            return leans
        sums = torch.zeros(self.size + 1).index_add_(0, self.records.viewer + 1, values)
        return sums[1:] * (2 * _LEAN_SCALE * (2 * leans).cosh()) ** power


class Ratings(Term):
    """The unknowns are each rater's offset, a common one, and if `compared` the log of a factor on `unit`.

    The raters' noise and any cut points follow their residuals in the chain, as in stochastic EM.

    Args:
        alike: every rater has the typical noise. One reward for all would write a minority off as noise.
    """

    def __init__(self, records: Pairs, raters: Raters, axis: int, alike: bool, compared: bool) -> None:
        self.records, self.axis, self.alike, self.size = records, axis, alike, len(raters.offsets) + 1
        self._unit, self._unit_doubt = raters.unit, _UNIT_DOUBT * compared
        self._mean, self._spread = float(raters.offsets[-1]), float(raters.doubts[-1].sqrt())
        assert records.viewer is not None
        self._rater = records.viewer + 1
        self._take(raters)

    def unit(self, own: Tensor) -> Tensor:
        """The reward of a margin of 1: []."""
        return self._unit * (-self._unit_doubt * own[-1]).exp()

    def pulls(self, rewards: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        pulls = -self._derivative(self._margins(rewards, own), 1)
        return self._chain(pulls, rewards, own, 1)

    def stiffness(self, rewards: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        margins = self._margins(rewards, own)
        self._take(self.raters.with_noise(margins, torch.zeros(()), self.records))
        return self._chain(self._derivative(margins, 2), rewards, own, 2)

    def _take(self, raters: Raters) -> None:
        if self.alike:
            raters = raters.replaced(dispersions=raters.dispersions[-1].expand_as(raters.dispersions))
        self.raters, self._wins = raters, raters.wins(self.records)

    def _margins(self, rewards: Tensor, own: Tensor) -> Tensor:
        offsets = pad(self._spread * own[:-2], (1, 0)) + (self._mean + own[-2])
        return offsets.index_select(0, self._rater).addcdiv_(rewards, self.unit(own))

    def _derivative(self, margins: Tensor, order: int) -> Tensor:
        """Of each record's loss in its margin: [records]."""
        wins, ordered = self._wins, self.raters.ordered
        odds = wins.gain * margins.index_select(0, wins.record) - wins.bar if ordered else margins
        found = comparison_derivatives(odds, wins.win)[order - 1]
        found = wins.weight * (_steadied(found) if order == 2 else found)
        return (
            torch.zeros_like(margins).index_add_(0, wins.record, found * wins.gain**order)
            if ordered
            else found
        )

    def _chain(self, values: Tensor, rewards: Tensor, own: Tensor, power: int) -> tuple[Tensor, Tensor]:
        sums, on_rewards = (
            torch.zeros(self.size - 1).index_add_(0, self._rater, values),
            values / self.unit(own) ** power,
        )
        # Like any scale, the unit is stiffer than its own curvature says.
        on_unit = (
            power**2 * on_rewards @ (self._unit_doubt * rewards) ** power if self._unit_doubt else 0 * own[-1]
        )
        return on_rewards, torch.cat([sums[1:] * self._spread**power, sums.sum()[None], on_unit[None]])


def terms_of(
    pairs: Pairs, ratings: list[Pairs], raters: Raters | None, likelihood: Likelihood, alike: bool
) -> list[Term]:
    """`ratings` are those of each of the raters' first axes."""
    terms: list[Term] = [Comparisons(pairs, likelihood)] if len(pairs) else []
    for axis, (records, own) in enumerate(zip(ratings, raters.axes if raters else (), strict=False)):
        terms.append(Ratings(records, own, axis, alike, compared=bool(len(pairs)) and not axis))
    return terms


def _steadied(curvature: Tensor) -> Tensor:
    return 0.05 + 0.8 * curvature
