"""The interface of a reward head. Every command goes through it."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Self, cast

import torch
from torch import Tensor

from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.errors import InputError
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import PADDING, Feedback, group_indices
from hetrlhf.feedback.splits import folds
from hetrlhf.models.descent import batches_by_member
from hetrlhf.models.judged import JudgedTexts
from hetrlhf.models.laplace import Laplace, Observations
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.rating_head import RatingHead
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Prior, Scorer, linear_scores
from hetrlhf.models.storable import described, rebuilt

POPULATION = -1
"""The member that stands for anyone the head was not fitted to: the last row of `Head.weights`."""

_SCORES_AT_ONCE = 2**18  # what is made of them then fits the processor's cache
_SAMPLED_ITEMS = 1024
_UNSEEN_DIRECTIONS = 0.1  # their variance in all, as a share of the members' mean squared weights


class Head(RatingHead):
    """Scores an item for a member, by any function of the item's features and of the member's weights.

    A subclass is built as `cls(width, members, ...)`, and writes `weights` and `forward`. Everything else
    has a default that follows from those two.
    """

    learning_rate, max_steps, patience = 0.01, 1000, 100
    """For the default `fit`, whose trial ends `patience` steps after twice its best count."""
    bound: float | None = None
    """The largest norm of a member's weights."""
    scales: list[float] | None = None
    """What each member's anchored reward is multiplied by in an aggregate, if their units differ."""
    mean_basis: Tensor | None = None
    """[k], over the training responses, for a head that has an `exact_basis`."""
    sample: Representation | None = None
    """Some training responses, for any other head."""
    laplace: Laplace | None = None
    held_out_share: Tensor | None = None
    """[2], where more was learned than the posterior covers; see `models.reward.overfitting`."""
    judged: JudgedTexts | None = None

    def __init__(self) -> None:
        super().__init__()
        self.likelihood, self._anchors = Likelihood(), torch.zeros(0)

    def weights(self) -> Tensor:
        """All that differs between members: [members + 1, k]. The last row is the population's."""
        raise NotImplementedError

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """Scores of (item, member) pairs; the two index tensors broadcast: [...] twice -> [...]."""
        raise NotImplementedError

    def penalty(self) -> Tensor:
        """The negative log prior, to be set against the loss summed over all training records: []."""
        return sum((parameter.square().sum() for parameter in self.parameters()), torch.zeros(())) / 2

    def loss(self, representation: Representation, feedback: Feedback, member: Tensor) -> Tensor:
        """Of records whose items index `representation`, each by its `member`: [records] -> [records]."""
        scores = self(representation, torch.from_numpy(feedback.items).to(member.device), member[:, None])
        if self.raters and feedback.rated:
            return self.rating_losses(scores, feedback, member)
        return self.likelihood(feedback.kind, scores, torch.from_numpy(feedback.values).to(scores))

    def observe(self, representation: Representation, feedback: Feedback, member: Tensor) -> None:
        """Called before trained parameters are used. A head that infers weights from labels does so here."""

    @torch.no_grad()
    def fit(self, representation: Representation, feedback: Feedback, member: Tensor) -> "Head":
        """The head to keep. By default this one, after as many steps of Adam as suit a held-out fifth."""
        steps, (train, held) = self.max_steps, next(folds(feedback, 5))
        if train.any() and held.any():
            trial, best = copy.deepcopy(self), (torch.inf, steps)
            training = representation, feedback.select(train), member[train]
            for step in trial._steps(*training, steps):
                loss = Head.loss(trial, representation, feedback.select(held), member[held]).sum()
                if step > 2 * (best := min(best, (float(loss), step)))[1] + self.patience:
                    break
            steps = best[1]
        for _ in self._steps(representation, feedback, member, steps):
            pass
        return self

    def prior(self) -> Prior:
        """Over a new annotator's weights: the members' spread, widened to the directions that they miss."""
        shares, table = self.member_shares(), self.weights().detach()
        members, population = table[:POPULATION], table[POPULATION]
        deviations = members - population
        unseen = _UNSEEN_DIRECTIONS * (shares @ members.square()).mean().clamp(min=1e-6)
        return population, (deviations.T * shares) @ deviations + unseen * torch.eye(len(population))

    def clustering_prior(self) -> Prior:
        """Over a cluster's weights."""
        return self.prior()

    def opened(self) -> "Head":
        """For a head with one reward for all: the same scores, with room for a newcomer to differ."""
        return self

    def wide_prior(self) -> Prior:
        """For an `opened` head, which has seen no spread: over someone who differs as much as anyone may."""
        common = self.weights().detach()[POPULATION]
        return common, common.outer(common) + common.square().mean().clamp(min=1e-6) * torch.eye(len(common))

    def posterior(self, member: int) -> Ellipsoid:
        """A Gaussian over a member's weights, as its ellipsoid of one standard deviation."""
        if self.laplace is None:
            raise InputError("this model has no summary of its training records; call its `summarise`")
        return self.laplace.ellipsoid(member)

    @torch.no_grad()
    def add_members(self, representation: Representation, feedback: Feedback, prior: Prior) -> "Head":
        """A head with `feedback.annotators` appended, each fitted under `prior`. No other score changes."""
        scorer, pairs = self.scorer(representation), Pairs.of(feedback)
        added = scorer.mode(prior[0].expand(len(feedback.annotators), -1), pairs, prior)
        shares = torch.nn.functional.pad(self.member_shares(), (0, len(added)))
        head = TableHead.of(self, with_rows(self.weights(), added), shares)
        head.mean_basis, head.sample = self.mean_basis, self.sample
        head.laplace = self.laplace and self.laplace.joined(Laplace.of(Observations(scorer, added, pairs)))
        return head

    def select(self, members: list[int], shares: Tensor) -> "Head":
        """A head of these members, with these `shares` [n] of the population. No score changes."""
        head = TableHead.of(self, self.weights()[[*members, POPULATION]], shares)
        head.mean_basis, head.sample, head._anchors = self.mean_basis, self.sample, torch.zeros(0)
        head.laplace = self.laplace and Laplace(*(own[members] for own in vars(self.laplace).values()))
        return head.replaced(raters=self.raters and self.raters.rows(torch.tensor([*members, POPULATION])))

    def keeping_only(self, members: list[int]) -> "Head":
        """`select`, from which the other members' weights cannot be worked out."""
        shares = self.member_shares()[members]
        head = cast(TableHead, self.select(members, shares / shares.sum().clamp(min=1e-9)))
        head.source = head.source.blank()
        if shares.sum() < 1 - 1e-6:  # the population's weights were a mean with the others in it
            head.table = with_population(head.table[:POPULATION], head.shares)
        return head

    @torch.no_grad()
    def blank(self) -> "Head":
        """A copy with zeros in all that it stores for each member: what would grow with one more."""
        about, head = described(self), copy.deepcopy(self)
        settings, members = about["settings"], list(about["settings"])[1]
        usual, grown = (
            rebuilt(about | {"settings": settings | {members: settings[members] + more}}).state_dict()
            for more in (0, 1)
        )
        for name, tensor in head.state_dict().items():
            if usual[name].shape != grown[name].shape:
                tensor.zero_()
        return head

    @property
    def count(self) -> int:
        """Of members, without the population."""
        return len(self.weights()) - 1

    def member_shares(self) -> Tensor:
        """Each member's share of the population: [members]."""
        return torch.full((self.count,), 1 / self.count)

    def exact_basis(self, representation: Representation) -> Tensor | None:
        """[items, k], if every score is this times the member's weights. It only saves work."""
        return None

    def scorer(self, representation: Representation) -> Scorer:
        if (basis := self.exact_basis(representation)) is not None:
            return Scorer(partial(linear_scores, basis.detach()), self.likelihood, basis.detach(), self.bound)

        def scores(table: Tensor, item: Tensor, member: Tensor) -> Tensor:
            return self.replaced(weights=lambda: table)(representation, item, member)

        return Scorer(scores, self.likelihood, None, self.bound)

    def all_members(self, representation: Representation) -> Tensor:
        """[items, members], without the population."""
        up_to, count = partial(torch.arange, device=representation.features.device), self.count
        return by_chunks(lambda own: self(own, up_to(len(own))[:, None], up_to(count)), representation, count)

    def win_probability(self, representation: Representation, pair: Tensor, member: Tensor) -> Tensor:
        """The chance that each member prefers the first item of its pair: [n, 2], [n] -> [n]."""
        scores = self(representation, pair, member[:, None])
        return self.likelihood.log_odds((scores[:, 0] - scores[:, 1]) * self.keenness(member)).sigmoid()

    @torch.no_grad()
    def summarise(self, representation: Representation, feedback: Feedback, member: Tensor) -> None:
        """Keep what anchors and posteriors need to know about the training records."""
        used = torch.from_numpy(feedback.items[feedback.items != PADDING])
        if (basis := self.exact_basis(representation)) is None:
            evenly = torch.linspace(0, len(used) - 1, min(len(used), _SAMPLED_ITEMS)).long()
            self.sample, self._anchors = representation[used.sort().values[evenly]], torch.zeros(0)
        else:  # in float64, so that a constant column's mean is exact and anchoring cancels any offset
            parts = zip(used.bincount(minlength=len(basis)).split(4096), basis.split(4096), strict=True)
            self.mean_basis = (sum(uses.double() @ rows.double() for uses, rows in parts) / len(used)).float()  # type: ignore[union-attr]
        if type(self).posterior is Head.posterior:
            seen = self.observations(representation, feedback, member)
            self.laplace = Laplace.of(seen) if seen else None

    def observations(
        self, representation: Representation, feedback: Feedback, member: Tensor
    ) -> Observations | None:
        """What the default posterior is made from; None for feedback whose likelihood is not known here."""
        if feedback.kind not in ("comparisons", "rankings") and not (self.raters and len(compared(feedback))):
            return None
        pairs = Pairs.of(feedback, member * (self.count > 1), self.count)
        table = self.weights().detach()[:POPULATION]
        return Observations(self.scorer(representation), table, pairs[pairs.member < self.count])

    def anchors(self) -> Tensor:
        """Each member's mean reward over the training responses, or 0 before `summarise`: [members]."""
        if self.mean_basis is not None:
            return self.weights()[:POPULATION] @ self.mean_basis
        if self.sample is not None and len(self._anchors) != self.count:
            self._anchors = self.all_members(self.sample).detach().mean(0)
        return torch.zeros(self.count) if self.sample is None else self._anchors

    def anchored_rewards(self, representation: Representation) -> Tensor:
        """`all_members`, less the anchors: [items, members]."""
        if self.mean_basis is not None and (basis := self.exact_basis(representation)) is not None:
            return (basis - self.mean_basis) @ self.weights()[:POPULATION].T
        return self.all_members(representation) - self.anchors()

    def gradients(self, representation: Representation, member: Tensor) -> Tensor:
        """Of anchored rewards in the weights: [n] -> [items, n, k], or [items, 1, k] if all are the same."""

        def of(items: Representation) -> Tensor:
            return self.scorer(items).gradients(self.weights(), torch.arange(len(items))[:, None], member)

        if self.sample is not None:
            return of(representation) - of(self.sample).mean(0)
        return of(representation) - (0 if self.mean_basis is None else self.mean_basis)

    def reward_errors(self, representation: Representation, item: Tensor, member: Tensor, z: float) -> Tensor:
        """From each score to limits that hold it and `z` posterior standard deviations: [n] twice -> [n, 2].

        Feedback cannot fix a reward's offset, so these take the member's mean training reward as known.
        """
        errors, table = torch.zeros(len(item), 2), self.weights()
        for rows in group_indices(member.numpy()):
            whose, own = int(member[rows[0]]), representation[item[rows]]
            # The population's reward is the members' mean, and its error is at most their errors' mean.
            for each, share in enumerate(self.member_shares()) if whose == POPULATION else [(whose, 1)]:
                posterior, gradients = self.posterior(each), self.gradients(own, torch.tensor([each]))[:, 0]
                reach = z * posterior.spread(gradients).float()
                shift = gradients @ (posterior.centre.float() - table[each])
                errors[rows, 0] += share * (shift - reach).clamp(max=0)
                errors[rows, 1] += share * (shift + reach).clamp(min=0)
        return errors

    def basis_errors(self, representation: Representation) -> Tensor | None:
        """Posterior draws of the basis, less their mean: [draws, items, k]. None takes the basis as known."""
        return None

    def scale_errors(self) -> Tensor | None:
        """The errors of the basis's first column, as far as other weights can mimic them: [draws, k]."""
        return None

    def _steps(self, items: Representation, feedback: Feedback, member: Tensor, steps: int) -> Iterator[int]:
        """Yields the count of steps now and then, with the head ready for use."""
        optimizer, due = torch.optim.Adam(self.parameters(), self.learning_rate, fused=True), 1
        for step, records in enumerate(islice(batches_by_member(member), steps), 1):
            used, batch = feedback.select(records).with_own_items()
            with torch.enable_grad():
                loss = self.train().loss(items[used], batch, member[records]).sum() / len(records)
                (loss + self.penalty() / len(feedback)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (due, steps):
                due += step // 8 + 1  # ever less often
                self.eval().observe(items, feedback, member)
                yield step


class TableHead(Head):
    """Another head's function, with a table of weights in place of its own: clusters, or newcomers too."""

    kind = "clustered"
    table: Tensor  # [members + 1, k]
    shares: Tensor  # [members]

    def __init__(self, source: Head) -> None:
        super().__init__()
        self.source, self.likelihood, self.bound = source, source.likelihood, source.bound
        self.register_buffer("table", torch.zeros(1, 1))
        self.register_buffer("shares", torch.zeros(1))

    @classmethod
    def of(cls, source: Head, table: Tensor, shares: Tensor) -> Self:
        head = (
            source
            if isinstance(source, cls)
            else cls(source.replaced(raters=None) if source.raters else source)
        )
        head = head.replaced(held_out_share=source.held_out_share, judged=source.judged)
        return head.replaced(table=table.detach(), shares=shares, laplace=None)

    def weights(self) -> Tensor:
        return self.table

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        return self.source.replaced(weights=self.weights)(representation, item, member)

    def member_shares(self) -> Tensor:
        return self.shares

    def exact_basis(self, representation: Representation) -> Tensor | None:
        return self.source.exact_basis(representation)

    def basis_errors(self, representation: Representation) -> Tensor | None:
        return self.source.basis_errors(representation)

    def scale_errors(self) -> Tensor | None:
        return self.source.scale_errors()


HeadType = Callable[[int, int], Head]
"""A head's class, or any function that makes a head from the features' width and the number of members."""


def with_population(weights: Tensor, shares: Tensor | None = None) -> Tensor:
    """Append the members' mean, weighted by `shares` [members] if given: [members, k] -> [members + 1, k]."""
    return torch.cat([weights, (weights.mean(0) if shares is None else shares @ weights)[None]])


def with_rows(table: Tensor, added: Tensor) -> Tensor:
    """More members' rows, before the population's: [members + 1, ...], [n, ...] -> [members + n + 1, ...]."""
    return torch.cat([table[:POPULATION], added, table[POPULATION:]])


def by_chunks(
    function: Callable[[Representation], Tensor], representation: Representation, scores_an_item: int
) -> Tensor:
    """`function` on some items at a time, since items x members can be billions."""
    size = max(_SCORES_AT_ONCE // scores_an_item, 1)
    starts = range(0, len(representation) or 1, size)
    return torch.cat([function(representation[at : at + size]) for at in starts])
