"""Fitting the Bayesian head: sample the posterior, then keep its mean and spread in a few columns."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import first_alike
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.bayesian.density import Density, Draw
from hetrlhf.models.bayesian.features import FeatureMap
from hetrlhf.models.bayesian.head import BayesianHead, flattening
from hetrlhf.models.bayesian.known import KnownTexts
from hetrlhf.models.bayesian.laplace import MemberLikelihoods
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.bayesian.sampler import sample
from hetrlhf.models.head import POPULATION, Representation
from hetrlhf.runtime.products import fast_linear

MAX_RANK = 15  # with the population's column, one 512-bit register
STEPS = 700
_DRAWS = 96  # for each whole thousand steps; the head keeps about this many
_PROBE_PAIRS = 512
_SMALLEST_DIRECTION = 0.002  # of the variance of all margins
_JITTER = 1e-4  # keeps every covariance invertible
_INDEPENDENT_SHARE = 0.01  # of the slopes' variance, for the directions that so few draws miss


def fit_bayesian_head(
    representation: Representation, feedback: Feedback, *, rank: int | None = None, seed: int = 0
) -> BayesianHead:
    """Fit to every record of `feedback`; `representation` has a row for each of its items.

    Member i is `feedback.annotators[i]`. `rank` bounds the directions of disagreement, besides how
    closely each follows the population: None leaves it to the data, and 0 pools everyone into one member.
    """
    training = Training(representation, feedback)
    return training.pooled(seed=seed) if rank == 0 else training.personal(rank, seed=seed)


class Training:
    """Training records and their features, prepared once for all the heads fitted to them."""

    @torch.no_grad()
    def __init__(self, representation: Representation, feedback: Feedback) -> None:
        feedback = feedback.pairs()
        if not len(feedback):
            raise InputError(f"{feedback.source}: there is no comparison to train on")
        # Variants of a text are one item, unless the comparison is between them: then none gets an effect.
        keys = representation.key.numpy()[feedback.items]
        contrasted = np.isin(keys, keys[(keys[:, 0] == keys[:, 1]) & np.not_equal(*feedback.items.T), 0])
        merged = feedback.items.ravel()[first_alike(keys.ravel())].reshape(keys.shape)
        pairs = Pairs.of(replace(feedback, items=np.where(contrasted, feedback.items, merged)))
        # Items are renumbered: first, by key, those in several pairs, which alone get effects; then the rest.
        used, index, uses = pairs.items.unique(return_inverse=True, return_counts=True)
        uses[index[torch.from_numpy(contrasted)]] = 1
        order = representation.key[used].argsort(stable=True)
        order = order[(uses[order] == 1).argsort(stable=True)]
        self.annotators, self.texts = len(feedback.annotators), int((uses > 1).sum())
        self.pairs = replace(pairs, items=order.argsort()[index])
        representation = representation[used[order]]
        self.known = KnownTexts.of(representation, self.texts)
        self.feature_map = FeatureMap.fit(representation, self.pairs)
        self.features = self.feature_map(representation)

    def pooled(self, *, steps: int = STEPS, seed: int = 0) -> BayesianHead:
        """One member for everyone."""
        pairs = replace(self.pairs, member=torch.zeros_like(self.pairs.member))
        return self._fit(pairs, 1, 0, steps, seed)

    def personal(self, rank: int | None = None, *, steps: int = STEPS, seed: int = 0) -> BayesianHead:
        """A member for each annotator. At rank 0 they share one reward, and differ only in their noise."""
        return self._fit(self.pairs, self.annotators, rank, steps, seed)

    def shuffled(self, *, steps: int = STEPS, seed: int = 0) -> BayesianHead:
        """The control: `personal`, with the pairs dealt to the annotators at random."""
        order = torch.randperm(len(self.pairs), generator=torch.Generator().manual_seed(seed))
        pairs = replace(self.pairs, member=self.pairs.member[order])
        return self._fit(pairs, self.annotators, None, steps, seed)

    def basis(self, head: BayesianHead) -> Tensor:
        """The basis of a head fitted here, for the items of `pairs`: [items, k]."""
        basis = self.features @ head.slopes
        basis[: self.texts] += head.effects[:-1]
        return basis

    def head(self, members: int, columns: int, draws: int = 0) -> BayesianHead:
        """A head on these features, with everything else still zero."""
        head = BayesianHead(
            self.feature_map.settings, members, columns, self.texts, self.known.responses, draws
        )
        head.features, head.known = self.feature_map, self.known
        return head

    @torch.no_grad()
    def _fit(self, pairs: Pairs, members: int, rank: int | None, steps: int, seed: int) -> BayesianHead:
        active, member, counts = pairs.member.unique(return_inverse=True, return_counts=True)
        several = len(active) > 1
        rank = (min(MAX_RANK, len(active)) if rank is None else rank) if several else 0
        compact = replace(pairs, member=member)
        density = Density(self.features, self.feature_map.groups, self.texts, compact, rank, several)
        generator = torch.Generator().manual_seed(seed)
        start = torch.randn(sum(density.sizes), generator=generator) * 0.3
        start[-sum(density.sizes[-2:]) :] = 0.5
        states = sample(density, start, steps, _DRAWS * max(steps // 1000, 1), generator)
        with torch.inference_mode():  # on a small table, a step is mostly each operation's overhead
            draws = [density.draw(density.unknowns(state)) for state in states]

        # Each annotator counts once in the population; anonymous records count as their share of all.
        named = active < members
        anonymous = counts[~named].sum() / counts.sum()
        shares = torch.where(named, (1 - anonymous) / named.sum().clamp(min=1), anonymous)
        probed = self._probed(draws)
        mixes, deviations, spread, missed = self._directions(
            draws, probed, shares, rank + 1 if several else 0
        )
        head = self.head(members, mixes.shape[-1], len(draws[_kept(draws)]))
        self._set_basis(head, draws, mixes)
        margins = (probed @ mixes).double()
        errors = margins[..., 0] - margins[..., 0].mean(0)
        head.population_errors = (
            errors[_kept(draws)] @ torch.linalg.pinv(margins.mean(0), rtol=1e-4).T
        ).float()
        # The more columns the data fill, the more of what they miss is taste, and not noise.
        head.unexplained = missed / 2 * (head.rank / MAX_RANK) ** 2
        head.means[:, 0] = 1
        head.means[active[named], 1:] = deviations[named]
        prior = torch.block_diag(torch.tensor([[_JITTER]]), spread)
        likelihoods = MemberLikelihoods(self.basis(head), pairs[pairs.member < members], members + 1)
        covariances = torch.linalg.inv(likelihoods.derivatives(head.means)[1] + torch.linalg.inv(prior))
        head.covariances = (covariances + covariances.mT) / 2
        head.covariances[POPULATION] = prior
        return head

    def _probed(self, draws: list[Draw]) -> Tensor:
        """Each draw's margins on some pairs, over the root of their count: [draws, probe, columns]."""
        probe = self.pairs.spread(_PROBE_PAIRS)
        features, text = probe.differences(self.features), probe.items.clamp(max=self.texts)
        margins = []
        for draw in draws:
            effects = torch.nn.functional.pad(draw.effects, (0, 0, 0, 1))[text]
            margins.append(features @ draw.slopes + effects[:, 0] - effects[:, 1])
        return torch.stack(margins) / len(probe) ** 0.5

    def _directions(
        self, draws: list[Draw], probed: Tensor, shares: Tensor, most: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The leading directions of the posterior mean of the members' deviations.

        Columns change places and signs from draw to draw, so they cannot be averaged, but margins can.
        Returns how each draw's columns mix into the head's [draws, columns, 1 + r], the members'
        deviations [members, r], their covariance in the population, uncertainty included [r, r], and the
        variance of a margin that these miss [].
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
        flat = flattening(missed)
        return (
            torch.cat([centres[..., None] * flat, mixes], dim=-1),
            deviations * flat,
            spread * flat**2,
            missed,
        )

    def _set_basis(self, head: BayesianHead, draws: list[Draw], mixes: Tensor) -> None:
        slopes = torch.stack([draw.slopes for draw in draws]) @ mixes
        head.slopes, head.slope_variance = slopes.mean(0), _INDEPENDENT_SHARE * slopes.var(0, correction=0)
        head.slope_errors = slopes[_kept(draws)] - head.slopes
        for draw, mix in zip(draws, mixes, strict=True):
            head.effects[:-1] += draw.effects @ mix / len(draws)
        for draw, mix, slope in zip(draws, mixes, slopes, strict=True):
            error = fast_linear(self.features[: self.texts], (slope - head.slopes).T.contiguous())
            error += draw.effects @ mix - head.effects[:-1]
            # Comparisons say nothing of a shift common to all texts.
            head.text_variance[:-1] += (error - error.mean(0)).square() / len(draws)
            head.text_variance[-1] += draw.effect_scale.square() @ mix.square() / len(draws)


def _kept(draws: list[Draw]) -> slice:
    return slice(None, None, max(len(draws) // _DRAWS, 1))
