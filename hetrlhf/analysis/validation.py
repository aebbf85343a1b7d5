"""Every candidate model's predictions of records that it was not trained on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.feedback.splits import folds, splits_by_prompt
from hetrlhf.metrics.comparisons import ComparisonMetrics
from hetrlhf.models.bayesian.baselines import independent, length_only
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.groups import fit_groups
from hetrlhf.models.head import POPULATION, Head, Representation

FOLDS = 5
MAX_CLUSTERS = 8
_ENOUGH_HELD_OUT = 20_000
_FOLD_STEPS = 400


@dataclass(frozen=True)
class HeldOut:
    """The held-out comparisons of all folds, end to end."""

    pairs: Feedback
    predictions: dict[str, np.ndarray]  # by model, [pairs]: the chance that the first item wins
    familiar: np.ndarray  # [pairs], whether the annotator had training labels in that fold
    new_text: bool
    folds: int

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
    representation: Representation, feedback: Feedback, seed: int = 0, *, complete: bool = True
) -> HeldOut:
    """Fit every model on each fold. Large data stops early, once enough is held out to settle the matter.

    Unless `complete`, only the models that decide whether annotators disagree are fitted.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    indices: list[np.ndarray] = []
    familiar: list[np.ndarray] = []
    # Rankings are split whole; their pairs are then found by their rows.
    pairs = feedback.pairs()
    masks = folds(feedback, FOLDS, seed)
    for train, held in tqdm(masks, desc="Validating", total=FOLDS, unit="fold", leave=False, disable=None):
        trained, at = (
            np.flatnonzero(np.isin(pairs.rows[:, 0], feedback.rows[mask])) for mask in (train, held)
        )
        if not len(trained) or not len(at):
            continue
        used, items = torch.from_numpy(pairs.items[at]).unique(return_inverse=True)
        texts, annotator = representation[used], torch.from_numpy(pairs.annotator[at])
        training = Training(representation, pairs.select(trained))
        models = _models(training, annotator, seed + len(indices))
        for name, head, member in islice(models, None if complete else 4):
            found[name].append(head.win_probability(texts, items, member).double().numpy())
        indices.append(at)
        familiar.append(np.isin(pairs.annotator[at], np.setdiff1d(pairs.annotator[trained], ANONYMOUS)))
        if sum(map(len, indices)) >= _ENOUGH_HELD_OUT:
            break
    return HeldOut(
        pairs.select(np.concatenate([np.zeros(0, int), *indices])),
        {name: np.concatenate(parts) for name, parts in found.items() if len(parts) == len(indices)},
        np.concatenate([np.zeros(0, bool), *familiar]),
        splits_by_prompt(feedback),
        len(indices),
    )


def _models(training: Training, annotator: Tensor, seed: int) -> Iterator[tuple[str, Head, Tensor]]:
    """Each model's name, its head, and its member for each held-out pair."""
    everyone = torch.zeros_like(annotator)
    yield "length", length_only(training), everyone
    yield "pooled", training.pooled(steps=_FOLD_STEPS, seed=seed), everyone
    annotators = int((training.pairs.member.unique() < training.annotators).sum())
    if annotators < 2:
        return
    yield "noise", training.personal(0, steps=_FOLD_STEPS, seed=seed), annotator
    shared = training.personal(steps=_FOLD_STEPS, seed=seed)
    yield "shared", shared, annotator
    yield "independent", independent(training), annotator
    yield "shuffled", training.shuffled(steps=_FOLD_STEPS, seed=seed), annotator
    basis = training.basis(shared)
    for count in range(2, min(MAX_CLUSTERS, annotators) + 1):
        head, cluster = fit_groups(shared, basis, training.pairs, count)
        yield clustered_name(count), head, cluster[annotator].where(annotator != ANONYMOUS, POPULATION)
