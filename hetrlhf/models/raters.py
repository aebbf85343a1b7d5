"""From a reward to the rating that each person gives for it.

    margin = offset_i + reward_i / unit

On an ordered scale of a few levels, the margin plus the rater's own logistic noise falls between two cut
points (McCullagh 1980). Any other rating is a share of its range, with a mean of sigmoid(margin), and meets a
graded comparison's loss over its rater's dispersion. That is Bernoulli's likelihood for a vote, and otherwise
the fractional logit (Papke and Wooldridge 1996).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.identity import first_alike, text_numbers
from hetrlhf.feedback.ratings import of_axis
from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.functional.likelihoods import comparison_derivatives, comparison_loss, flattening, ordinal_loss
from hetrlhf.models.columns import fences
from hetrlhf.models.cut_points import bounds, improved
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.storable import Storable

_PRIOR_RATINGS = 8  # a rater's dispersion starts as if they had given so many typical ratings
_LEAST_DISPERSION = 1e-3
_PRIOR_SPREAD = 0.05  # the offsets' variance before any is seen, over that of a rating's noise
_ROUNDS, _LONGEST_STEP = 12, 2.0
# For normal noise, two ratings that differ by one deviation of it have log odds of 2 / sqrt(pi).
_LOG_ODDS_A_DEVIATION = 1.13
_ORDERED_SHARPNESS = 0.85  # between 2 / 3 on a fine scale and 1 on a coarse one
_MOST_TIES = 0.8
_MOST_LEVELS, _RATINGS_A_LEVEL = 11, 10
_BY_MEMBER = ("offsets", "doubts", "dispersions")


class Wins(NamedTuple):
    """Ratings as weighted comparisons of `gain * margin` with `bar`, which have the same loss in the margin.

    A level is a win against the cut point below it, and a loss against the one above. Each is [wins].
    """

    record: Tensor
    win: Tensor
    weight: Tensor
    gain: Tensor
    bar: Tensor


class Raters(Storable):
    """Each tensor but the last three has a row for each member, and a last one for anyone else.

    Args:
        axis: the name of the column that was rated.
        low: the bottom of the scale.
        high: its top.
        votes: whether it has only two values, which leaves no dispersion to learn.
    """

    kind = "raters"
    offsets: Tensor
    doubts: Tensor  # the offsets' variances; the last is their spread in the population
    dispersions: Tensor  # the noise's variance, over a vote's of the same mean or a standard logistic one's
    sharpness: Tensor  # [], the `unit` at a dispersion of 1
    levels: Tensor  # [levels], as shares of the range; empty unless the scale is an ordered one
    cuts: Tensor  # [levels - 1]

    def __init__(self, axis: str, low: float, high: float, votes: bool) -> None:
        super().__init__()
        self.axis, self.low, self.high, self.votes = axis, low, high, votes
        for name in Raters.__annotations__:
            self.register_buffer(name, torch.ones(() if name == "sharpness" else int(name in _BY_MEMBER)))

    @classmethod
    def of(cls, ratings: Feedback, axis: int = 0) -> Self:
        """From the ratings on one axis alone, with a member for each annotator."""
        ratings = of_axis(ratings, axis)
        values = ratings.values[:, 0].clip(*fences(ratings.values[:, 0]))
        levels, counts = np.unique(values, return_counts=True)
        raters = cls(ratings.axes[0], float(levels[0]), float(levels[-1]), len(levels) <= 2)
        raters.dispersions = torch.ones(len(ratings.annotators) + 1)
        if ordered := 2 < len(levels) <= min(_MOST_LEVELS, len(values) / _RATINGS_A_LEVEL):
            raters.levels, raters.sharpness = (
                raters.shares(torch.tensor(levels)),
                torch.tensor(_ORDERED_SHARPNESS),
            )
            raters.cuts = torch.tensor(counts.cumsum()[:-1] / counts.sum()).logit().float()
        records = raters.records(ratings)
        raters = raters.fitted(torch.zeros(len(records)), records, noise=True)
        if not (raters.votes or ordered):
            stiffness = comparison_derivatives(raters.offsets[records.member], records.win)[1].mean()
            ties = min(float(np.square(counts / counts.sum()).sum()), _MOST_TIES)
            raters.sharpness = _LOG_ODDS_A_DEVIATION * stiffness.sqrt() / (1 - ties)
        return raters

    @property
    def ordered(self) -> bool:
        return bool(len(self.cuts))

    @property
    def unit(self) -> float:
        """It makes a difference of rewards about the log odds that a typical rater rates one text higher."""
        return float(self.sharpness / self.dispersions[-1].sqrt())

    @property
    def axes(self) -> list[Self]:
        """These, for the axis that the reward is about, and then those of any other."""
        return [self, *self.children()]  # type: ignore[list-item]

    def beside(self, others: list[Self]) -> Self:
        """With these as its other axes."""
        return self.replaced(**{f"axis_{at}": own for at, own in enumerate(others, 1)})

    def shares(self, values: Tensor) -> Tensor:
        """Of the range: [...] -> [...] float32."""
        return ((values - self.low) / (self.high - self.low or 1)).clamp(0, 1).float()

    def records(self, feedback: Feedback, axis: int = 0) -> Pairs:
        """Each rating on an axis as a share, won by its one item. One person's repeats count as one."""
        ratings = of_axis(feedback, axis)
        anonymous = ratings.annotator == ANONYMOUS
        person = np.where(anonymous, len(ratings.annotators), ratings.annotator)
        judge = np.where(anonymous, len(ratings.annotators) + np.arange(len(ratings)), person)
        text = ratings.items[:, 0] if ratings.features else text_numbers(ratings)[ratings.items[:, 0]]
        judged = first_alike(judge * len(ratings.responses) + text)
        return Pairs(
            torch.from_numpy(ratings.items),
            self.shares(torch.from_numpy(ratings.values[:, 0])),
            torch.from_numpy(person),
            torch.from_numpy(1 / np.bincount(judged)[judged]).float(),
            torch.from_numpy(ratings.annotator),
        )

    def wins(self, records: Pairs) -> Wins:
        """The records' `viewer` says who rated, since their members may have been merged or shuffled."""
        dispersions, record = self.dispersions[records.viewer], torch.arange(len(records))
        if not self.ordered:
            return Wins(
                record, records.win, records.weight / dispersions, 1 + 0 * dispersions, 0 * dispersions
            )
        level = self._level(records.win)
        above, below = record[level > 0], record[level < len(self.cuts)]
        record, cuts = torch.cat([above, below]), self.cuts[torch.cat([level[above] - 1, level[below]])]
        win, gain = (torch.arange(len(record)) < len(above)).float(), dispersions[record].rsqrt()
        return Wins(record, win, records.weight[record], gain, gain * cuts)

    def loss(self, rewards: Tensor, values: Tensor, member: Tensor) -> Tensor:
        """[records] each."""
        return self._loss(self.offsets[member] + rewards / self.unit, self.shares(values), member)

    def expected(self, rewards: Tensor, variance: Tensor, member: Tensor) -> Tensor:
        """The mean rating, in the table's units, for rewards of this posterior `variance`: [...] each."""
        margins, variance = (
            self.offsets[member] + rewards / self.unit,
            self.doubts[member] + variance / self.unit**2,
        )
        if self.ordered:
            gain = self.dispersions[member].rsqrt()
            above = (gain * flattening(gain**2 * variance))[..., None] * (margins[..., None] - self.cuts)
            shares = above.sigmoid() @ self.levels.diff()
        else:
            shares = (margins * flattening(variance)).sigmoid()
        return self.low + (self.high - self.low) * shares.double()

    def keenness(self, member: Tensor) -> Tensor:
        """How much more surely than a typical rater each orders two texts of given rewards: [...]."""
        return (self.dispersions[-1] / self.dispersions[member]).sqrt()

    def blurred(self, variance: float) -> tuple[Self, float]:
        """For margins that lack a part of this `variance`: the raters, and the reward of a margin of 1."""
        if not self.ordered:
            return self.replaced(), self.unit * float(flattening(torch.tensor(variance)))
        noisier = self.replaced(dispersions=self.dispersions / flattening(variance / self.dispersions) ** 2)
        return noisier, noisier.unit

    def rows(self, kept: Tensor) -> Self:
        """With only these rows [n], the last of which must be the last."""
        return self._changed(lambda _, own, name: getattr(own, name)[kept])

    def joined(self, later: Self) -> Self:
        """These members, and then those of `later`."""

        def rows(axis: int, own: Self, name: str) -> Tensor:
            old, new = getattr(own, name), getattr(later.axes[axis], name)
            return torch.cat([old[:-1], new[:-1], old[-1:]])

        return self._changed(rows)

    def strangers(self, count: int) -> Self:
        """So many members, of whom nothing is known."""
        return self.rows(torch.full((count + 1,), -1))

    def fitted(self, rewards: Tensor, records: Pairs, noise: bool, population: bool = True) -> Self:
        """With the offsets that suit these `rewards` [records], and if `noise` the dispersions and cuts.

        The last row is learned too, by empirical Bayes, unless `population` is false.
        """
        rater, rows, latent = records.member, len(self.dispersions), rewards / self.unit
        found, named = self.replaced(), (torch.arange(rows) < rows - 1).float()
        mean, spread = self.offsets[-1], self.doubts[-1]
        if population:
            mean, spread = (
                (0 if self.ordered else records.win.mean().logit(1e-3)) - latent.mean(),
                torch.ones(()),
            )
        offsets = mean.expand(rows)
        for _ in range(_ROUNDS):
            wins, margins = found.wins(records), offsets[rater] + latent
            first, second = comparison_derivatives(wins.gain * margins[wins.record] - wins.bar, wins.win)
            first, second = wins.weight * wins.gain * first, wins.weight * wins.gain**2 * second
            slope, stiffness = (rater[wins.record].bincount(each, rows).float() for each in (first, second))
            shrink = 1 / (1 + named * spread * stiffness)
            if population:
                pull = stiffness * (offsets - mean) - slope
                step = (shrink @ pull) / (shrink @ stiffness).clamp(min=1e-6)
                mean = mean + step.clamp(-_LONGEST_STEP, _LONGEST_STEP)
            doubts = named * spread * shrink
            step = mean + doubts * (stiffness * (offsets - mean) - slope) - offsets
            longest = _LONGEST_STEP * (found.dispersions.sqrt() if self.ordered else torch.ones(()))
            offsets = offsets + step.clamp(-longest, longest)
            if noise:
                found = found.with_noise(margins, doubts[rater], records, population)
            if population:  # MacKay's fixed point
                least = _PRIOR_SPREAD * (records.weight.sum() / second.sum().clamp(min=1e-3)).clamp(max=1e3)
                spread = ((offsets - mean).square().sum() + least) / ((1 - shrink).sum() + 1)
        doubts[-1] = spread * (rows > 1 or not population)
        return found.replaced(offsets=offsets, doubts=doubts)

    def calibrated(self, rewards: Tensor, records: Pairs) -> Self:
        """`fitted` to `rewards` [records] that were learned in another unit, which is found too."""
        tried = [self.replaced(sharpness=self.sharpness * own) for own in np.geomspace(0.25, 16, 25).tolist()]
        tried = [
            own.with_noise_for(rewards, records) if own.ordered else own.fitted(rewards, records, False)
            for own in tried
        ]

        def loss(own: Self) -> float:
            return float(
                own._loss(own.offsets[records.member] + rewards / own.unit, records.win, records.member).sum()
            )

        return min(tried, key=loss)

    def with_noise_for(self, rewards: Tensor, records: Pairs) -> Self:
        """`fitted` with the noise, in the same `unit`."""
        found = self.fitted(rewards, records, noise=True)
        return found.replaced(sharpness=found.sharpness * self.unit / found.unit)

    def with_noise(self, margins: Tensor, doubts: Tensor, records: Pairs, population: bool = True) -> Self:
        """A step toward the dispersions and cuts that suit `margins` of variances `doubts` [records]."""
        if self.votes:
            return self
        assert records.viewer is not None
        records = replace(records, member=records.viewer % len(self.dispersions))
        if self.ordered:
            given = records, self._level(records.win), margins, doubts
            cuts, found = improved(self.cuts, self.dispersions, *given, _PRIOR_RATINGS, population)
            return self.replaced(cuts=cuts, dispersions=found.clamp(min=_LEAST_DISPERSION))
        first, second = comparison_derivatives(margins, records.win)
        errors, expected = (
            records.member.bincount(records.weight * each, len(self.dispersions)).float()
            for each in (first.square() + second.square() * doubts, second)
        )
        typical = errors.sum() / expected.sum() if population else self.dispersions[-1]
        prior = _PRIOR_RATINGS * expected.sum() / records.weight.sum()
        found = (errors + prior * typical) / (expected + prior)
        if population:  # again from the geometric mean, which a few wild raters do not inflate
            usual = (found.clamp(min=_LEAST_DISPERSION).log() @ expected / expected.sum()).exp()
            found = (errors + prior * usual) / (expected + prior)
        found[-1] = typical
        return self.replaced(dispersions=found.clamp(min=_LEAST_DISPERSION))

    def _loss(self, margins: Tensor, shares: Tensor, member: Tensor) -> Tensor:
        if not self.ordered:
            return comparison_loss(margins, shares) / self.dispersions[member]
        gain, (lower, upper) = self.dispersions[member].rsqrt(), bounds(self.cuts, self._level(shares))
        return ordinal_loss(gain * margins, gain * lower, gain * upper)

    def _level(self, shares: Tensor) -> Tensor:
        """The nearest: [...] -> [...] int64."""
        return torch.bucketize(shares.contiguous(), (self.levels[1:] + self.levels[:-1]) / 2)

    def _changed(self, rows: Callable[[int, Self, str], Tensor]) -> Self:
        """With what `rows` gives for each axis's number, its raters and each tensor's name."""
        changed = [
            own.replaced(**{name: rows(at, own, name) for name in _BY_MEMBER})
            for at, own in enumerate(self.axes)
        ]
        return changed[0].beside(changed[1:])
