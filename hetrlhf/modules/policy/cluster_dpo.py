"""ClusterDPO (Alg 3): a policy for each cluster of annotators, and the clusters themselves."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hetrlhf.data.datamodule import run_seed
from hetrlhf.data.loader import Batch
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import ANONYMOUS, TRAIN, Feedback
from hetrlhf.models.clustering import require_enough_annotators
from hetrlhf.models.policy.model import Policy, Request
from hetrlhf.modules.policy.dpo import DPO
from hetrlhf.modules.policy.first_clusters import clusters_by_words
from hetrlhf.modules.policy.membership import Membership, Scored
from hetrlhf.runs.manifest import read_manifest
from hetrlhf.training.hyperparameters import require_at_least
from hetrlhf.training.parts import parts_of_step
from hetrlhf.training.ranks import from_all_ranks

_FINAL_RECORDS = 4096  # scored at a time in the last assignment


class ClusterDPO(DPO):
    """The policies are LoRA adapters on one backbone, so they share its frozen layers and the reference.

    Each record trains its annotator's policy, and is scored by all of them. An annotator then moves to the
    policy that predicted their recent records best.
    """

    def __init__(
        self,
        clusters: int | None = None,
        start_run: str | None = None,
        start: Literal["words", "partition", "annotator"] = "words",
        memory: int = 32,
        **dpo: Any,
    ) -> None:
        """
        Args:
            clusters: how many there are: by default as in `start_run`, or else 2.
            start_run: a run whose clusters are the first assignment, such as `compare`'s best/.
            start: otherwise, words clusters the annotators by the words that they prefer; partition deals
                them out at random; annotator is the paper's, which starts each policy on one of them.
            memory: about how many of an annotator's latest records decide their cluster.
        """
        super().__init__(**dpo)
        self.clusters, self.start_run, self.start, self.memory = clusters, start_run, start, memory
        require_at_least(self, "model", clusters=2, memory=1)
        self._scored: Scored = []

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        self._known: dict[str, int] = {}
        if self.start_run:
            self._known = read_manifest(self.start_run).get("clusters") or {}
            if (found := max(self._known.values(), default=0) + 1) < 2 or self.clusters not in (None, found):
                raise InputError(
                    f"{self.start_run}: it has {found} clusters, not {self.clusters or '2 or more'}"
                )
            self.clusters = found
        training = feedback.part(TRAIN)
        if (nameless := training.annotator == ANONYMOUS).any():
            row = training.rows[nameless, 0].min() + 1
            raise InputError(f"{feedback.source}, data row {row}: ClusterDPO needs every row's annotator")
        require_enough_annotators(feedback, self.clusters or 2)

    def load_policy(self, checkpoint: dict[str, Any] | None) -> Policy:
        named = checkpoint["policy"] if checkpoint else {"members": list(map(str, range(self.clusters or 2)))}
        return Policy(self.source_config(), **named)

    def build(self, feedback: Feedback) -> None:
        count, known = len(self.policy.members), self.policy.annotators or self._known
        require_enough_annotators(feedback, count)  # tokenising may have left some with no record
        if self.start == "words" and not known:
            known = clusters_by_words(self.rows.bank, feedback, count, run_seed())
        self.membership, self._settled = Membership(feedback, count, self.memory), False
        self.membership.begin(known, self.start == "annotator", run_seed())

    def part_losses(self, records: Feedback) -> list[Callable[[], Tensor]]:
        """A policy runs once on each prompt: with gradients only if one of its annotators judged it."""
        cluster, unchosen = self.membership.cluster_of(records), []
        losses: list[Callable[[], Tensor]] = []
        for member in range(len(self.policy.members)):
            trains = np.isin(records.prompt, records.prompt[cluster == member])
            unchosen.append(records.select(~trains))
            parts = parts_of_step(records.select(trains), self.rows.bank)
            losses += [partial(self._own_loss, part, member) for part in parts]
        self._score(unchosen)
        return losses

    def record_metrics(self, records: Feedback, member: int = 0) -> dict[str, Tensor]:
        """Under each annotator's own policy; anyone unseen in training gets the largest cluster's."""
        cluster = self.members_of(records)
        parts = [records.select(cluster == member) for member in range(len(self.policy.members))]
        metrics = list(self._metrics_by_member(parts).values())
        return {name: torch.cat([each[name] for each in metrics]) for name in metrics[0]}

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        self._counts = batch.weight > 0
        return super().training_step(batch, batch_index)

    def on_after_backward(self) -> None:
        """The E step. Checkpoints are written before `on_train_batch_end`, so it cannot wait until then."""
        super().on_after_backward()
        moved = self.membership.update(self._collected(self._counts))
        sizes = {f"clusters/size_{c}": float(size) for c, size in enumerate(self.membership.sizes)}
        self.log_dict(sizes | {"clusters/reassigned": float(moved)})

    def finish_fit(self) -> Policy:
        """The paper's last step: everyone is assigned afresh, on all their records, by the final policies."""
        if self.training_rows and not self._settled:
            rows, self.rows = self.rows, self.training_rows
            training, rank, ranks = self.rows.feedback.part(TRAIN), self.global_rank, self.trainer.world_size
            by_prompt = np.argsort(training.prompt, kind="stable")
            for records in np.array_split(by_prompt, -(-len(training) // _FINAL_RECORDS)):
                self._score(
                    [training.select(np.array_split(records, ranks)[rank])] * len(self.policy.members)
                )
            self.membership.settle(self._collected(counts=True))
            self.policy.annotators, self.rows, self._settled = self.membership.by_name(), rows, True
        return super().finish_fit()

    def on_train_start(self) -> None:
        # Machines may round differently, and so guess differently.
        self.membership.load_state_dict(self.trainer.strategy.broadcast(self.membership.state_dict()))
        self._settled = False

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit":
            self.policy.annotators = self.membership.by_name()
        else:
            self.finish_fit()

    on_test_start = on_validation_start

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.training_rows:
            self.policy.annotators = self.membership.by_name()
            checkpoint["membership"] = self.membership.state_dict()
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.training_rows and "membership" in checkpoint:
            self.membership.load_state_dict(checkpoint["membership"])
            self._settled = False

    def _own_loss(self, records: Feedback, member: int) -> Tensor:
        metrics = super().record_metrics(records, member)
        self._scored.append((records.annotator, member, metrics["log_loss"].detach().cpu()))
        return metrics["loss"][torch.from_numpy(self.membership.cluster_of(records) == member)].sum()

    def _score(self, parts: list[Feedback]) -> None:
        for member, metrics in self._metrics_by_member(parts).items():
            self._scored.append((parts[member].annotator, member, metrics["log_loss"].cpu()))

    @torch.no_grad()
    def _metrics_by_member(self, parts: list[Feedback]) -> dict[int, dict[str, Tensor]]:
        """`parts` holds each member's records, of which there may be none."""
        outputs = self.policy.read(
            [Request(self.rows.bank.tokens_of(part), member) for member, part in enumerate(parts)]
        )
        return {
            member: self.metrics_from(tokens, part.mentioned_items(), part)
            for member, (tokens, part) in enumerate(zip(outputs, parts, strict=True))
            if len(part)
        }

    def _collected(self, counts: bool) -> Scored:
        scored, self._scored = self._scored, []
        return from_all_ranks(self.trainer, scored if counts else [])
