"""`hetrlhf.compare`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hetrlhf.analysis.attributes import read_attributes
from hetrlhf.api.opening import Precision
from hetrlhf.api.training_rows import read_preferences
from hetrlhf.errors import InputError
from hetrlhf.feedback.sources import Source
from hetrlhf.files import atomic, require_unused, write_json
from hetrlhf.models.config import BackboneConfig

if TYPE_CHECKING:
    from hetrlhf.analysis.study import Study
    from hetrlhf.models.backbone import Backbone
    from hetrlhf.models.reward import RewardModel

logger = logging.getLogger(__name__)

DEFAULT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


def compare(
    data: Source,
    backbone: str | Path = DEFAULT_BACKBONE,
    out: str | Path | None = None,
    *,
    attributes: Source | None = None,
    columns: Mapping[str, str] | None = None,
    pooling: Literal["last", "mean"] | None = None,
    precision: Precision = "fp32",
    seed: int = 0,
) -> dict[str, Any]:
    """Find out whether and how annotators disagree, and return the results.

    `out` gets them as `results.json`, with `report.html` and the run folder `best/`. Test rows are neither
    encoded nor used. `attributes` is a table with an `annotator` column; the report shows how each cluster
    is made up by its other columns.
    """
    if out is not None:
        require_unused(out)
    if not 0 <= seed < 2**32:
        raise InputError(f"the seed is a whole number from 0 to 2 ** 32 - 1, not {seed}")
    feedback = read_preferences(data, columns, "compare")
    about = None if attributes is None else read_attributes(attributes, feedback.annotators, columns)
    from hetrlhf.analysis.findings import findings
    from hetrlhf.analysis.report import render_report
    from hetrlhf.analysis.study import run_study
    from hetrlhf.runs.folder import save

    encoder = _frozen_backbone(str(backbone), pooling, precision)
    notes = [*feedback.notes, *(about.notes if about else ())]
    representation = encoder.represent(feedback, notes.append)
    for note in notes:
        logger.info(note)
    study = run_study(representation, feedback, seed)
    results = study.results() | {"data": feedback.source, "backbone": str(backbone), "seed": seed}
    results |= findings(study, about) | {"notes": notes}
    if out is not None:
        with atomic(out) as folder:
            save(_best_model(encoder, study), folder / "best")
            write_json(folder / "results.json", results)
            (folder / "report.html").write_text(render_report(results, study), encoding="utf-8")
    return results


def _frozen_backbone(name: str, pooling: Literal["last", "mean"] | None, precision: Precision) -> "Backbone":
    from hetrlhf.models.backbone import Backbone

    return Backbone(BackboneConfig(name, frozen=1, pooling=pooling)).place(precision)


def _best_model(backbone: "Backbone", study: "Study") -> "RewardModel":
    from hetrlhf.models.reward import RewardModel

    names, clusters = study.feedback.annotators, study.clusters_by_name()
    if study.verdict.best == "pooled":
        model = RewardModel.pooled(backbone, study.best, names)
    elif study.verdict.best == "clustered":
        model = RewardModel.clustered(backbone, study.best, clusters)
    else:
        model = RewardModel.personal(backbone, study.best, names, clusters or None)
    model.summarise(study.representation, study.feedback)
    return model
