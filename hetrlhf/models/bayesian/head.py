"""The Bayesian head: posterior means as basis and weights, and how unsure both are."""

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
from hetrlhf.models.bayesian.features import FeatureMap
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.known import KnownTexts
from hetrlhf.models.head import POPULATION, with_rows
from hetrlhf.models.newton import MemberLikelihoods, inverse
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.raters import Raters
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Prior, Scorer, linear_scores

_DISSENT_COMPONENTS = 32
_BY_COLUMN = "slope_errors population_errors slope_variance effects text_variance means mean_basis".split()  # noqa: SIM905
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
    effects: Tensor  # [texts + 1, columns]; the last row, for any other text, is zero
    text_variance: Tensor  # [texts + 1, columns]: of a known text's basis; last, of any other's effect
    unexplained: Tensor  # [], the variance of the part of a member's reward that the columns miss
    means: Tensor  # [members + 1, columns]
    covariances: Tensor  # [members + 1, columns, columns]; the last is the prior of a new annotator

    def __init__(
        self, width: int, members: int, rank: int | None = None, steps: int = 700, verbatim: bool = False
    ) -> None:
        super().__init__()
        self.most_rank, self.steps = rank, steps
        self.features, self.known = FeatureMap(), KnownTexts(verbatim)
        for name in BayesianHead.__annotations__:
            self.register_buffer(name, torch.zeros(members + 1, 1) if name == "means" else torch.zeros(0))

    @property
    def rank(self) -> int:
        return self.means.shape[1] - 1

    def fit(self, representation: Representation, feedback: Feedback, member: Tensor) -> Self:
        training = Training(representation, feedback)
        member = member * (self.count > 1) % (self.count + 1)
        member = member if training.raters else Pairs.of(feedback, member, self.count).member
        return self.sampled(training, member, torch.initial_seed())

    @torch.no_grad()
    def sampled(self, training: Training, member: Tensor, seed: int) -> Self:
        """`fit` on prepared records, which are by `member` [records], numbered as in `Pairs`."""
        pairs = replace(training.records, member=member)
        tensors = training.posterior(pairs, self.count, self.likelihood, self.most_rank, self.steps, seed)
        head = self.replaced(features=training.feature_map, known=training.known, **tensors)
        scorer, named, table = head.training_scorer(training), member < self.count, head.means[:POPULATION]
        if head.raters is None:
            covariances = inverse(scorer.hessians(table, pairs[named]) + inverse(head.covariances))
        else:  # the chain's own offsets go with its rewards, and not with what the head keeps of them
            rewards = scorer.scores(head.means, pairs.items[:, 0], member)
            raters = head.raters.fitted(rewards, training.records, self.likelihood, noise=False)
            # One member who stands for several raters rates as the population does.
            head.raters = raters if self.count == training.annotators else raters.strangers(self.count)
            covariances = head._given_ratings(scorer, pairs[named], head.raters, head.prior(), table)[1]
        head.covariances = with_rows(head.covariances, covariances)
        return head

    def _given_ratings(
        self, scorer: Scorer, records: Pairs, raters: Raters, prior: Prior, table: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each rater's likeliest weights [n, k] or else `table`, and their covariances [n, k, k].

        A rater's offset is one more weight, so that being harsh is not taken for a taste.
        """
        assert scorer.basis is not None
        rows, item = pad(scorer.basis / raters.unit, (0, 1), value=1), records.items[:, 0]
        records = replace(records, weight=records.weight / raters.dispersions[records.member])
        likelihoods = MemberLikelihoods(
            lambda at: rows[item[at]], records, len(raters.offsets) - 1, self.likelihood
        )
        precision = inverse(torch.block_diag(prior[1], raters.doubts[-1:, None] + _CERTAIN))
        if table is None:
            mean = torch.cat([prior[0], raters.offsets[-1:]])
            modes, hessians = likelihoods.mode(mean, precision, mean)
            table = modes[:, :-1]
        else:
            hessians = likelihoods.derivatives(torch.cat([table, raters.offsets[:-1, None]], 1))[1]
        return table, inverse(hessians + precision)[:, :-1, :-1]

    def training_scorer(self, training: Training) -> Scorer:
        """For the items of the `training.pairs` that this head was fitted to."""
        basis = training.features @ self.slopes
        basis[: training.texts] += self.effects[:-1]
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
        scorer, count = self.scorer(representation), len(feedback.annotators)

        def extended(means: Tensor, covariances: Tensor) -> Any:
            head = self.replaced(
                means=with_rows(self.means, means), covariances=with_rows(self.covariances, covariances)
            )
            return head.replaced(raters=self.raters_with(head, representation, feedback))

        if self.raters is None or feedback.kind != "ratings":
            means = scorer.mode(prior[0].expand(count, -1), pairs := Pairs.of(feedback), prior)
            return extended(means, inverse(scorer.hessians(means, pairs) + inverse(prior[1])))
        raters, records = self.raters.strangers(count), self.raters.records(feedback)
        for _ in range(1 if raters.votes else _NOISE_ROUNDS):
            head = extended(*self._given_ratings(scorer, records, raters, prior))
            raters = cast(Raters, head.raters).rows(torch.arange(-count - 1, 0))
        return head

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

    def rating_variance(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        new = (self.known(representation) == len(self.known.keys))[item, None]
        return self._variance(self.basis(representation)[item], new * self.text_variance[-1], member)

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
    return head.sampled(training, training.records.member * (rank != 0), seed)
