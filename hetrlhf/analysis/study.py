"""All of `compare` that comes after encoding: validate, decide, and refit the winner."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hetrlhf.analysis.evidence import LEVEL, lead
from hetrlhf.analysis.significance import gain_over_annotators, gain_over_judgments
from hetrlhf.analysis.validation import MAX_CLUSTERS, MODELS, HeldOut, clustered_name, cross_validate
from hetrlhf.analysis.verdict import Verdict, examine
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.baselines import independent
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.groups import fit_groups
from hetrlhf.models.clustering import ClusteredHead
from hetrlhf.models.head import Head, Representation

_FEWEST_TO_MEASURE = 30
# A longer chain is a larger ensemble. Small data gains most from it, and pays least.
_FINAL_STEPS = (1000, 4000)
_FINAL_WORK = 200_000_000  # in steps of one pair
_PAIRS_AN_ITEM = 6  # an item's products with its features cost a step as much as this many pairs


@dataclass(frozen=True)
class Study:
    """Heads are fitted to all of `feedback`, in which every annotator has a comparison."""

    representation: Representation
    feedback: Feedback
    held: HeldOut
    """The usual validation, of every model."""
    settings: dict[str, HeldOut | None]
    """What was held out of known text, new text and new people, where the table has enough."""
    verdict: Verdict
    best: Head
    shared: BayesianHead | None
    """Absent where pooled wins."""
    clustered: ClusteredHead | None
    cluster: Tensor | None
    """[annotators]; this and `clustered` are there only if the annotators disagree."""

    def key(self, model: str) -> str:
        """A model's name among the held-out predictions."""
        return clustered_name(max(self.verdict.clusters, 2)) if model == "clustered" else model

    def clusters_by_name(self) -> dict[str, int]:
        if self.cluster is None:
            return {}
        return dict(zip(self.feedback.annotators, self.cluster.tolist(), strict=True))

    def results(self) -> dict[str, Any]:
        """The numbers and the verdict, as JSON values."""
        held, names = self.held, self.feedback.annotators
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
            "camps": self._camps(),
            "train_records": len(self.feedback),
            "annotators": len(names),
            "prompts": len(self.feedback.prompts),
            "validation": {
                "measures": "new text" if held.unit == "prompt" else "new judgments of known text",
                "folds": held.folds,
                "comparisons": len(held.pairs),
            },
            "accuracy": {name: own and _accuracies(own) for name, own in self.settings.items()},
            "models": {name: self._summary(name) for name in MODELS if self.key(name) in held.predictions},
            "log_loss_by_clusters": {
                str(count): float(held.losses(name).mean())
                for count, name in ({1: "pooled"} | by_count).items()
                if name in held.predictions
            },
            "annotator_clusters": self.clusters_by_name(),
        }

    def _camps(self) -> bool | None:
        """Whether the clusters predict about as well as a head for each person."""
        if self.verdict.clusters < 2:
            return None
        held = self.settings["known_text"] or self.held
        if self.key("clustered") not in held.predictions:
            held = self.held
        return lead(held, "shared", self.key("clustered")).p >= LEVEL

    def _summary(self, model: str) -> dict[str, Any]:
        held, key = self.held, self.key(model)
        summary = held.metrics(key)
        if model == "pooled":
            return summary
        gains = {
            "accuracy_gain": held.correct(key) - held.correct("pooled"),
            "log_loss_gain": held.losses("pooled") - held.losses(key),
        }
        return summary | {
            name: asdict(gain_over_annotators(gain, held.pairs)) for name, gain in gains.items()
        }


def _accuracies(held: HeldOut) -> dict[str, Any]:
    found: dict[str, Any] = {"comparisons": len(held.pairs), "pooled": float(held.correct("pooled").mean())}
    if "shared" in held.predictions:
        gains = held.correct("shared") - held.correct("pooled")
        gain = gain_over_annotators(gains, held.pairs)
        if held.unit == "response":  # everyone's judgments of one new text err together
            by_text = gain_over_judgments(gains, replace(held.pairs, annotator=0 * held.pairs.annotator))
            gain = max(gain, by_text, key=lambda own: own.error)
        found |= {"personal": float(held.correct("shared").mean()), "gain": asdict(gain)}
    return found


def _settings(
    validations: list[HeldOut], representation: Representation, pairs: Feedback, seed: int
) -> dict[str, HeldOut | None]:
    by_unit = {held.unit: held for held in validations}
    known = by_unit.get("judgment")
    found = {
        "known_text": known and known.select(known.known),
        "new_text": by_unit.get("prompt") or cross_validate(representation, pairs, "response", seed, ()),
        "new_people": None,
    }
    if len(pairs.annotators) > 2:
        found["new_people"] = cross_validate(representation, pairs, "annotator", seed, ())
    return {
        name: own if own and len(own.pairs) >= _FEWEST_TO_MEASURE else None for name, own in found.items()
    }


@torch.no_grad()
def run_study(
    representation: Representation, feedback: Feedback, seed: int = 0, unknown_tokens: float = 0.0
) -> Study:
    """`representation` has a row for each item of `feedback`, all of which is training data."""
    pairs = feedback.pairs()
    verdict, validations = examine(representation, pairs, seed, unknown_tokens=unknown_tokens)
    studied = (representation, feedback, validations[0], _settings(validations, representation, pairs, seed))
    training = Training(representation, feedback)
    work = len(training.pairs) + _PAIRS_AN_ITEM * len(training.features)
    steps = min(max(_FINAL_WORK // work, _FINAL_STEPS[0]), _FINAL_STEPS[1])
    if verdict.best == "pooled":
        pooled = training.pooled(steps=steps, seed=seed)
        return Study(*studied, verdict, pooled, None, None, None)
    shared = training.personal(steps=steps, seed=seed)
    clustered, cluster = None, None
    if verdict.clusters > 1:
        clustered, cluster = fit_groups(shared, training.basis(shared), training.pairs, verdict.clusters)
    best: Head = independent(training) if verdict.best == "independent" else shared
    if clustered and verdict.best == "clustered":
        best = clustered
    return Study(*studied, verdict, best, shared, clustered, cluster)
