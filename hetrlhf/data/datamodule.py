"""The DataModule for every kind of feedback."""

import logging
import os
from typing import Any

import numpy as np
import xxhash
from lightning import LightningDataModule, Trainer

from hetrlhf.data.loader import BatchLoader
from hetrlhf.data.sampler import GroupSampler
from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import record_keys, trained_keys
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import SPLIT_NAMES, TEST, TRAIN, VALIDATION, Feedback
from hetrlhf.feedback.simulate import Simulation, simulate
from hetrlhf.feedback.splits import assign_splits, top_annotators

logger = logging.getLogger(__name__)


def run_seed() -> int:
    """The seed of `seed_everything`, which is the same on every rank; 0 if there is none."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class FeedbackDataModule(LightningDataModule):
    """Reads feedback, splits it, and deals it out by prompt group."""

    feedback: Feedback

    def __init__(
        self,
        path: str | None = None,
        columns: dict[str, str] | None = None,
        axes: list[str] | None = None,
        simulation: Simulation | None = None,
        batch_size: int = 8,
        validation_share: float = 0.1,
        top_annotators: int | None = None,
        balanced: bool = False,
        grouped: bool = True,
        split_seed: int = 0,
    ) -> None:
        """
        Args:
            path: a file, a folder, an address or a hub dataset. In Python, also a Dataset or rows.
            columns: our column names mapped to the table's, such as {annotator: worker_id}.
            axes: the rating columns to model; by default, every numeric one that is not an id or a time.
            simulation: simulated annotators, used when there is no path.
            batch_size: the mean number of feedback records a step, over all ranks.
            validation_share: the share held out where the table names no splits.
            top_annotators: keep only this many annotators, those with most training records.
            balanced: cut every annotator to the smallest one's count, in training and in validation.
            grouped: keep a prompt's records in one step; false shuffles them one by one.
            split_seed: for splitting and balancing. The order of the steps follows the global seed.
        """
        super().__init__()
        if batch_size < 1 or (top_annotators is not None and top_annotators < 1):
            raise InputError("data.batch_size and data.top_annotators must be at least 1")
        if not 0 <= validation_share < 1:
            raise InputError(f"data.validation_share must be from 0 to below 1, not {validation_share}")
        self.path, self.columns, self.axes, self.simulation = path, columns, axes, simulation
        self.batch_size, self.grouped = batch_size, grouped
        self.validation_share, self.split_seed = validation_share, split_seed
        self.top_annotators, self.balanced = top_annotators, balanced
        self.whole = False
        """Set by a module that takes all the records in one step."""
        self.repeats = 1
        """Set by a module that takes several training steps on each batch."""
        self.as_format_1 = False
        """Set to resume a run that began in format 1, which chose other validation rows."""
        self._as_read: dict[bool, tuple[Feedback, bool, int]] = {}

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "feedback"):
            module = self.trainer.lightning_module if self.trainer else None
            self.view = self.as_read(getattr(module, "responses_only", False))

    def as_read(self, responses_only: bool) -> tuple[Feedback, bool, int]:
        """The `view` that a module starts from; the argument is `read_feedback`'s."""
        if responses_only not in self._as_read:
            self._read(responses_only)
            self._as_read[responses_only] = (self.feedback, False, 1)
        return self._as_read[responses_only]

    def _read(self, responses_only: bool) -> None:
        if self.path is not None:
            feedback = read_feedback(self.path, self.columns, axes=self.axes, responses_only=responses_only)
        elif self.simulation is not None:
            feedback = simulate(self.simulation).feedback.noting("The annotators are simulated.")
        else:
            raise InputError("no data: pass --data.path FILE_OR_FOLDER")
        feedback = assign_splits(feedback, self.validation_share, self.split_seed, self.as_format_1)
        if self.top_annotators or self.balanced:
            feedback = top_annotators(feedback, self.top_annotators, self.balanced, self.split_seed)
        self.feedback = feedback.compact()
        for note in feedback.notes:
            logger.info(note)
        for split in (VALIDATION, TEST):
            # Where a whole split repeats training rows, that is meant; its metrics then say so.
            if (repeated := self.repeating_training(split)).sum() < (self.feedback.split == split).sum():
                self.leave_out(repeated, f"they are {SPLIT_NAMES[split]} rows that repeat a training record")
        if feedback.kind == "ratings":
            self.leave_out(np.isnan(self.feedback.values).all(axis=1), "they rate no axis")

    @property
    def view(self) -> tuple[Feedback, bool, int]:
        """All that a module may change. Each starts from `as_read`, so several can share one DataModule."""
        return self.feedback, self.whole, self.repeats

    @view.setter
    def view(self, view: tuple[Feedback, bool, int]) -> None:
        self.feedback, self.whole, self.repeats = view

    def leave_out(self, records: np.ndarray, reason: str) -> None:
        """Drop the records in a mask [records], and say so. Texts and annotators keep their numbers."""
        if records.any():
            note = f"Left out {records.sum():,} records: {reason}."
            self.feedback = self.feedback.select(~records).noting(note)
            logger.info(note)
        if not self.has(TRAIN):
            raise InputError(f"{self.feedback.source}: no training record is left: {reason}")

    def repeating_training(self, split: int) -> np.ndarray:
        """A split's records whose annotator judged the same texts in training: [records]."""
        own = self.feedback.split == split
        if not own.any() or not self.feedback.items.size:
            return np.zeros_like(own)
        return own & np.isin(record_keys(self.feedback), trained_keys(self.feedback.part(TRAIN)))

    def has(self, split: int) -> bool:
        return bool((self.feedback.split == split).any())

    def state_dict(self) -> dict[str, Any]:
        training = self.feedback.part(TRAIN).compact()
        digest = xxhash.xxh3_128()
        for text in (*training.prompts, *training.responses, *training.annotators):
            digest.update(repr(text).encode())
        for column in (training.items, training.annotator, training.values):
            digest.update(column.tobytes())
        return {"training_data": digest.hexdigest()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict():
            raise InputError(f"cannot resume: the training rows of {self.feedback.source} have changed")

    def train_dataloader(self) -> BatchLoader:
        return self._loader(TRAIN, run_seed())

    def val_dataloader(self) -> BatchLoader | list:
        return self._loader(VALIDATION, None) if self.has(VALIDATION) else []

    def test_dataloader(self) -> BatchLoader | list:
        return self._loader(TEST, None) if self.has(TEST) else []

    def _loader(self, split: int, seed: int | None) -> BatchLoader:
        records = np.flatnonzero(self.feedback.split == split)
        size = len(records) if self.whole else self.batch_size
        sampler = GroupSampler(self.feedback.select(records), size, seed, self.grouped or seed is None)
        repeats = self.repeats if split == TRAIN else 1
        loader = BatchLoader(self.feedback, records, sampler, self.trainer, repeats)
        if self.trainer:
            _fit_limits(self.trainer, split, len(loader))
        return loader


def _fit_limits(trainer: Trainer, split: int, batches: int) -> None:
    """Round a share up to one batch, and an interval down to an epoch.

    Users cannot foresee the number of batches, and Lightning would stop on these: for test rows, at the end.
    """
    name = {TRAIN: "limit_train_batches", VALIDATION: "limit_val_batches", TEST: "limit_test_batches"}[split]
    if 0 < getattr(trainer, name) * batches < 1:
        setattr(trainer, name, 1)
    limit, interval = getattr(trainer, name), getattr(trainer, "val_check_interval", 1.0)
    epoch = min(limit, batches) if isinstance(limit, int) else int(limit * batches)
    if split == TRAIN and trainer.check_val_every_n_epoch and interval > epoch:
        trainer.val_check_interval = 1.0
