"""`hetrlhf.adapt`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hetrlhf.api.opening import Precision, Run, open_run, require_findable_annotators, require_preferences
from hetrlhf.api.training_rows import read_preferences, without
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.records import ANONYMOUS
from hetrlhf.files import atomic, require_unused

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel

logger = logging.getLogger(__name__)


def adapt(
    run: Run,
    data: Source,
    out: str | Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    precision: Precision = "fp32",
) -> "RewardModel":
    """The run with the new annotators of `data` added (Alg 5); also written to the folder `out`.

    Nobody else's scores change: rows by annotators whom the run already knows are left out and counted.
    """
    if out is not None:
        require_unused(out)
    about = require_preferences(run, "adapt")
    feedback = read_preferences(data, columns, "adapt", about.get("features"))
    require_findable_annotators(about, feedback)
    feedback = without(feedback, feedback.annotator == ANONYMOUS, "name no annotator")
    old = feedback.annotator_in(dict.fromkeys(about["annotators"], 0)) != ANONYMOUS
    remedy = "to refit one, adapt the run from before they joined"
    feedback = without(feedback, old, f"are by annotators whom the run already knows ({remedy})")
    model = open_run(run, precision)
    from hetrlhf.models.reward.newcomers import with_newcomers
    from hetrlhf.runs.folder import save

    for note in feedback.notes:
        logger.warning(note)
    adapted = with_newcomers(model, model.backbone.represent(feedback), feedback)
    logger.info(f"Added {len(feedback.annotators):,} annotators from {len(feedback):,} records.")
    alike = len(feedback.annotators) - (len(adapted.members) - len(model.members))
    if alike and model.member_kind != "cluster":
        logger.info(f"{alike:,} of them show no clear difference from the pooled reward, and share it.")
    if out is not None:
        with atomic(out) as folder:
            save(adapted, folder)
    return adapted
