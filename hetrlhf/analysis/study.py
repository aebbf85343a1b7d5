"""All of `compare` that comes after encoding: validate, decide, and refit the winner."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from hetrlhf.analysis.significance import gain_over_annotators
from hetrlhf.analysis.validation import MAX_CLUSTERS, HeldOut, clustered_name, cross_validate
from hetrlhf.analysis.verdict import Verdict, decide, in_words
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.baselines import independent
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.groups import fit_groups
from hetrlhf.models.clustering import ClusteredHead
from hetrlhf.models.head import Head, Representation

_MODELS = ("length", "pooled", "noise", "independent", "shared", "clustered", "shuffled")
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
            "verdict": in_words(self.verdict, held),
            "p": self.verdict.p,
            "best": self.verdict.best,
            "rank": self.shared.rank if self.shared else 0,
            "train_records": len(self.feedback),
            "annotators": len(names),
            "prompts": len(self.feedback.prompts),
            "validation": {
                "measures": "new text" if held.new_text else "new judgments of known text",
                "folds": held.folds,
                "comparisons": len(held.pairs),
            },
            "models": {name: self._summary(name) for name in _MODELS if self.key(name) in held.predictions},
            "log_loss_by_clusters": {
                str(count): float(held.losses(name).mean())
                for count, name in ({1: "pooled"} | by_count).items()
                if name in held.predictions
            },
            "annotator_clusters": self.clusters_by_name(),
        }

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


@torch.no_grad()
def run_study(representation: Representation, feedback: Feedback, seed: int = 0) -> Study:
    """`representation` has a row for each item of `feedback`, all of which is training data."""
    held = cross_validate(representation, feedback, seed)
    verdict = decide(held, feedback)
    training = Training(representation, feedback)
    work = len(training.pairs) + _PAIRS_AN_ITEM * len(training.features)
    steps = min(max(_FINAL_WORK // work, _FINAL_STEPS[0]), _FINAL_STEPS[1])
    if verdict.best == "pooled":
        pooled = training.pooled(steps=steps, seed=seed)
        return Study(representation, feedback, held, verdict, pooled, None, None, None)
    shared = training.personal(steps=steps, seed=seed)
    clustered, cluster = None, None
    if verdict.clusters > 1:
        clustered, cluster = fit_groups(shared, training.basis(shared), training.pairs, verdict.clusters)
    best: Head = independent(training) if verdict.best == "independent" else shared
    if clustered and verdict.best == "clustered":
        best = clustered
    return Study(representation, feedback, held, verdict, best, shared, clustered, cluster)
