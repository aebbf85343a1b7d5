"""From a reward to the rating that each person gives for it.

    expected rating = low + (high - low) * sigmoid(offset_i + reward_i / unit)

A rating is a share of its range, and meets a graded comparison's loss, over its rater's dispersion. That is
Bernoulli's likelihood for a vote, and otherwise the fractional logit (Papke and Wooldridge 1996).
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.identity import first_alike, text_numbers
from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.functional.likelihoods import flattening
from hetrlhf.models.columns import fences
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.storable import Storable

_PRIOR_RATINGS = 8  # a rater's dispersion starts as if they had given so many typical ratings
_LEAST_DISPERSION = 1e-3
_PRIOR_SPREAD = 0.05  # the offsets' variance before any is seen, over that of a rating's noise
_ROUNDS, _LONGEST_STEP = 12, 2.0
# For normal noise, two ratings that differ by one deviation of it have log odds of 2 / sqrt(pi).
_LOG_ODDS_A_DEVIATION = 1.13
_MOST_TIES = 0.8


class Raters(Storable):
    """Each tensor has a row for each member, and a last one for anyone else.

    Args:
        axis: the name of the column that was rated.
        low: the bottom of the scale.
        high: its top.
        votes: whether it has only two values, which leaves no dispersion to learn.
    """

    kind = "raters"
    offsets: Tensor
    doubts: Tensor  # the offsets' variances; the last is their spread in the population
    dispersions: Tensor  # the variance of a share, over that of a vote with the same mean
    sharpness: Tensor  # [], the `unit` at a dispersion of 1

    def __init__(self, axis: str, low: float, high: float, votes: bool) -> None:
        super().__init__()
        self.axis, self.low, self.high, self.votes = axis, low, high, votes
        for name in Raters.__annotations__:
            self.register_buffer(name, torch.ones(() if name == "sharpness" else 1))

    @classmethod
    def of(cls, ratings: Feedback, likelihood: Likelihood) -> Self:
        """From the ratings alone, with a member for each annotator."""
        values = ratings.values[:, 0].clip(*fences(ratings.values[:, 0]))
        levels, counts = np.unique(values, return_counts=True)
        raters = cls(ratings.axes[0], float(levels[0]), float(levels[-1]), len(levels) <= 2)
        raters.dispersions = torch.ones(len(ratings.annotators) + 1)
        records = raters.records(ratings)
        raters = raters.fitted(torch.zeros(len(records)), records, likelihood, noise=True)
        if not raters.votes:
            stiffness = likelihood.derivatives(raters.offsets[records.member], records.win)[1].mean()
            ties = min(float(np.square(counts / counts.sum()).sum()), _MOST_TIES)
            raters.sharpness = _LOG_ODDS_A_DEVIATION * stiffness.sqrt() / (1 - ties)
        return raters

    @property
    def unit(self) -> float:
        """It makes a difference of rewards about the log odds that a typical rater rates one text higher."""
        return float(self.sharpness / self.dispersions[-1].sqrt())

    def shares(self, values: Tensor) -> Tensor:
        """Of the range: [...] -> [...] float32."""
        return ((values - self.low) / (self.high - self.low or 1)).clamp(0, 1).float()

    def records(self, ratings: Feedback) -> Pairs:
        """Each rating as a share, won by its one item. One person's repeated ratings count as one."""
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

    def loss(self, likelihood: Likelihood, rewards: Tensor, values: Tensor, member: Tensor) -> Tensor:
        """[records] each."""
        margins = self.offsets[member] + rewards / self.unit
        return likelihood.comparison_loss(margins, self.shares(values)) / self.dispersions[member]

    def expected(self, likelihood: Likelihood, rewards: Tensor, variance: Tensor, member: Tensor) -> Tensor:
        """The mean rating, in the table's units, for rewards of this posterior `variance`: [...] each."""
        margins = self.offsets[member] + rewards / self.unit
        margins = margins * flattening(self.doubts[member] + variance / self.unit**2)
        return self.low + (self.high - self.low) * likelihood.log_odds(margins).sigmoid().double()

    def keenness(self, member: Tensor) -> Tensor:
        """How much more surely than a typical rater each orders two texts of given rewards: [...]."""
        return (self.dispersions[-1] / self.dispersions[member]).sqrt()

    def rows(self, kept: Tensor) -> Self:
        """With only these rows [n], the last of which must be the last."""
        return self.replaced(**{name: getattr(self, name)[kept] for name in _BY_MEMBER})

    def joined(self, later: Self) -> Self:
        """These members, and then those of `later`."""
        both = {name: (getattr(self, name), getattr(later, name)) for name in _BY_MEMBER}
        return self.replaced(
            **{n: torch.cat([own[:-1], new[:-1], own[-1:]]) for n, (own, new) in both.items()}
        )

    def strangers(self, count: int) -> Self:
        """So many members, of whom nothing is known."""
        return self.rows(torch.full((count + 1,), -1))

    def fitted(
        self, rewards: Tensor, records: Pairs, likelihood: Likelihood, noise: bool, population: bool = True
    ) -> Self:
        """With the offsets that suit these `rewards` [records], and if `noise` the dispersions.

        The last row is learned too, by empirical Bayes, unless `population` is false.
        """
        rater, rows, latent = records.member, len(self.dispersions), rewards / self.unit
        found, named = self.replaced(), (torch.arange(rows) < rows - 1).float()
        mean, spread = self.offsets[-1], self.doubts[-1]
        if population:
            mean, spread = records.win.mean().logit(1e-3) - latent.mean(), torch.ones(())
        offsets = mean.expand(rows)
        for _ in range(_ROUNDS):
            first, second = likelihood.derivatives(offsets[rater] + latent, records.win)
            weight = records.weight / found.dispersions[rater]
            slope, stiffness = (rater.bincount(weight * each, rows).float() for each in (first, second))
            shrink = 1 / (1 + named * spread * stiffness)
            if population:
                pull = stiffness * (offsets - mean) - slope
                step = (shrink @ pull) / (shrink @ stiffness).clamp(min=1e-6)
                mean = mean + step.clamp(-_LONGEST_STEP, _LONGEST_STEP)
            doubts = named * spread * shrink
            step = mean + doubts * (stiffness * (offsets - mean) - slope) - offsets
            offsets = offsets + step.clamp(-_LONGEST_STEP, _LONGEST_STEP)
            if noise:
                squares = first.square() + second.square() * doubts[rater]
                found.dispersions = found.dispersed(squares, second, records, population)
            if population:  # MacKay's fixed point
                least = _PRIOR_SPREAD * found.dispersions[-1] / second.mean().clamp(min=1e-3)
                spread = ((offsets - mean).square().sum() + least) / ((1 - shrink).sum() + 1)
        doubts[-1] = spread * (rows > 1 or not population)
        return found.replaced(offsets=offsets, doubts=doubts)

    def dispersed(
        self, squares: Tensor, stiffness: Tensor, records: Pairs, population: bool = True
    ) -> Tensor:
        """`dispersions`, from each record's squared slope of the loss and its curvature: [records] twice.

        The records' `viewer` says who rated, since their members may have been merged or shuffled.
        """
        if self.votes:
            return self.dispersions
        assert records.viewer is not None
        rater, rows = records.viewer % len(self.dispersions), len(self.dispersions)
        errors, expected = (
            rater.bincount(records.weight * each, rows).float() for each in (squares, stiffness)
        )
        typical = errors.sum() / expected.sum() if population else self.dispersions[-1]
        prior = _PRIOR_RATINGS * expected.sum() / records.weight.sum()
        found = (errors + prior * typical) / (expected + prior)
        if population:  # again from the geometric mean, which a few wild raters do not inflate
            usual = (found.clamp(min=_LEAST_DISPERSION).log() @ expected / expected.sum()).exp()
            found = (errors + prior * usual) / (expected + prior)
        found[-1] = typical
        return found.clamp(min=_LEAST_DISPERSION)


_BY_MEMBER = ("offsets", "doubts", "dispersions")
