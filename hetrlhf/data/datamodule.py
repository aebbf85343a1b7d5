"""The DataModule for every kind of feedback."""

import logging
import os
from typing import Any

import numpy as np
import xxhash
from lightning import LightningDataModule

from hetrlhf.data.loader import Batching, BatchLoader
from hetrlhf.data.sampler import Grouping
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
    """Reads feedback, splits it, and deals it out by prompt and conversation.

    A module that has a `batching` is served that instead, so several can share one DataModule.
    """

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
        features: list[str] | None = None,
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
            grouped: keep a prompt's or a conversation's records in one step; false shuffles them one by one.
            split_seed: for splitting and balancing. The order of the steps follows the global seed.
            features: the table's own numbers or vectors for a reward to read, such as [judge, embedding].
        """
        super().__init__()
        if batch_size < 1 or (top_annotators is not None and top_annotators < 1):
            raise InputError("data.batch_size and data.top_annotators must be at least 1")
        if not 0 <= validation_share < 1:
            raise InputError(f"data.validation_share must be from 0 to below 1, not {validation_share}")
        self.path, self.columns, self.axes, self.simulation = path, columns, axes, simulation
        self.features = features
        self.batch_size, self.grouped = batch_size, grouped
        self.validation_share, self.split_seed = validation_share, split_seed
        self.top_annotators, self.balanced = top_annotators, balanced
        self.as_format_1 = False
        """Set to resume a run that began in format 1, which chose other validation rows and steps."""
        self._tables: dict[bool, Feedback] = {}
        self._splits: dict[bool, Feedback] = {}

    @property
    def feedback(self) -> Feedback:
        return self.split(responses_only=False)

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is None:  # otherwise the module says how to read
            self.split(responses_only=False)

    def table(self, responses_only: bool) -> Feedback:
        """Every row, as read; the argument is `read_feedback`'s."""
        if responses_only not in self._tables:
            if self.path is not None:
                table = read_feedback(
                    self.path,
                    self.columns,
                    axes=self.axes,
                    features=self.features,
                    responses_only=responses_only,
                )
            elif self.simulation is not None:
                table = simulate(self.simulation).feedback.noting("The annotators are simulated.")
            else:
                raise InputError("no data: pass --data.path FILE_OR_FOLDER")
            self._tables[responses_only] = table
        return self._tables[responses_only]

    def split(self, responses_only: bool) -> Feedback:
        """The `table`, with each record that can be used in a split."""
        if responses_only not in self._splits:
            table = self.table(responses_only)
            feedback = assign_splits(table, self.validation_share, self.split_seed, self.as_format_1)
            if self.top_annotators or self.balanced:
                feedback = top_annotators(feedback, self.top_annotators, self.balanced, self.split_seed)
            feedback = feedback.compact()
            for note in feedback.notes:
                logger.info(note)
            for split in (VALIDATION, TEST):
                # Where a whole split repeats training rows, that is meant; its metrics then say so.
                if (repeated := repeating_training(feedback, split)).sum() < (feedback.split == split).sum():
                    reason = f"they are {SPLIT_NAMES[split]} rows that repeat a training record"
                    feedback = leave_out(feedback, repeated, reason)
            if feedback.rated:
                feedback = leave_out(feedback, np.isnan(feedback.values).all(axis=1), "they rate no axis")
            self._splits[responses_only] = feedback
        return self._splits[responses_only]

    def state_dict(self) -> dict[str, Any]:
        return {"training_data": training_digest(self._batching.feedback)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (self.trainer is None or self.trainer.state.fn == "fit") and state_dict != self.state_dict():
            raise InputError(
                f"cannot resume: the training rows of {self._batching.feedback.source} have changed"
            )

    def train_dataloader(self) -> BatchLoader | list:
        return self.loader(self._batching, TRAIN)

    def val_dataloader(self) -> BatchLoader | list:
        return self.loader(self._batching, VALIDATION)

    def test_dataloader(self) -> BatchLoader | list:
        return self.loader(self._batching, TEST)

    def predict_dataloader(self) -> BatchLoader:
        """Every row of the table, in order."""
        table = self.table(responses_only=True)
        return BatchLoader(
            Batching(table), np.arange(len(table)), self.batch_size, None, "record", self.trainer
        )

    def loader(self, batching: Batching, split: int) -> BatchLoader | list:
        if not len(records := np.flatnonzero(batching.feedback.split == split)):
            return []
        by: Grouping = "prompt" if self.as_format_1 else "conversation"
        seed, by = (run_seed(), by if self.grouped else "record") if split == TRAIN else (None, by)
        return BatchLoader(batching, records, self.batch_size, seed, by, self.trainer)

    @property
    def _batching(self) -> Batching:
        module = self.trainer and self.trainer.lightning_module
        return getattr(module, "batching", None) or Batching(self.feedback)


def leave_out(feedback: Feedback, records: np.ndarray, reason: str) -> Feedback:
    """Drop the records in a mask [records], and say so. Texts and annotators keep their numbers."""
    if not records.any():
        return feedback
    if (training := feedback.split == TRAIN).any() and records[training].all():
        raise InputError(f"{feedback.source}: no training record is left: {reason}")
    logger.info(note := f"Left out {records.sum():,} records: {reason}.")
    return feedback.select(~records).noting(note)


def repeating_training(feedback: Feedback, split: int) -> np.ndarray:
    """A split's records whose annotator judged the same texts in training: [records]."""
    own = feedback.split == split
    if not own.any() or not feedback.items.size:
        return np.zeros_like(own)
    return own & np.isin(record_keys(feedback), trained_keys(feedback.part(TRAIN)))


def training_digest(feedback: Feedback) -> str:
    training, digest = feedback.part(TRAIN).compact(), xxhash.xxh3_128()
    for text in (*training.prompts, *training.responses, *training.annotators):
        digest.update(repr(text).encode())
    for column in (training.items, training.annotator, training.values, *training.features.values()):
        digest.update(column.tobytes())
    return digest.hexdigest()
