"""Which cluster each annotator is in while ClusterDPO trains: the E step of Alg 3, taken online."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.functional.assignment import fill_empty_clusters, hard_assignment

UNASSIGNED = -1
_KNOWN_LEAD = 2.0  # nats of evidence that a cluster from an earlier run starts with
_DEALT_LEAD = 1e-3  # enough to outlast rounding, while the policies are still the same

Scored = list[tuple[np.ndarray, int, Tensor]]
"""Records' annotators [n], a cluster, and the records' losses [n] under its policy."""


class Membership:
    """`evidence` [annotators, clusters] is each annotator's log likelihood, fading as newer records come.

    A record is scored before it is trained on, so a policy earns no credit for having memorised it.
    """

    def __init__(self, feedback: Feedback, clusters: int, memory: int) -> None:
        self.names, self.clusters, self.fade = feedback.annotators, clusters, 1 - 1 / memory
        self.labels = np.bincount(feedback.part(TRAIN).annotator, minlength=len(self.names))
        self.evidence = torch.zeros(len(self.names), clusters)

    def begin(self, known: Mapping[str, int], one_each: bool, seed: int) -> None:
        """Start from `known` clusters, or deal out the annotators: all, or one of the busier for each."""
        trained = np.flatnonzero(self.labels)
        dealt = np.random.default_rng(seed).permutation(trained)
        if one_each:
            dealt = dealt[np.argsort(self.labels[dealt] < np.median(self.labels[trained]), kind="stable")]
            dealt = dealt[: self.clusters]
        if not known:
            lead = _KNOWN_LEAD if one_each else _DEALT_LEAD
            self.evidence[dealt.tolist(), torch.arange(len(dealt)) % self.clusters] = lead
        for annotator in trained:
            if self.names[annotator] in known:
                self.evidence[annotator, known[self.names[annotator]]] = _KNOWN_LEAD
        self.reopen()

    def reopen(self) -> None:
        """Go by the running evidence, as training does."""
        self.cluster = self._assigned(self.evidence)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.cluster[self.cluster != UNASSIGNED], minlength=self.clusters)

    def cluster_of(self, records: Feedback) -> np.ndarray:
        """[records]."""
        return self.cluster[records.annotator]

    def by_name(self) -> dict[str, int]:
        """Each training annotator's cluster; the largest, for one who is not yet assigned."""
        cluster = np.where(self.cluster == UNASSIGNED, self.sizes.argmax(), self.cluster)
        return {self.names[at]: int(cluster[at]) for at in np.flatnonzero(self.labels)}

    def update(self, scored: Scored) -> int:
        """Take in a step's records, and return how many annotators moved."""
        likelihood, records = self._summed(scored)
        self.evidence = self.evidence * self.fade ** records[:, None] + likelihood
        self.evidence -= self.evidence.amax(1, keepdim=True)
        before = self.cluster
        self.reopen()
        return int((before != self.cluster).sum())

    def settle(self, scored: Scored) -> None:
        """Give each training annotator their best cluster on these records alone."""
        self.cluster = self._assigned(self._summed(scored)[0])

    def state_dict(self) -> dict[str, Tensor]:
        return {"evidence": self.evidence.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.evidence = state["evidence"].cpu().clone()
        self.reopen()

    def _summed(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """Log likelihoods [annotators, clusters], and each annotator's count of records."""
        likelihood = torch.zeros_like(self.evidence, dtype=torch.float64)
        records = torch.zeros(len(self.names))
        for annotators, cluster, losses in scored:
            index = torch.from_numpy(annotators)
            likelihood[:, cluster].index_add_(0, index, -losses.double())
            records.index_add_(0, index, torch.full((len(index),), 1 / self.clusters))
        return likelihood.float(), records

    def _assigned(self, evidence: Tensor) -> np.ndarray:
        """Anyone whom the policies do not yet tell apart waits. An empty cluster takes who minds least."""
        cluster = np.full(len(evidence), UNASSIGNED)
        decided = evidence.amax(1) - evidence.amin(1) > _DEALT_LEAD / 10
        own = evidence[decided]
        assignment = hard_assignment(own)
        if len(own) >= self.clusters:
            assignment = fill_empty_clusters(assignment, own.amin(1) - own.amax(1))
        cluster[decided.numpy()] = assignment.argmax(1).numpy()
        return cluster
