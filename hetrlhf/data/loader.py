"""The sampler's steps as batches for Lightning."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from lightning import Trainer

from hetrlhf.data.sampler import Grouping, GroupSampler
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback


class Batching(NamedTuple):
    """What a module asks of the DataModule."""

    feedback: Feedback
    whole: bool = False
    """Whether all of a split's records come in one step."""
    repeats: int = 1
    """How many training steps each batch fills."""


class Batch:
    """One rank's records for one step.

    Attributes:
        records: their indices in the `Batching`'s feedback.
        feedback: the records themselves; texts and annotators keep their numbers.
        weight: what each record's loss counts for. It is the same in every step and on every rank, so
            neither grouping nor gradient accumulation changes the objective.
    """

    # Not a dataclass: Lightning would copy it field by field, every text included, at every step.
    def __init__(self, records: np.ndarray, feedback: Feedback, weight: float) -> None:
        self.records, self.feedback, self.weight = records, feedback, weight


class BatchLoader:
    """Yields batches. In training it asks the Trainer where it is, so a resumed run goes on exactly."""

    def __init__(
        self,
        batching: Batching,
        records: np.ndarray,
        size: int,
        seed: int | None,
        by: Grouping,
        trainer: Trainer | None,
    ) -> None:
        """With no `seed`, the `records` keep their order and come once."""
        self.feedback, self.records, self.trainer = batching.feedback, records, trainer
        self.repeats = 1 if seed is None else batching.repeats
        size = len(records) if batching.whole else size
        self.groups = GroupSampler(self.feedback.select(records), size, seed, by)

    def __len__(self) -> int:
        return self.groups.steps * self.repeats

    def __iter__(self) -> Iterator[Batch]:
        trainer = self.trainer
        if trainer is None or not trainer.training:
            yield from (self._batch(0, step) for step in range(len(self)))
            return
        epoch = 0 if trainer.overfit_batches else trainer.current_epoch  # type: ignore[attr-defined]
        while (step := trainer.fit_loop.epoch_loop.batch_progress.current.ready) < len(self):
            yield self._batch(epoch, step)

    def state_dict(self) -> dict[str, Any]:
        """The position is the Trainer's to keep; this is what the position is relative to."""
        return {"records": len(self.records), "batch_size": self.groups.batch_size, "seed": self.groups.seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state != self.state_dict():
            raise InputError(f"cannot resume: the checkpoint has {state}, and this run {self.state_dict()}")

    def _batch(self, epoch: int, step: int) -> Batch:
        rank, ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        records = self.records[self.groups.records(epoch, step // self.repeats, rank, ranks)]
        # Gradients are averaged over ranks, and should be summed.
        weight = ranks / self.groups.mean_records
        if not len(records):
            # Every rank has to take part in every step.
            records, weight = self.records[:1], 0.0
        return Batch(records, self.feedback.select(records), weight)
