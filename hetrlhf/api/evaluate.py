"""`hetrlhf.evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hetrlhf.api.opening import Precision, Run, open_run, report_reading
from hetrlhf.errors import InputError
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import SPLIT_NAMES, Feedback
from hetrlhf.feedback.sources import Source
from hetrlhf.files import require_output_file, write_json
from hetrlhf.runs.manifest import read_manifest


def evaluate(
    run: Run,
    data: Source,
    out: str | Path | None = None,
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    precision: Precision = "fp32",
) -> dict[str, Any]:
    """A reward run's metrics on feedback; also written to `out` as JSON.

    `split` is train, validation, test or all. By default it is the test rows if there are any, the
    validation rows if there are train rows beside them, and otherwise all.
    """
    require_output_file(out, data)
    about = read_manifest(run) if isinstance(run, str | Path) else vars(run)
    axes = about.get("members") if about.get("member_kind") == "axis" else None
    feedback = read_feedback(data, columns, axes=axes)
    require_kind(
        feedback, ("comparisons", "rankings", *(("ratings",) if axes else ())), "evaluating this run"
    )
    split, feedback = _rows_of(feedback, split)
    if not len(feedback.pairs()):
        raise InputError(f"{feedback.source}: every ranking has a single response, so none can be judged")
    model = open_run(run, precision)
    from hetrlhf.metrics.measure import measure, metric_for

    unseen = report_reading(model, feedback)
    metric = metric_for(feedback)
    measure(metric, model.head, model.backbone.represent(feedback), feedback, model.member_lookup(feedback))
    metrics = {"split": split, "unseen_annotator_rows": unseen} | metric.compute()
    if out is not None:
        write_json(out, metrics)
    return metrics


def _rows_of(feedback: Feedback, split: str | None) -> tuple[str, Feedback]:
    masks = {name: mask for code, name in SPLIT_NAMES.items() if (mask := feedback.split == code).any()}
    if split is None:
        split = "test" if "test" in masks else "validation" if len(masks) == 2 else "all"
    if split == "all":
        return split, feedback
    if split not in masks:
        raise InputError(f"{feedback.source}: it has no {split} rows")
    if others := int((~masks[split]).sum()):
        feedback = feedback.noting(f"Using the {split} rows; {others:,} other records are left out.")
    return split, feedback.select(masks[split]).compact()
