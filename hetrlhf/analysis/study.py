"""All of `compare` that comes after encoding: validate, decide, and refit the winner."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from hetrlhf.analysis.candidates import MODELS, NO_EXTRAS, Extras
from hetrlhf.analysis.significance import gain_over_annotators, gain_over_judgments
from hetrlhf.analysis.validation import MAX_CLUSTERS, HeldOut, clustered_name, clusters_of, cross_validate
from hetrlhf.analysis.verdict import Verdict, examine
from hetrlhf.feedback.ratings import on_axes
from hetrlhf.feedback.records import Feedback
from hetrlhf.feedback.splits import Unit, usual_unit
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.clustering import Clustering
from hetrlhf.models.head import Head
from hetrlhf.models.representation import EXISTING, Representation

_FEWEST_TO_MEASURE = 30
# A longer chain is a larger ensemble. Small data gains most from it, and pays least.
_FINAL_STEPS = (1000, 4000)
_FINAL_WORK = 200_000_000  # in steps of one pair
_SECONDS, _SECONDS_A_PAIR = 40, 5e-4
_PAIRS_AN_ITEM = 6  # an item's products with its features cost a step as much as this many pairs


@dataclass(frozen=True)
class Study:
    """Heads are fitted to all of `feedback`, in which every annotator has a record."""

    representation: Representation
    feedback: Feedback
    held: HeldOut
    """The usual validation, of every model."""
    settings: dict[str, HeldOut | None]
    """What was held out of known text, new text and new people, where the table has enough."""
    also: tuple[str, ...]
    """The names of the user's further heads."""
    verdict: Verdict
    best: Head
    shared: BayesianHead | None = None
    """Absent where pooled wins."""
    clustering: Clustering | None = None
    """Only if the annotators disagree."""

    def key(self, model: str) -> str:
        """A model's name among the held-out predictions."""
        return clustered_name(max(self.verdict.clusters, 2)) if model == "clustered" else model

    def clusters_by_name(self) -> dict[str, int]:
        if self.clustering is None:
            return {}
        return dict(zip(self.feedback.annotators, self.clustering.cluster.tolist(), strict=True))

    def results(self) -> dict[str, Any]:
        """The numbers and the verdict, as JSON values."""
        held, names = self.held, self.feedback.annotators
        rated = {"rated": self.feedback.axes[0]} if held.ratings else {}
        by_count = {count: clustered_name(count) for count in range(2, MAX_CLUSTERS + 1)}
        return {
            "heterogeneous": self.verdict.finding == "disagree",
            "clusters": self.verdict.clusters,
            "finding": self.verdict.finding,
            "unclear_because": self.verdict.doubt,
            "more_labels": self.verdict.more_labels,
            "p": self.verdict.p,
            "best": self.verdict.best,
            "rank": self.shared.rank if self.shared else 0,
            "camps": self.verdict.camps,
            "train_records": len(self.feedback),
            "annotators": len(names),
            "prompts": len(self.feedback.prompts),
            "validation": {
                "measures": "new text" if held.unit == "prompt" else "new judgments of known text",
                "folds": held.folds,
                "comparisons": len(held.pairs),
            },
            "accuracy": {name: own and _accuracies(own, self.also) for name, own in self.settings.items()},
            "models": {
                name: self._summary(name)
                for name in (*MODELS, *self.also)
                if self.key(name) in held.predictions
            },
            "log_loss_by_clusters": {
                str(count): float(held.losses(name).mean())
                for count, name in ({1: "pooled"} | by_count).items()
                if name in held.predictions
            },
            "annotator_clusters": self.clusters_by_name(),
        } | rated

    def _summary(self, model: str) -> dict[str, Any]:
        held, key = self.held, self.key(model)
        gains = {} if model == "pooled" else _gains(held, key, "pooled")
        explained = held.ratings.r_squared() if held.ratings else {}
        fit = {"r_squared": explained[key]} if key in explained else {}
        return held.metric(key).compute() | fit | {f"{name}_gain": gain for name, gain in gains.items()}


def _accuracies(held: HeldOut, also: Iterable[str]) -> dict[str, Any]:
    found: dict[str, Any] = {"comparisons": len(held.pairs), "pooled": float(held.correct("pooled").mean())}
    if EXISTING in held.predictions:
        found[EXISTING] = float(held.correct(EXISTING).mean())
    if "shared" in held.predictions:
        found |= {
            "personal": float(held.correct("shared").mean()),
            "gain": _gains(held, "shared", "pooled")["accuracy"],
        }
    if held.ratings:
        found |= {"ratings": len(held.ratings.given), "r_squared": held.ratings.r_squared()}
    return found | ({"models": measured(held, also)} if also else {})


def measured(held: HeldOut, also: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each model's accuracy and log loss, and its paired gains in both over the shared model."""
    return {
        name: {"accuracy": float(held.correct(name).mean()), "log_loss": float(held.losses(name).mean())}
        | {"over_shared": _gains(held, name, "shared") if "shared" in held.predictions else None}
        for name in (EXISTING, "pooled", "shared", *also)
        if name in held.predictions
    }


def _gains(held: HeldOut, model: str, other: str) -> dict[str, dict[str, float]]:
    found = {}
    for name, gains in (
        ("accuracy", held.correct(model) - held.correct(other)),
        ("log_loss", held.losses(other) - held.losses(model)),
    ):
        gain = gain_over_annotators(gains, held.pairs)
        if held.unit == "response":  # everyone's judgments of one new text err together
            by_text = gain_over_judgments(gains, replace(held.pairs, annotator=0 * held.pairs.annotator))
            gain = max(gain, by_text, key=lambda own: own.error)
        found[name] = asdict(gain)
    return found


def in_settings(
    representation: Representation,
    pairs: Feedback,
    seed: int,
    extras: Extras,
    done: list[HeldOut] | None = None,
) -> dict[str, HeldOut | None]:
    """What is held out in each setting. Given the validations that are `done`, known text gets no other."""
    by_unit = {held.unit: held for held in done or ()}

    def validated(unit: Unit) -> HeldOut:
        return by_unit.get(unit) or cross_validate(representation, pairs, unit, seed, (), extras=extras)

    known = by_unit.get("judgment") if done else validated("judgment")
    found = {
        "known_text": known and known.of_known_text(),
        "new_text": validated("prompt" if usual_unit(pairs) == "prompt" else "response"),
        "new_people": validated("annotator") if len(pairs.annotators) > 2 else None,
    }
    return {
        name: own if own and len(own.pairs) >= _FEWEST_TO_MEASURE else None for name, own in found.items()
    }


def expected_seconds(feedback: Feedback) -> float:
    """Roughly, for `run_study` on one core. A large table needs fewer folds, so it grows slowly."""
    return _SECONDS + _SECONDS_A_PAIR * (len(feedback.pairs()) + _PAIRS_AN_ITEM * len(feedback.responses))


@torch.no_grad()
def run_study(
    representation: Representation,
    feedback: Feedback,
    seed: int = 0,
    unknown_tokens: float = 0.0,
    extras: Extras = NO_EXTRAS,
) -> Study:
    """`representation` has a row for each item of `feedback`, all of which is training data."""
    pairs = on_axes(feedback, feedback.axes[:1], compact=False) if feedback.rated else feedback.pairs()
    verdict, validations = examine(representation, pairs, seed, unknown_tokens=unknown_tokens, extras=extras)
    settings = in_settings(representation, pairs, seed, extras, validations)
    studied = (representation, feedback, validations[0], settings, tuple(extras.heads))
    training = Training(representation, feedback)
    work = len(training) + _PAIRS_AN_ITEM * len(training.features)
    steps = min(max(_FINAL_WORK // work, _FINAL_STEPS[0]), _FINAL_STEPS[1])
    fitted = partial(extras.bayesian, training, steps=steps, seed=seed)
    if training.raters and training.annotators > 1:  # no other has each person's own use of the scale
        verdict = replace(verdict, best="shared")
    if verdict.best == "pooled":
        return Study(*studied, verdict, fitted("pooled"))
    shared = fitted("shared")
    clustering = clusters_of(shared, training, verdict.clusters) if verdict.clusters > 1 else None
    if clustering:  # someone whose ratings imply no pair joins the nearest cluster
        nearest = torch.cdist(shared.means[:-1], clustering.head.table[:-1]).argmin(1)
        clustering = replace(clustering, history=clustering.history.where(clustering.history >= 0, nearest))
    best: Head = shared
    if verdict.best != "shared":
        best = clustering.head if clustering and verdict.best == "clustered" else fitted(verdict.best)
    return Study(*studied, verdict, best, shared, clustering)
