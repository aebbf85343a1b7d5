"""A head for each cluster of annotators (Alg 2)."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from hetrlhf.data.datamodule import run_seed
from hetrlhf.errors import InputError
from hetrlhf.feedback.ratings import compared, on_one_axis
from hetrlhf.feedback.records import ANONYMOUS, TRAIN, Feedback
from hetrlhf.models.backbone import Backbone
from hetrlhf.models.clustering import fit_clusters, require_enough_annotators
from hetrlhf.models.head import Head
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.raters import Raters
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.reward.shared import SharedReward
from hetrlhf.runs.folder import load
from hetrlhf.runs.manifest import read_manifest, run_digest
from hetrlhf.training.board import log_clustering
from hetrlhf.training.hyperparameters import require_at_least


class ClusteredReward(SharedReward):
    """Learns a shared representation, or takes a shared run's, and then clusters the annotators by EM."""

    def __init__(
        self,
        clusters: int = 2,
        assignment: Literal["hard", "soft"] = "hard",
        restarts: int = 8,
        shared_run: str | None = None,
        **shared: Any,
    ) -> None:
        """
        Args:
            clusters: how many there are; `hetrlhf compare` estimates it.
            assignment: hard EM is the paper's; soft EM weighs each annotator into every cluster.
            restarts: EM finds a local optimum, so it starts this many times and keeps the best.
            shared_run: a shared run whose representation is used as it is, in place of `backbone`.
        """
        super().__init__(**shared)
        self.clusters, self.assignment, self.restarts = clusters, assignment, restarts
        self.shared_run = shared_run
        require_at_least(self, "model", clusters=1, restarts=1)

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        # Only those who rated two responses differently have a taste to cluster.
        rated = feedback.rated
        require_enough_annotators(
            compared(on_one_axis(feedback).part(TRAIN)) if rated else feedback, self.clusters
        )
        if not self.shared_run:
            return
        if (shared := read_manifest(self.shared_run)).get("member_kind") != "annotator":
            raise InputError(f"{self.shared_run}: not a shared run: it has no head for each annotator")
        if (names := list(shared.get("features", ()))) != list(feedback.features):
            raise InputError(f"{self.shared_run}: set data.features to that run's, {names}")

    def has_rivals(self) -> bool:
        return False  # clusters were asked for

    def learns_all_axes(self) -> bool:
        return False

    def fits_head(self) -> bool:
        return not self.shared_run and super().fits_head()

    def load_backbone(self) -> Backbone:
        if not self.shared_run:
            return super().load_backbone()
        shared = load(self.shared_run, "fp32", "cpu", self.backbone_config.trust_remote_code)
        self.sources["the shared run's files"] = run_digest(self.shared_run)
        self.aside.shared = shared
        return shared.backbone.freeze()

    def finish(self, working: RewardModel, representation: Representation, training: Feedback) -> RewardModel:
        shared = self.aside.shared if self.shared_run else super().finish(working, representation, training)
        source = shared.head
        found = fit_clusters(
            source,
            source.scorer(representation),
            Pairs.of(training),
            source.weights().detach()[shared.member_lookup(training)[:-1]],
            self.clusters,
            soft=self.assignment == "soft",
            restarts=self.restarts,
            seed=run_seed(),
        )
        log_clustering(self, found.history, self.clusters)
        cluster_of = dict(zip(training.annotators, found.cluster.clamp(min=0).tolist(), strict=True))
        if training.rated:
            by_cluster = replace(training, annotator=np.append(found.cluster, ANONYMOUS)[training.annotator])
            found.head.raters = _raters_of(found.head, representation, by_cluster)
        return RewardModel.clustered(working.backbone, found.head, cluster_of)


@torch.no_grad()
def _raters_of(head: Head, representation: Representation, ratings: Feedback) -> Raters:
    """One offset for each cluster, which stands as the annotator of its people's `ratings`."""
    raters = Raters.of(ratings := replace(ratings, annotators=[""] * head.count))
    raters.dispersions = raters.dispersions[-1].repeat(head.count + 1)
    records = raters.records(ratings)
    records = replace(records, weight=torch.ones(len(records)))  # these repeats are by different people
    rewards = head(representation, records.items[:, 0], records.member)
    # The clusters' weights were fitted to pairs, so their unit is found afresh.
    return raters.calibrated(rewards, records)
