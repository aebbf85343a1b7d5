"""Opening a run for a command, after its cheaper inputs have been checked."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.config import Precision
from hetrlhf.runs.manifest import read_manifest

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel

logger = logging.getLogger(__name__)

Run: TypeAlias = "str | Path | RewardModel"


def open_run(run: Run, precision: Precision = "fp32") -> "RewardModel":
    """A run folder's model, or a model that is already loaded."""
    if not isinstance(run, str | Path):
        return run
    read_manifest(run)  # a wrong folder is refused before the slow imports
    from hetrlhf.runs.folder import load

    return load(run, precision)


def report_reading(model: "RewardModel", feedback: Feedback, notes: bool = True) -> int:
    """Pass on the reader's notes, and report and return the count of rows by unseen annotators."""
    for note in feedback.notes if notes else ():
        logger.info(note)
    if unseen := model.unseen_rows(feedback):
        logger.warning(
            f"{unseen:,} rows are by annotators unseen in training; they get the population's reward."
        )
    return unseen
