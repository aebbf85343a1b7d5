"""Every candidate model's predictions of records that it was not trained on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from hetrlhf.analysis.design import Design
from hetrlhf.feedback.identity import judgments, text_numbers
from hetrlhf.feedback.records import ANONYMOUS, Feedback, group_indices
from hetrlhf.feedback.splits import Unit, folds
from hetrlhf.metrics.comparisons import ComparisonMetrics
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.baselines import independent, length_only
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.groups import fit_groups
from hetrlhf.models.bayesian.laplace import MemberLikelihoods
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.head import POPULATION, Representation

FOLDS = 5
MAX_CLUSTERS = 8
NEWCOMER_LABELS = 5
MODELS = ("length", "pooled", "noise", "independent", "shared", "clustered", "shuffled")
PEERS = "peers"
"""Not a model: the shared model's prediction under the weights of the annotator's peers, or NaN."""
ENOUGH_TO_TEST, ENOUGH_TO_MEASURE = 15_000, 3_000
_FOLD_STEPS = 400


@dataclass(frozen=True)
class HeldOut:
    """The held-out comparisons of all folds, end to end."""

    pairs: Feedback
    predictions: dict[str, np.ndarray]  # by model, [pairs]: the chance that the first item wins
    familiar: np.ndarray  # [pairs], whether the annotator had training labels in that fold
    known: np.ndarray  # [pairs], whether both texts had
    unit: Unit
    folds: int

    def select(self, at: np.ndarray) -> Self:
        predictions = {name: chances[at] for name, chances in self.predictions.items()}
        return type(self)(
            self.pairs.select(at), predictions, self.familiar[at], self.known[at], self.unit, self.folds
        )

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
        chance, win = self.predictions[model].clip(1e-7, 1 - 1e-7), self.pairs.values[:, 0]
        return -win * np.log(chance) - (1 - win) * np.log1p(-chance)

    def correct(self, model: str) -> np.ndarray:
        """[pairs]; a tie is half right."""
        return 0.5 + np.sign(self.predictions[model] - 0.5) * (self.pairs.values[:, 0] - 0.5)

    def metrics(self, model: str) -> dict[str, Any]:
        pairs = self.pairs
        metric = ComparisonMetrics(pairs.annotators, len(pairs.prompts), itemised=False)
        columns = (self.predictions[model], pairs.values[:, 0], pairs.annotator, pairs.prompt)
        metric.update(*map(torch.from_numpy, columns))
        return metric.compute()


def clustered_name(count: int) -> str:
    return f"clustered_{count}"


@torch.no_grad()
def cross_validate(
    representation: Representation,
    pairs: Feedback,
    unit: Unit,
    seed: int = 0,
    models: tuple[str, ...] = MODELS,
    design: Design | None = None,
    effort: int = 1,
) -> HeldOut:
    """Fit `models` on each fold of the comparisons. Large data stops early, once enough is held out.

    With a `design`, the predictions can be tested for disagreement. Held-out annotators are adapted to
    from NEWCOMER_LABELS of their comparisons, and measured on those that share no judgment with these.
    `effort` multiplies the length of the sampler's chains.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    indices, familiar, known = [np.zeros(0, int)], [np.zeros(0, bool)], [np.zeros(0, bool)]
    text, masks = text_numbers(pairs), folds(pairs, FOLDS, seed, unit)
    for train, held in tqdm(masks, f"Holding out each {unit}", FOLDS, False, unit="fold", disable=None):
        at, given = np.flatnonzero(held), None
        if unit == "annotator":
            given, at = _first_labels(pairs, at, seed)
        if not train.any() or not len(at):
            continue
        trained, tested = pairs.select(train), pairs.select(at)
        used, items = torch.from_numpy(tested.items).unique(return_inverse=True)
        texts, annotator = representation[used], torch.from_numpy(tested.annotator)
        training = Training(representation, trained)
        for name, head, member in _fitted(training, annotator, models, seed + len(indices) - 1, effort):
            if name == "shared" and given is not None:
                _adapt(head, representation, given)
            found[name].append(head.win_probability(texts, items, member).double().numpy())
            if name == "shared" and design:
                first, second = head.basis(texts)[items.T]
                weights = design.peer_weights(head.weights()[:POPULATION], tested, trained)
                found[PEERS].append(((first - second) * weights).sum(1).sigmoid().double().numpy())
        indices.append(at)
        familiar.append(np.isin(tested.annotator, np.setdiff1d(trained.annotator, ANONYMOUS)))
        known.append(np.isin(text[tested.items], text[trained.items]).sum(axis=1) == 2)
        if sum(map(len, indices)) >= (ENOUGH_TO_TEST if design else ENOUGH_TO_MEASURE):
            break
    count = len(indices) - 1
    predictions = {name: np.concatenate(parts) for name, parts in found.items() if len(parts) == count}
    at, *flags = map(np.concatenate, (indices, familiar, known))
    return HeldOut(pairs.select(at), predictions, flags[0], flags[1], unit, count)


def _fitted(
    training: Training, annotator: Tensor, models: tuple[str, ...], seed: int, effort: int
) -> Iterator[tuple[str, Any, Tensor]]:
    """Each model's name, its head, and its member for each held-out pair."""
    everyone, chain = torch.zeros_like(annotator), {"steps": effort * _FOLD_STEPS, "seed": seed}
    if "length" in models:
        yield "length", length_only(training), everyone
    yield "pooled", training.pooled(**chain), everyone
    annotators = int((training.pairs.member.unique() < training.annotators).sum())
    if annotators < 2:
        return
    yield "shared", (shared := training.personal(**chain)), annotator
    if "noise" in models:
        yield "noise", training.personal(0, **chain), annotator
    if "independent" in models:
        yield "independent", independent(training), annotator
    if "shuffled" in models:
        yield "shuffled", training.shuffled(**chain), annotator
    for count in range(2, min(MAX_CLUSTERS, annotators) + 1) if "clustered" in models else ():
        head, cluster = fit_groups(shared, training.basis(shared), training.pairs, count)
        yield clustered_name(count), head, cluster[annotator].where(annotator != ANONYMOUS, POPULATION)


def _first_labels(pairs: Feedback, at: np.ndarray, seed: int) -> tuple[Feedback, np.ndarray]:
    """Random labels from each annotator among the records `at`, and the records left to measure on."""
    at = np.random.default_rng(seed).permutation(at[pairs.annotator[at] != ANONYMOUS])
    theirs = pairs.select(at)
    first = np.zeros(len(at), bool)
    for own in group_indices(theirs.annotator):
        first[own[:NEWCOMER_LABELS]] = True
    judged = judgments(theirs)
    return theirs.select(first), at[~np.isin(judged, judged[first]).any(axis=1)]


def _adapt(head: BayesianHead, representation: Representation, given: Feedback) -> None:
    """Give the annotators of `given` their posterior, as `adapt` does."""
    used, items = np.unique(given.items, return_inverse=True)
    people, member = np.unique(given.annotator, return_inverse=True)
    labels = Pairs.of(replace(given, items=items.reshape(-1, 2), annotator=member))
    likelihoods = MemberLikelihoods(head.basis(representation[used]), labels, len(people))
    prior = head.means[POPULATION], head.covariances[POPULATION]
    head.means[people], head.covariances[people] = likelihoods.posterior(*prior)
