"""Opening a run for a command, after its cheaper inputs have been checked."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.ratings import main_axis, of_axis, on_axes
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.members import require_exact_ids
from hetrlhf.runs.manifest import read_manifest
from hetrlhf.runtime.config import Precision

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel

logger = logging.getLogger(__name__)

type Run = str | Path | RewardModel
_MOST_OFF_THE_SCALE = 0.05
_PERSON = re.compile(
    "annot|work|user|rater|judge|label+er|voter|particip|person|review|respondent|subject|who"
)


def about_run(run: Any, expected: Literal["reward", "policy"] | None = "reward") -> dict[str, Any]:
    """A run's `type`, `members`, `annotators` and so on, without loading it; or a loaded model's."""
    if isinstance(run, str | Path):
        return read_manifest(run, expected)
    kind = "reward" if hasattr(run, "head") else "policy"
    if expected not in (None, kind):
        raise InputError(f"a {expected} is needed here, and this model is a {kind}")
    return (
        vars(run)
        | {"type": kind}
        | (
            {"features": run.features, "rated": run.rated, "attributes": run.attributes}
            if kind == "reward"
            else {}
        )
    )


def require_preferences(run: Run, command: str) -> dict[str, Any]:
    """`about_run`, for a run whose members are people and not axes."""
    about = about_run(run)
    if about["member_kind"] == "axis":
        raise InputError(
            f"this run's members are rated axes, so there is nothing to {command} for one annotator; "
            "use a run from `compare`, or from conf/reward/shared.yaml"
        )
    return about


def on_its_scale(about: Mapping[str, Any], feedback: Feedback) -> Feedback:
    """For a run that learned from ratings: these on its axes, which must have its scales."""
    if not feedback.rated or not (rated := about.get("rated")):
        return feedback
    scales = [rated, *rated.get("others", ())]
    names = [own["axis"] for own in scales]
    if {*names}.isdisjoint(feedback.axes):  # the main axis may go by another name
        main = main_axis(feedback)
        feedback = replace(feedback, axes=[names[0] if name == main else name for name in feedback.axes])
    if unused := [name for name in feedback.axes if name not in names]:
        feedback = feedback.noting(f"The run did not learn {', '.join(unused)}, which is not used.")
    source, feedback = feedback.source, on_axes(feedback, names)
    if not len(feedback):
        raise InputError(f"{source}: no row has a '{names[0]}'")
    for axis, own in enumerate(scales):
        low, high, values = own["low"], own["high"], of_axis(feedback, axis).values[:, 0]
        outside = np.abs(values - (low + high) / 2) > 0.75 * (high - low)
        if outside.sum() > _MOST_OFF_THE_SCALE * len(values):
            raise InputError(
                f"{source}: the run learned '{own['axis']}' from {low:g} to {high:g}, and {outside.sum():,} "
                f"of these lie far outside that, such as {values[outside][0]:g}; convert them to its scale"
            )
    return feedback


def require_findable_annotators(
    about: Mapping[str, Any], feedback: Feedback, remedy: str = "pass --columns annotator={}"
) -> None:
    """Refuse a table whose people the run knows, and would yet take for strangers. `about` is `about_run`."""
    known = about["annotators"]
    if len(set(known.values())) < 2:
        return
    try:
        require_exact_ids(feedback.annotators, known)
    except InputError as error:
        raise InputError(f"{feedback.source}: {error}") from None
    for column, values in sorted(feedback.spare.items()):
        # Any column of small numbers holds some ids, where those are numbers too.
        ids = [value for value in values if _PERSON.search(column) or not value.lstrip("-").isdigit()]
        if 2 * sum(value in known for value in ids) > len(values):
            raise InputError(
                f"{feedback.source}: it has no 'annotator' column, but '{column}' holds this run's "
                f"annotators; {remedy.format(column)}, or remove it for the population's reward"
            )


def check_alpha_and_level(alpha: Any, level: float | None) -> None:
    from hetrlhf.convex.confidence import checked_level
    from hetrlhf.functional.numerics import checked_alpha

    if alpha is not None and not callable(alpha):
        checked_alpha(alpha)
    if level is not None:
        checked_level(level)


def open_run(run: Run, precision: Precision | None = "auto", cached: bool = True) -> "RewardModel":
    """A reward run's model, or one that is already loaded. `cached` is for texts that may come again."""
    about_run(run)  # a wrong folder is refused before the slow imports
    if not isinstance(run, str | Path):
        return run
    from hetrlhf.runs.folder import load

    model = load(run, precision)
    if not cached:
        model.backbone.skip_caches()
    return model


def report_reading(model: "RewardModel", feedback: Feedback, notes: bool = True) -> int:
    """Pass on the reader's notes, and report and return the count of rows by unseen annotators."""
    for note in feedback.notes if notes else ():
        logger.info(note)
    if unseen := model.unseen_rows(feedback):
        logger.warning(
            f"{unseen:,} rows have no annotator seen in training; they get the population's reward."
        )
    return unseen
