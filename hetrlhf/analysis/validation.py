"""Every candidate model's predictions of records that it was not trained on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from hetrlhf.analysis.candidates import MODELS, NO_EXTRAS, Extras
from hetrlhf.analysis.design import Design
from hetrlhf.feedback.identity import judgments, text_numbers
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import ANONYMOUS, PADDING, Feedback, group_indices
from hetrlhf.feedback.splits import Unit, folds
from hetrlhf.metrics.comparisons import ComparisonMetrics, correctness, log_losses
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.clustering import Clustering, fit_clusters
from hetrlhf.models.existing_head import ExistingHead
from hetrlhf.models.head import POPULATION, Head
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.representation import EXISTING, Representation

FOLDS = 5
MAX_CLUSTERS = 8
NEWCOMER_LABELS = 5
PEERS = "peers"
"""Not a model: the shared model's prediction under the weights of the annotator's peers, or NaN."""
ENOUGH_TO_TEST, ENOUGH_TO_MEASURE = 15_000, 3_000
RATING_MODELS = ("pooled", "noise", "shared")
_FOLD_STEPS, _CLUSTER_ROUNDS = 400, 4


@dataclass(frozen=True)
class HeldRatings:
    """The held-out ratings of all folds, end to end."""

    given: np.ndarray  # [ratings]
    expected: dict[str, np.ndarray]  # by model, [ratings]
    known: np.ndarray  # [ratings], whether the text was rated in training

    def select(self, at: np.ndarray) -> Self:
        return type(self)(
            self.given[at], {name: own[at] for name, own in self.expected.items()}, self.known[at]
        )

    def r_squared(self) -> dict[str, float]:
        """By model; nothing if the ratings do not vary."""
        variance = self.given.var() if len(self.given) else 0
        errors = {name: np.square(own - self.given).mean() for name, own in self.expected.items() if variance}
        return {name: float(1 - error / variance) for name, error in errors.items()}


@dataclass(frozen=True)
class HeldOut:
    """The held-out comparisons of all folds, end to end. Ratings imply them within a fold."""

    pairs: Feedback
    predictions: dict[str, np.ndarray]  # by model, [pairs]: the chance that the first item wins
    familiar: np.ndarray  # [pairs], whether the annotator had training labels in that fold
    known: np.ndarray  # [pairs], whether both texts had
    unit: Unit
    folds: int
    ratings: HeldRatings | None = None

    def select(self, at: np.ndarray) -> Self:
        """Some of the pairs, and no ratings."""
        predictions = {name: chances[at] for name, chances in self.predictions.items()}
        return type(self)(
            self.pairs.select(at), predictions, self.familiar[at], self.known[at], self.unit, self.folds
        )

    def of_known_text(self) -> Self:
        ratings = self.ratings and self.ratings.select(self.ratings.known)
        return replace(self.select(self.known), ratings=ratings)

    @cached_property
    def weight(self) -> np.ndarray:
        """[pairs]; comparisons that share a judgment share its weight."""
        return Pairs.of(self.pairs).weight.double().numpy()

    def by_annotator(self, values: np.ndarray) -> np.ndarray:
        """Sums: [pairs] -> [annotators]."""
        named = self.pairs.annotator != ANONYMOUS
        return np.bincount(self.pairs.annotator[named], values[named], len(self.pairs.annotators))

    def losses(self, model: str) -> np.ndarray:
        """[pairs], in nats."""
        return log_losses(
            torch.from_numpy(self.predictions[model]), torch.tensor(self.pairs.values[:, 0])
        ).numpy()

    def correct(self, model: str) -> np.ndarray:
        """[pairs]; a tie is half right."""
        return correctness(
            torch.tensor(self.predictions[model] - 0.5), torch.tensor(self.pairs.values[:, 0])
        ).numpy()

    def metric(self, model: str) -> ComparisonMetrics:
        pairs = self.pairs
        metric = ComparisonMetrics(pairs.annotators, len(pairs.prompts), itemised=False)
        columns = (self.predictions[model], pairs.values[:, 0], pairs.annotator, pairs.prompt)
        metric.update(*map(torch.from_numpy, columns))
        return metric


def clustered_name(count: int) -> str:
    return f"clustered_{count}"


@torch.no_grad()
def cross_validate(
    representation: Representation,
    records: Feedback,
    unit: Unit,
    seed: int = 0,
    models: tuple[str, ...] = MODELS,
    design: Design | None = None,
    effort: int = 1,
    extras: Extras = NO_EXTRAS,
) -> HeldOut:
    """Fit `models` on each fold of comparisons or ratings. Large data stops early, once enough is held out.

    With a `design`, the predictions can be tested for disagreement. Held-out annotators are adapted to
    from NEWCOMER_LABELS of their records, and measured on those that share no judgment with these.
    `effort` multiplies the length of the sampler's chains.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    expected: dict[str, list[np.ndarray]] = defaultdict(list)
    rated, measured = records.rated, [compared(records.select(np.zeros(0, int)))]
    familiar, known = [np.zeros(0, bool)], [np.zeros(0, bool)]
    ratings = [(np.zeros(0), np.zeros(0, bool))]
    text, masks = text_numbers(records), folds(records, FOLDS, seed, unit)
    for train, held in tqdm(masks, f"Holding out each {unit}", FOLDS, False, unit="fold", disable=None):
        at, given = np.flatnonzero(held), None
        if unit == "annotator":
            given, at = _first_labels(records, at, seed)
        if not train.any() or not len(at) or (rated and not len(records.select(train).singles())):
            continue
        trained, theirs = records.select(train), records.select(at)
        tested, lone = compared(theirs), theirs.singles()
        used = torch.from_numpy(theirs.mentioned_items())
        judged = torch.searchsorted(used, torch.from_numpy(lone.items[:, 0].copy()))
        items = torch.searchsorted(used, torch.from_numpy(tested.items).contiguous())
        texts, annotator = representation[used], torch.from_numpy(tested.annotator)
        fitted = _fitted(representation, trained, models, extras, seed + len(measured) - 1, effort)
        for name, head, lookup in fitted:
            if name in ("shared", *extras.heads) and given is not None:
                people, shown = np.unique(given.annotator), representation[given.mentioned_items()]
                lookup = lookup.index_copy(
                    0, torch.from_numpy(people), head.count + torch.arange(len(people))
                )
                added = head.add_members(*(labels := (shown, given.compact())), head.prior())
                head = added.replaced(raters=head.raters_with(added, *labels))
            found[name].append(head.win_probability(texts, items, lookup[annotator]).double().numpy())
            if rated and name in (*RATING_MODELS, *extras.heads):
                own = head.expected_ratings(texts, judged, lookup[lone.annotator])
                expected[name].append(own[:, 0].numpy())
            if name == "shared" and design:
                table = design.peer_weights(head.weights()[:POPULATION], tested, trained)
                scores = head.scorer(texts).scores(table, items, torch.arange(len(table))[:, None])
                found[PEERS].append(head.likelihood.log_odds(-scores.diff()[:, 0]).sigmoid().double().numpy())
        measured.append(tested)
        seen = text[trained.mentioned_items()]
        if rated:
            ratings.append((lone.values[:, 0], np.isin(text[lone.items[:, 0]], seen)))
        familiar.append(np.isin(tested.annotator, np.setdiff1d(trained.annotator, ANONYMOUS)))
        known.append(np.isin(text[tested.items], seen).sum(axis=1) == 2)
        if sum(map(len, measured)) >= (ENOUGH_TO_TEST if design else ENOUGH_TO_MEASURE):
            break
    count = len(measured) - 1
    pairs, flags = Feedback.joined(*measured), [np.concatenate(own) for own in (familiar, known)]

    def joined(by_model: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
        return {name: np.concatenate(parts) for name, parts in by_model.items() if len(parts) == count}

    values, seen = map(np.concatenate, zip(*ratings, strict=True))
    held_ratings = HeldRatings(values, joined(expected), seen) if rated else None
    return HeldOut(pairs, joined(found) if len(pairs) else {}, flags[0], flags[1], unit, count, held_ratings)


def _fitted(
    representation: Representation,
    trained: Feedback,
    models: tuple[str, ...],
    extras: Extras,
    seed: int,
    effort: int,
) -> Iterator[tuple[str, Head, Tensor]]:
    """Each model's name, its head, and its member for each annotator and then for anonymous pairs."""
    training, present = Training(representation, trained), np.setdiff1d(trained.annotator, ANONYMOUS)
    fitted = partial(extras.bayesian, training, steps=effort * _FOLD_STEPS, seed=seed)
    each = torch.tensor([*range(len(trained.annotators)), POPULATION])
    if not len(training.pairs):  # ratings may imply none
        models, extras = tuple(name for name in models if name in RATING_MODELS), replace(extras, heads={})
    for name in ("length", "pooled") if "length" in models else ("pooled",):
        yield name, fitted(name), 0 * each
    if (column := representation.layout.existing_column) is not None:
        yield EXISTING, ExistingHead(column), 0 * each
    for name in extras.heads:  # their members are only those with labels
        lookup = torch.full_like(each, POPULATION)
        lookup[torch.from_numpy(present)] = torch.arange(len(present))
        yield (
            name,
            extras.fitted(name, representation[trained.mentioned_items()], trained.compact(), seed),
            lookup,
        )
    if len(present) < 2:
        return
    yield "shared", (shared := fitted("shared")), each
    for name in (name for name in ("noise", "independent", "shuffled") if name in models):
        yield name, fitted(name), each
    choosers = len(np.intersect1d(training.pairs.member, present))
    for count in range(2, min(MAX_CLUSTERS, choosers) + 1) if "clustered" in models else ():
        found = clusters_of(shared, training, count)
        yield clustered_name(count), found.head, torch.cat([found.cluster, each[-1:]])


def clusters_of(shared: BayesianHead, training: Training, count: int) -> Clustering:
    """From the posterior means, one start and a few rounds are enough to try every count on every fold."""
    scorer, points = shared.training_scorer(training), shared.means[:POPULATION]
    return fit_clusters(shared, scorer, training.pairs, points, count, rounds=_CLUSTER_ROUNDS)


def _first_labels(pairs: Feedback, at: np.ndarray, seed: int) -> tuple[Feedback, np.ndarray]:
    """Random labels from each annotator among the records `at`, and the records left to measure on."""
    named = pairs.annotator[at] != ANONYMOUS
    at = np.random.default_rng(seed).permutation(at[named])
    theirs = pairs.select(at)
    first = np.zeros(len(at), bool)
    for own in group_indices(theirs.annotator):
        first[own[:NEWCOMER_LABELS]] = True
    judged = judgments(theirs)
    return theirs.select(first), at[~(np.isin(judged, judged[first]) & (judged != PADDING)).any(axis=1)]
