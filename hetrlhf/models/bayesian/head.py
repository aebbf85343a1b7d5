"""The Bayesian head: posterior means as basis and weights, and how unsure both are."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.feedback.records import Feedback
from hetrlhf.functional.likelihoods import flattening
from hetrlhf.models.basis_head import BasisHead
from hetrlhf.models.bayesian.evidence import Evidence
from hetrlhf.models.bayesian.features import FeatureMap
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.known import KnownTexts
from hetrlhf.models.bayesian.lookalikes import Described, Lookalikes
from hetrlhf.models.head import POPULATION, with_rows
from hetrlhf.models.newton import inverse
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.raters import Raters
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Prior, Scorer, linear_scores

_DISSENT_COMPONENTS = 32
_BY_COLUMN = (
    *(
        "slope_errors",
        "population_errors",
        "slope_variance",
        "effects",
        "text_variance",
        "means",
        "mean_basis",
    ),
    *("axis_slopes", "axis_effects", "rated_variance"),
)
_CERTAIN = 1e-10  # a variance that stands for 0 and can be inverted
# Weights are fitted on the basis as it is, so they make up for part of its error. Set by simulation.
_UNCOMPENSATED = 0.5
# The draws of a scale are skewed: even on coin flips their mean lies up to 2.2 standard deviations from zero.
_SCALE_MARGIN = 1.4
_NOISE_ROUNDS = 3
_SIMULATED_DRAWS = 64  # for a head of format 1, which kept variances and no draws


class BayesianHead(BasisHead):
    """Column 0 of the basis is the population's reward. The others are directions of disagreement.

    They come largest first, each scaled so that a compared pair typically differs by 1 along it. A
    member's weights are 1 and then its deviation.

    Args:
        rank: the most directions of disagreement; None leaves it to the data. At 0, members share one
            reward, and differ only in their noise.
        steps: the length of the sampler's chain.
        verbatim: see `KnownTexts`.
    """

    kind = "bayesian"
    slopes: Tensor  # [features, columns]
    slope_errors: Tensor  # [draws, features, columns], posterior draws less their mean
    slope_variance: Tensor  # [features, columns], of a further, independent error
    population_errors: Tensor  # [draws, columns], each draw's error in column 0, regressed on the basis
    effects: Tensor  # [texts + 1, columns]; the last row is any other text's
    text_variance: Tensor  # [texts + 1, columns]: of a known text's basis; last, of any other's effect
    axis_slopes: Tensor  # [axes - 1, features, columns], for the basis of each other rated axis
    axis_effects: Tensor  # [axes - 1, texts + 1, columns]
    rated_variance: Tensor  # [axes, columns], of a new text's basis, for its expected ratings
    unexplained: Tensor  # [], the variance of the part of a member's reward that the columns miss
    means: Tensor  # [members + 1, columns]
    covariances: Tensor  # [members + 1, columns, columns]; the last is the prior of a new annotator

    def __init__(
        self, width: int, members: int, rank: int | None = None, steps: int = 700, verbatim: bool = False
    ) -> None:
        super().__init__()
        self.most_rank, self.steps = rank, steps
        self.features, self.known = FeatureMap(), KnownTexts(verbatim)
        self.register_module("lookalikes", None)
        self.expected: dict[str, Tensor] = {}
        """What `lookalikes` gave for some newcomers, by id. It is never stored."""
        for name in BayesianHead.__annotations__:
            self.register_buffer(name, torch.zeros(members + 1, 1) if name == "means" else torch.zeros(0))

    @property
    def rank(self) -> int:
        return self.means.shape[1] - 1

    def fit(self, representation: Representation, feedback: Feedback, member: Tensor) -> Self:
        lookup = torch.zeros(len(feedback.annotators) + 1, dtype=torch.long)
        lookup[feedback.annotator] = member * (self.count > 1) % (self.count + 1)
        return self.sampled(Training(representation, feedback), lookup.__getitem__, torch.initial_seed())

    @torch.no_grad()
    def sampled(self, training: Training, deal: Callable[[Tensor], Tensor], seed: int) -> Self:
        """`fit` on prepared records. `deal` takes annotators to members, both numbered as in `Pairs`."""
        rated = training.ratings[: 1 if self.most_rank == 0 or self.count == 1 else None]
        records = [replace(own, member=deal(own.member)) for own in (training.comparisons, *rated)]
        tensors = training.posterior(records, self.count, self.likelihood, self.most_rank, self.steps, seed)
        head = self.replaced(features=training.feature_map, known=training.known, **tensors)
        bases, raters = head._bases(training.features, training.text), head.raters
        if raters:  # the chain's own offsets go with its rewards, and not with what the head keeps of them
            axes = [
                own.fitted(
                    linear_scores(basis, head.means, dealt.items[:, 0], dealt.member), given, noise=False
                )
                for own, basis, dealt, given in zip(raters.axes, bases, records[1:], rated, strict=True)
            ]
            raters = axes[0].beside(axes[1:])
            # One member who stands for several raters rates as the population does.
            head.raters = raters if self.count == training.annotators else raters.strangers(self.count)
        pairs, *ratings = (own[own.member < self.count] for own in records)
        if self.count != training.annotators:
            ratings = [replace(own, viewer=own.member) for own in ratings]
        evidence = Evidence(bases, pairs, ratings, head.raters, self.likelihood, self.count)
        covariances = evidence.covariances(head.means[:POPULATION], head.prior()[1])
        head.covariances = with_rows(head.covariances, covariances)
        return head

    def _bases(self, features: Tensor, text: Tensor) -> list[Tensor]:
        """The basis of each rated axis, or the only one: [items, features], [items] -> [items, k] each."""
        parts = zip((self.slopes, *self.axis_slopes), (self.effects, *self.axis_effects), strict=True)
        return [features @ slopes + effects[text] for slopes, effects in parts]

    def training_scorer(self, training: Training) -> Scorer:
        """For the items of the `training.pairs` that this head was fitted to."""
        basis = self._bases(training.features, training.text)[0]
        return Scorer(partial(linear_scores, basis), self.likelihood, basis)

    def prior(self) -> Prior:
        return self.means[POPULATION], self.covariances[POPULATION]

    def wide_prior(self) -> Prior:
        return self.means[POPULATION], torch.eye(self.rank + 1)

    def posterior(self, member: int) -> Ellipsoid:
        return Ellipsoid.from_matrix(
            self.means[member], self.covariances[member].double().inverse(), radius=1
        )

    @torch.no_grad()
    def add_members(self, representation: Representation, feedback: Feedback, prior: Prior) -> Self:
        tastes, offsets = self._expected_shifts(feedback.annotators)
        prior = prior[0] + tastes, prior[1]
        count, raters = (
            len(feedback.annotators),
            self.raters and self.raters.strangers(len(feedback.annotators)),
        )

        def extended(means: Tensor, covariances: Tensor) -> Any:
            head = self.replaced(
                means=with_rows(self.means, means), covariances=with_rows(self.covariances, covariances)
            )
            return head.replaced(raters=self.raters_with(head, representation, feedback))

        if not (raters and feedback.rated and self.linear):
            scorer, pairs = self.scorer(representation), Pairs.of(feedback)
            means = scorer.mode(prior[0].expand(count, -1), pairs, prior)
            return extended(means, inverse(scorer.hessians(means, pairs) + inverse(prior[1])))
        bases, pairs = (
            self._bases(self.features(representation), self.known(representation)),
            Pairs.of(feedback.comparisons()),
        )
        ratings = [own.records(feedback, axis) for axis, own in enumerate(raters.axes[: len(feedback.axes)])]
        for _ in range(1 if all(own.votes for own in raters.axes) else _NOISE_ROUNDS):
            head = extended(
                *Evidence(bases, pairs, ratings, raters, self.likelihood, count).posterior(prior, offsets)
            )
            raters = cast(Raters, head.raters).rows(torch.arange(-count - 1, 0))
        return head

    def with_lookalikes(self, people: Described) -> Self:
        """From each member's attributes, where those say anything of the weights or the offsets."""
        axes = self.raters.axes if self.raters else []
        means = torch.column_stack([self.means[:, 1:], *(own.offsets for own in axes)])
        variances = torch.column_stack(
            [self.covariances.diagonal(dim1=1, dim2=2)[:, 1:], *(own.doubts for own in axes)]
        )
        found = Lookalikes.fit(
            people, means[:-1] - means[-1], variances[:-1], variances[-1].clamp(min=_CERTAIN)
        )
        return self.replaced(lookalikes=found if found.groups else None)

    def with_unlabelled(self, names: list[str]) -> Self:
        """With more members, who are as they are `expected`, and as uncertain as any newcomer."""
        head = self.select([*range(self.count), *[POPULATION] * len(names)])
        head.means[self.count : -1] += self._expected_shifts(names)[0]
        for own, shifts in zip(
            head.raters.axes if head.raters else (), self.expected_offsets(names).T, strict=True
        ):
            own.offsets[self.count : -1] += shifts
        return head

    def expected_offsets(self, names: list[str]) -> Tensor:
        return self._expected_shifts(names)[1]

    def _expected_shifts(self, names: list[str]) -> tuple[Tensor, Tensor]:
        """Of these newcomers' weights [n, k] and offsets [n, axes], from the population's."""
        shifts = torch.zeros(len(names), 1 + self.rank + (len(self.raters.axes) if self.raters else 0))
        for row, name in zip(shifts, names, strict=True):
            row[1:] = self.expected.get(name, 0)
        return shifts[:, : 1 + self.rank], shifts[:, 1 + self.rank :]

    def shared_by(self, members: int) -> Self:
        """A head of rank 0, with so many members."""
        return self.select([0] * members)

    def select(self, members: list[int], shares: Tensor | None = None) -> Self:
        rows = [*members, POPULATION]
        raters = self.raters and self.raters.rows(torch.tensor(rows))
        return self.replaced(means=self.means[rows], covariances=self.covariances[rows], raters=raters)

    def keeping_only(self, members: list[int]) -> Self:
        return self.select(members)

    def blank(self) -> Self:
        return self.select([POPULATION])

    def opened(self) -> Self:
        """At rank 0 there is one column, so the `leading` features join it."""
        if self.rank:
            return self
        leading, head = self.features.leading(_DISSENT_COMPONENTS), self.shared_by(1)
        added = len(leading)
        for name in _BY_COLUMN:
            if (own := getattr(head, name)) is not None and own.numel():
                setattr(head, name, pad(own, (0, added)))
        head.slopes = torch.cat([self.slopes, torch.eye(len(self.slopes))[:, leading]], 1)
        certain = _CERTAIN * torch.eye(added)
        head.covariances = torch.stack([torch.block_diag(own, certain) for own in head.covariances])
        return head

    def basis(self, representation: Representation) -> Tensor:
        return self.features(representation) @ self.slopes + self.effects[self.known(representation)]

    def weights(self) -> Tensor:
        return self.means

    def basis_variance(self, representation: Representation) -> Tensor:
        """The posterior variance of each entry of the basis: [items, k]."""
        text = self.known(representation)
        features = self.features(representation)
        from_slopes = features.square() @ self.slope_variance
        for errors in self.slope_errors:
            from_slopes += (features @ errors).square() / len(self.slope_errors)
        return self.text_variance[text] + from_slopes * (text == len(self.known.keys))[:, None]

    def basis_errors(self, representation: Representation) -> Tensor:
        """Similar texts err together, as the slopes do, and each text by its own `basis_variance`."""
        generator, draws = torch.Generator().manual_seed(0), len(self.slope_errors) or _SIMULATED_DRAWS
        slopes = torch.randn(draws, *self.slopes.shape, generator=generator) * self.slope_variance.sqrt()
        errors = self.features(representation) @ (
            slopes + self.slope_errors if len(self.slope_errors) else slopes
        )
        texts, text = representation.key.unique(return_inverse=True)
        effects = torch.randn(draws, len(texts), self.rank + 1, generator=generator)[:, text]
        errors += effects * self.text_variance[-1].sqrt()
        variance = self.basis_variance(representation)
        variance[:, 1:] *= _UNCOMPENSATED
        return errors * (variance / errors.square().mean(0).clamp(min=1e-20)).sqrt()

    def scale_errors(self) -> Tensor | None:
        return _SCALE_MARGIN * self.population_errors if len(self.population_errors) else None

    def reward_variance(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """The posterior variance of the scores of `forward`: [...] -> [...].

        It is measured from the reward of an average training text. For POPULATION it is the variance
        of the reward of an annotator of whom nothing is known.
        """
        item, member = torch.broadcast_tensors(item, member)
        basis, variance = self.basis(representation)[item], self.basis_variance(representation)[item]
        if not len(self.slope_errors):  # a head of format 1
            return self._variance(basis, variance, member)
        of_basis = _UNCOMPENSATED * (variance * self.means[member].square()).sum(-1)
        return self._variance(basis, basis.new_zeros(()), member) + of_basis + self.unexplained

    def reward_errors(self, representation: Representation, item: Tensor, member: Tensor, z: float) -> Tensor:
        return self.reward_variance(representation, item, member).sqrt()[:, None] * torch.tensor([-z, z])

    def win_probability(self, representation: Representation, pair: Tensor, member: Tensor) -> Tensor:
        """Averaged over the posterior, so it is nearer a half than the sigmoid of the mean margin."""
        basis = self.basis(representation)
        difference = basis[pair[:, 0]] - basis[pair[:, 1]]
        # The scale of the basis already allows for its usual error, but not for a new text's own effect.
        new_texts = (self.known(representation) == len(self.known.keys))[pair].sum(1, keepdim=True)
        variance = self._variance(difference, new_texts * self.text_variance[-1], member)
        margin = (difference * self.means[member]).sum(-1)
        if not self.linear:
            margin = -self(representation, pair, member[:, None]).diff()[:, 0]
        keenness = self.keenness(member)
        return self.likelihood.log_odds(keenness * margin * flattening(keenness**2 * variance)).sigmoid()

    def axis_rewards(
        self, representation: Representation, item: Tensor, member: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        text = self.known(representation)
        new, bases = (
            (text == len(self.known.keys))[item, None],
            self._bases(self.features(representation), text),
        )
        for basis, variance in zip(bases, self.rated_variance, strict=True):
            rewards = (
                linear_scores(basis, self.means, item, member)
                if self.linear
                else self(representation, item, member)
            )
            yield rewards, self._variance(basis[item], new * variance, member)

    def _variance(self, basis: Tensor, basis_variance: Tensor, member: Tensor) -> Tensor:
        """Of basis . weights, taking the two as independent: [..., k] twice, [...] -> [...]."""
        squares = self.means.square() + self.covariances.diagonal(dim1=1, dim2=2)
        # In chunks, since a covariance for each of a million rows would take gigabytes.
        chunks = zip(
            basis.reshape(-1, basis.shape[-1]).split(4096), member.flatten().split(4096), strict=True
        )
        of_weights = [
            ((rows[:, None] @ self.covariances[whose])[:, 0] * rows).sum(-1) for rows, whose in chunks
        ]
        return torch.cat(of_weights).view(member.shape) + (basis_variance * squares[member]).sum(-1)


def fit_bayesian_head(
    representation: Representation, feedback: Feedback, *, rank: int | None = None, seed: int = 0
) -> BayesianHead:
    """Fit to every record of `feedback`; `representation` has a row for each of its items.

    Member i is `feedback.annotators[i]`. `rank` bounds the directions of disagreement, besides how
    closely each follows the population: None leaves it to the data, and 0 pools everyone into one member.
    """
    training = Training(representation, feedback)
    head = BayesianHead(representation.features.shape[1], 1 if rank == 0 else training.annotators, rank)
    return head.sampled(training, lambda person: person * (rank != 0), seed)
