"""Fitting the Bayesian head: sample the posterior, then keep its mean and spread in a few columns."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import first_alike
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import Feedback
from hetrlhf.functional.likelihoods import flattening
from hetrlhf.models.bayesian.density import Density, Draw, RatingDensity
from hetrlhf.models.bayesian.features import FeatureMap
from hetrlhf.models.bayesian.known import KnownTexts
from hetrlhf.models.bayesian.sampler import sample
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.raters import Raters
from hetrlhf.models.representation import Representation
from hetrlhf.runtime.products import fast_linear

MAX_RANK = 15  # with the population's column, one 512-bit register
_DRAWS = 96  # for each whole thousand steps; the head keeps about this many
_PROBE_PAIRS = 512
_SMALLEST_DIRECTION = 0.002  # of the variance of all margins
_JITTER = 1e-4  # keeps every covariance invertible
_PARTNERS = 2  # of a rating, in the pairs that simpler heads and clusters learn from
_INDEPENDENT_SHARE = 0.01  # of the slopes' variance, for the directions that so few draws miss


class Training:
    """Training records and their features, prepared once for all the heads fitted to them."""

    records: Pairs
    """What the sampler reads: pairs or, if there are `raters`, ratings."""

    @torch.no_grad()
    def __init__(self, representation: Representation, feedback: Feedback) -> None:
        feedback = feedback.pairs()
        if not len(feedback):
            raise InputError(f"{feedback.source}: there is no record to train on")
        # Variants of a text are one item, unless the comparison is between them: then none gets an effect.
        keys = representation.key.numpy()[feedback.items]
        merged = feedback.items.ravel()[first_alike(keys.ravel())].reshape(keys.shape)
        apart = (keys == keys[:, ::-1]) & (feedback.items != feedback.items[:, ::-1])
        # Nor are they one if the table gives them different features.
        columns = representation.features[:, representation.layout.encoded :].numpy()
        variants = merged != feedback.items
        apart[variants] |= (
            columns.take(merged[variants], 0) != columns.take(feedback.items[variants], 0)
        ).any(1)
        contrasted = np.isin(keys, keys[apart])
        self._feedback = feedback = replace(feedback, items=np.where(contrasted, feedback.items, merged))
        self.raters = Raters.of(feedback, Likelihood()) if feedback.kind == "ratings" else None
        pairs = self.raters.records(feedback) if self.raters else Pairs.of(feedback)
        # Items are renumbered: first, by key, those in several pairs, which alone get effects; then the rest.
        used, index, uses = pairs.items.unique(return_inverse=True, return_counts=True)
        uses[index[torch.from_numpy(contrasted)]] = 1
        order = representation.key[used].argsort(stable=True)
        order = order[(uses[order] == 1).argsort(stable=True)]
        self.annotators, self.texts = len(feedback.annotators), int((uses > 1).sum())
        self._used, self._places = used, order.argsort()
        self.records = self._contrasts = replace(pairs, items=self._places[index])
        if self.raters:  # any two texts, since a rating is of the prompt too
            shuffled = self.records.spread(len(pairs)).items
            self._contrasts = replace(self.records, items=torch.cat([self.records.items, shuffled], 1))
        representation = representation[used[order]]
        self.known = KnownTexts.of(representation, self.texts)
        self.feature_map = FeatureMap.fit(representation, self._contrasts, rated=bool(self.raters))
        self.features = self.feature_map(representation)

    @cached_property
    def pairs(self) -> Pairs:
        """The `records`, or the comparisons that they imply."""
        if self.raters is None:
            return self.records
        pairs = Pairs.of(compared(self._feedback, _PARTNERS))
        return replace(pairs, items=self._places[torch.searchsorted(self._used, pairs.items)])

    @torch.no_grad()
    def posterior(
        self, pairs: Pairs, members: int, likelihood: Likelihood, rank: int | None, steps: int, seed: int
    ) -> dict[str, Any]:
        """The parts of a `BayesianHead`, for the `records` as `pairs` deal them to so many `members`."""
        active, member, counts = pairs.member.unique(return_inverse=True, return_counts=True)
        several = len(active) > 1
        rank = (min(MAX_RANK, len(active)) if rank is None else rank) if several else 0
        compact = replace(pairs, member=member)
        groups, centre = self.feature_map.groups, self.feature_map.start
        model = (self.features, groups, self.texts, compact, rank, likelihood, centre)
        density = RatingDensity(self.raters, *model) if self.raters else Density(*model)
        generator = torch.Generator().manual_seed(seed)
        start = torch.randn(sum(density.sizes), generator=generator) * 0.3
        start[-sum(density.sizes[-2:]) :] = 0.5
        states = sample(density, start, steps, _DRAWS * max(steps // 1000, 1), generator)
        draws, raters = [], self.raters and self.raters.replaced(dispersions=0 * self.raters.dispersions)
        with torch.inference_mode():  # on a small table, a step is mostly each operation's overhead
            for state in states:
                draws.append(density.draw(density.unknowns(state)))
                if raters and isinstance(density, RatingDensity):
                    raters.dispersions += (density.raters.dispersions - raters.dispersions) / len(draws)

        # Each annotator counts once in the population; anonymous records count as their share of all.
        named = active < members
        anonymous = counts[~named].sum() / counts.sum()
        shares = torch.where(named, (1 - anonymous) / named.sum().clamp(min=1), anonymous)
        probed = self._probed(draws)
        mixes, deviations, spread, missed = self._directions(
            draws, probed, shares, rank + 1 if several else 0, raters.unit if raters else 1
        )
        margins = (probed @ mixes).double()
        errors = (margins[..., 0] - margins[..., 0].mean(0))[_kept(draws)]
        means = torch.zeros(members + 1, mixes.shape[-1])
        means[:, 0], means[active[named], 1:] = 1, deviations[named]
        return self._basis(draws, mixes) | {
            "population_errors": (errors @ torch.linalg.pinv(margins.mean(0), rtol=1e-4).T).float(),
            # The more columns the data fill, the more of what they miss is taste, and not noise.
            "unexplained": missed / 2 * (len(spread) / MAX_RANK) ** 2,
            "means": means,
            "raters": raters,
            "covariances": torch.block_diag(torch.tensor([[_JITTER]]), spread)[None],  # a newcomer's
        }

    def _probed(self, draws: list[Draw]) -> Tensor:
        """Each draw's margins on some pairs, over the root of their count: [draws, probe, columns]."""
        probe = self._contrasts.spread(_PROBE_PAIRS)
        features, text = probe.differences(self.features), probe.items.clamp(max=self.texts)
        margins = []
        for draw in draws:
            effects = torch.nn.functional.pad(draw.effects, (0, 0, 0, 1))[text]
            margins.append(features @ draw.slopes + effects[:, 0] - effects[:, 1])
        return torch.stack(margins) / len(probe) ** 0.5

    def _directions(
        self, draws: list[Draw], probed: Tensor, shares: Tensor, most: int, unit: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The leading directions of the posterior mean of the members' deviations.

        Columns change places and signs from draw to draw, so they cannot be averaged, but margins can.
        Returns how each draw's columns mix into the head's [draws, columns, 1 + r], the members'
        deviations [members, r], their covariance in the population, uncertainty included [r, r], and the
        variance of a margin that these miss []. A reward is `unit` times a draw's.
        """
        members = torch.stack([draw.members for draw in draws])
        centres = shares @ members
        members = members - centres[:, None]
        mean = torch.einsum("dpc,dmc->pm", probed, members) / len(draws)

        # Through the probe's Gram matrix: an SVD of a row for each of 50,000 members takes ten seconds.
        weighted = (mean * shares.sqrt()).double()
        values, left = (part.flip(-1).float() for part in torch.linalg.eigh(weighted @ weighted.T))
        population = (probed @ centres[..., None])[..., 0]
        total = values.sum() + population.mean(0).square().sum()
        kept = min(most, len(shares) - 1, max(1, int((values > _SMALLEST_DIRECTION * total).sum())))
        kept = min(kept, int((values > 1e-10).sum()))
        values, left = values[:kept], left[:, :kept]
        deviations = mean.T @ left
        mixes = members.mT @ (deviations * shares[:, None] / values)
        sampled = members @ (probed.mT @ left)  # [draws, members, r]
        spread = ((sampled.mT * shares) @ sampled).mean(0)
        # What these directions miss acts as noise on every label, so it flattens the rewards. Their
        # differences are then the log odds of a member whose weights are known.
        everything = ((probed.mT @ probed) * ((members.mT * shares) @ members)).sum() / len(draws)
        missed = (everything - spread.trace() + population.var(0).sum()).clamp(min=0)
        flat = flattening(missed) * unit
        return (
            torch.cat([centres[..., None] * flat, mixes], dim=-1),
            deviations * flat,
            spread * flat**2,
            missed * unit**2,
        )

    def _basis(self, draws: list[Draw], mixes: Tensor) -> dict[str, Tensor]:
        slopes = torch.stack([draw.slopes for draw in draws]) @ mixes
        mean, (effects, variance) = slopes.mean(0), torch.zeros(2, self.texts + 1, mixes.shape[-1])
        for draw, mix in zip(draws, mixes, strict=True):
            effects[:-1] += draw.effects @ mix / len(draws)
        for draw, mix, own in zip(draws, mixes, slopes, strict=True):
            error = fast_linear(self.features[: self.texts], (own - mean).T.contiguous())
            error += draw.effects @ mix - effects[:-1]
            # Comparisons say nothing of a shift common to all texts.
            variance[:-1] += (error - error.mean(0)).square() / len(draws)
            variance[-1] += draw.effect_scale.square() @ mix.square() / len(draws)
        if self.raters:  # where a text has no effect, its raters' noise holds it already
            variance[-1] *= (self.records.items < self.texts).float().mean()
        return {
            "slopes": mean,
            "slope_variance": _INDEPENDENT_SHARE * slopes.var(0, correction=0),
            "slope_errors": slopes[_kept(draws)] - mean,
            "effects": effects,
            "text_variance": variance,
        }


def _kept(draws: list[Draw]) -> slice:
    return slice(None, None, max(len(draws) // _DRAWS, 1))
