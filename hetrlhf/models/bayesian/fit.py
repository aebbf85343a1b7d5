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
from hetrlhf.feedback.records import PADDING, Feedback
from hetrlhf.functional.likelihoods import flattening
from hetrlhf.models.bayesian.density import Density, Draw
from hetrlhf.models.bayesian.features import FeatureMap
from hetrlhf.models.bayesian.known import KnownTexts
from hetrlhf.models.bayesian.sampler import sample
from hetrlhf.models.bayesian.terms import Ratings, terms_of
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

    comparisons: Pairs
    ratings: list[Pairs]
    """By axis."""

    @torch.no_grad()
    def __init__(self, representation: Representation, feedback: Feedback) -> None:
        feedback = feedback.pairs()
        if not len(feedback):
            raise InputError(f"{feedback.source}: there is no record to train on")
        # Variants of a text are one item, unless the comparison is between them: then none gets an effect.
        lone = feedback.items == PADDING
        items = np.where(lone, feedback.items[:, :1], feedback.items)
        keys = representation.key.numpy()[items]
        merged = items.ravel()[first_alike(keys.ravel())].reshape(keys.shape)
        apart = (keys == keys[:, ::-1]) & (items != items[:, ::-1])
        # Nor are they one if the table gives them different features.
        columns = representation.features[:, representation.layout.encoded :].numpy()
        variants = merged != items
        apart[variants] |= (columns.take(merged[variants], 0) != columns.take(items[variants], 0)).any(1)
        contrasted = np.isin(keys, keys[apart])
        items = np.where(contrasted, items, merged)
        self._feedback = feedback = replace(feedback, items=np.where(lone, PADDING, items))
        # Items are renumbered: first, by key, those in several records, which alone get effects.
        used, index, uses = torch.from_numpy(items[~lone]).unique(return_inverse=True, return_counts=True)
        uses[index[torch.from_numpy(contrasted[~lone])]] = 1
        order = representation.key[used].argsort(stable=True)
        order = order[(uses[order] == 1).argsort(stable=True)]
        self.annotators, self.texts = len(feedback.annotators), int((uses > 1).sum())
        self._used, self._places = used, order.argsort()
        axes = [Raters.of(feedback, axis) for axis in range(len(feedback.axes))]
        self.raters = axes[0].beside(axes[1:]) if axes else None
        self.comparisons = self._renumbered(Pairs.of(feedback.comparisons()))
        self.ratings = [self._renumbered(own.records(feedback, axis)) for axis, own in enumerate(axes)]
        # Any two rated texts, since a rating is of the prompt too.
        contrasts = [torch.cat([own.items, own.spread(len(own)).items], 1) for own in self.ratings]
        sides = torch.cat([self.comparisons.items, *contrasts])
        self._contrasts = Pairs(sides, *torch.zeros(3, len(sides)))
        representation = representation[used[order]]
        self.known = KnownTexts.of(representation, self.texts)
        self.feature_map = FeatureMap.fit(representation, self._contrasts, rated=bool(self.raters))
        self.features = self.feature_map(representation)
        self.text = torch.arange(len(used)).clamp(max=self.texts)

    def __len__(self) -> int:
        return len(self._contrasts)

    @cached_property
    def pairs(self) -> Pairs:
        """The `comparisons`, and those that the ratings imply."""
        return (
            self._renumbered(Pairs.of(compared(self._feedback, _PARTNERS)))
            if self.raters
            else self.comparisons
        )

    def _renumbered(self, records: Pairs) -> Pairs:
        return replace(
            records, items=self._places[torch.searchsorted(self._used, records.items.contiguous())]
        )

    @torch.no_grad()
    def posterior(
        self,
        records: list[Pairs],
        members: int,
        likelihood: Likelihood,
        rank: int | None,
        steps: int,
        seed: int,
    ) -> dict[str, Any]:
        """The parts of a `BayesianHead`, for the comparisons and then each axis, by so many `members`."""
        active, counts = torch.cat([own.member for own in records]).unique(return_counts=True)
        several, axes = len(active) > 1, max(len(records) - 1, 1)
        rank = (min(MAX_RANK, len(active) + 2 * (axes - 1)) if rank is None else rank) if several else 0
        pairs, *ratings = (replace(own, member=torch.searchsorted(active, own.member)) for own in records)
        terms = terms_of(pairs, ratings, self.raters, likelihood, alike=not several)
        density = Density(
            self.features, self.feature_map.groups, self.texts, terms, rank, self.feature_map.start
        )
        generator = torch.Generator().manual_seed(seed)
        start = torch.randn(sum(density.sizes), generator=generator) * 0.3
        start[-sum(density.sizes[-2:]) :] = 0.5
        states = sample(density, start, steps, _DRAWS * max(steps // 1000, 1), generator)
        draws, scales = [], []
        with torch.inference_mode():  # on a small table, a step is mostly each operation's overhead
            for state in states:
                draws.append(density.draw(unknowns := density.unknowns(state)))
                owned = zip(terms, unknowns.own.split(density.own_sizes), strict=True)
                scales.append(
                    [(term.raters, term.unit(own)) for term, own in owned if isinstance(term, Ratings)]
                )

        # Each annotator counts once in the population; anonymous records count as their share of all.
        named = active < members
        anonymous = counts[~named].sum() / counts.sum()
        shares = torch.where(named, (1 - anonymous) / named.sum().clamp(min=1), anonymous)
        probed = self._probed(draws, axes)
        # A person's weights on all axes are one vector.
        tastes = torch.stack([torch.cat(draw.members.chunk(axes), 1) for draw in draws])
        mixes, deviations, spread, missed = _directions(tastes, probed, shares, rank + 1 if several else 0)
        # What these directions miss acts as noise on every label, so it flattens the rewards. Their
        # differences are then the log odds of a member whose weights are known.
        raters, (flat, *others) = _flattened(list(zip(*scales, strict=True)), missed, bool(len(pairs)))
        mixes[..., 0] *= flat
        margins = (probed[:, : probed.shape[1] // axes] @ mixes).double() * axes**0.5
        errors = (margins[..., 0] - margins[..., 0].mean(0))[_kept(draws)]
        means = torch.zeros(members + 1, mixes.shape[-1])
        means[:, 0], means[active[named], 1:] = 1, flat * deviations[named]
        factors = [1, *(factor / flat for factor in others)]
        parts = [
            self._basis(draws, own * factor)
            for own, factor in zip(mixes.chunk(axes, 1), factors, strict=True)
        ]
        found = parts[0] | {"rated_variance": torch.stack([own["rated_variance"] for own in parts])}
        if axes > 1:
            found |= {
                f"axis_{name}": torch.stack([own[name] for own in parts[1:]])
                for name in ("slopes", "effects")
            }
        return found | {
            "population_errors": (errors @ torch.linalg.pinv(margins.mean(0), rtol=1e-4).T).float(),
            # The more columns the data fill, the more of what they miss is taste, and not noise.
            "unexplained": missed / 2 * (len(spread) / MAX_RANK) ** 2,
            "means": means,
            "raters": raters,
            "covariances": torch.block_diag(torch.tensor([[_JITTER]]), spread * flat**2)[
                None
            ],  # a newcomer's
        }

    def _probed(self, draws: list[Draw], axes: int) -> Tensor:
        """Each draw's margins on some pairs, over the root of their count: [draws, probe, axes * columns]."""
        probe = self._contrasts.spread(max(_PROBE_PAIRS // axes, _PROBE_PAIRS // 4))
        features, text = probe.differences(self.features), probe.items.clamp(max=self.texts)
        margins = []
        for draw in draws:
            effects = torch.nn.functional.pad(draw.effects, (0, 0, 0, 1))[text]
            margins.append(features @ draw.slopes + effects[:, 0] - effects[:, 1])
        return torch.stack([torch.block_diag(*[own] * axes) for own in margins]) / (axes * len(probe)) ** 0.5

    def _basis(self, draws: list[Draw], mixes: Tensor) -> dict[str, Tensor]:
        slopes = torch.stack([draw.slopes for draw in draws]) @ mixes
        mean, (effects, variance) = slopes.mean(0), torch.zeros(2, self.texts + 1, mixes.shape[-1])
        for draw, mix in zip(draws, mixes, strict=True):
            effects[:-1] += draw.effects @ mix / len(draws)
        effects[-1] = effects.sum(0) / len(self.features)  # what all texts share is a new one's too
        of_slopes = torch.zeros(mixes.shape[-1])  # on a known text, its effect makes up for their error
        for draw, mix, own in zip(draws, mixes, slopes, strict=True):
            error = fast_linear(self.features[: self.texts], (own - mean).T.contiguous())
            of_slopes += (error - error.mean(0)).square().sum(0) / (len(self.features) * len(draws))
            error += draw.effects @ mix - effects[:-1]
            # Comparisons say nothing of a shift common to all texts.
            variance[:-1] += (error - error.mean(0)).square() / len(draws)
            variance[-1] += draw.effect_scale.square() @ mix.square() / len(draws)
        if self.raters:  # where a text has no effect, its raters' noise holds it already
            variance[-1] *= (self._contrasts.items < self.texts).float().mean()
        return {
            "slopes": mean,
            "slope_variance": _INDEPENDENT_SHARE * slopes.var(0, correction=0),
            "slope_errors": slopes[_kept(draws)] - mean,
            "effects": effects,
            "text_variance": variance,
            "rated_variance": variance[-1] + of_slopes,
        }


def _directions(
    members: Tensor, probed: Tensor, shares: Tensor, most: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The leading directions of the posterior mean of the deviations of `members` [draws, n, columns].

    Columns change places and signs from draw to draw, so they cannot be averaged, but margins can.
    Returns how each draw's columns mix into the head's [draws, columns, 1 + r], the members'
    deviations [members, r], their covariance in the population, uncertainty included [r, r], and the
    variance of a margin that these miss [].
    """
    centres = shares @ members
    members = members - centres[:, None]
    mean = torch.einsum("dpc,dmc->pm", probed, members) / len(members)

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
    everything = ((probed.mT @ probed) * ((members.mT * shares) @ members)).sum() / len(members)
    missed = (everything - spread.trace() + population.var(0).sum()).clamp(min=0)
    return torch.cat([centres[..., None], mixes], dim=-1), deviations, spread, missed


def _flattened(scales: list[Any], missed: Tensor, compared: bool) -> tuple[Raters | None, list[float]]:
    """The raters, and each axis's factor on the chain's rewards, of which a variance is `missed`.

    `scales` has the raters and the unit of each axis, in each draw.
    """
    axes, factors = [], []
    for drawn in scales:
        unit = float(torch.stack([unit for _, unit in drawn]).mean())
        means = {
            name: torch.stack([getattr(own, name) for own, _ in drawn]).mean(0)
            for name in ("dispersions", "cuts")
        }
        raters, reward = drawn[0][0].replaced(**means).blurred(float(missed) / unit**2)
        axes.append(raters)
        factors.append(reward / unit)
    if compared:  # then comparisons say what a reward of 1 is
        flat = float(flattening(missed))
        if axes:
            axes[0].sharpness = axes[0].sharpness * flat / factors[0]
        factors[:1] = [flat]
    return axes[0].beside(axes[1:]) if axes else None, factors


def _kept(draws: list[Draw]) -> slice:
    return slice(None, None, max(len(draws) // _DRAWS, 1))
