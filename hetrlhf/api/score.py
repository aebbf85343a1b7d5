"""`hetrlhf.score`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetrlhf.api.opening import Precision, Run, open_run, report_reading
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import Feedback
from hetrlhf.feedback.sources import Source
from hetrlhf.files import require_output_file, write_json_lines

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel


def score(
    run: Run,
    data: Source,
    out: str | Path | None = None,
    *,
    alpha: float | None = None,
    interval: float | None = None,
    columns: Mapping[str, str] | None = None,
    precision: Precision = "fp32",
) -> list[dict[str, Any]]:
    """Each row's reward under its own annotator, in input order; also written to `out` as JSON Lines.

    A `response` row gets `reward` (and `axes`, from an axes run). A comparison gets `chosen_reward`,
    `rejected_reward` and the `probability` of the choice made; in a tie, `response_a` stands as chosen.

    With `alpha`, every row gets the members' aggregated reward, whoever its annotator. With `interval`, a
    confidence level, each reward gains its limits: `reward_interval`, or `chosen_` and `rejected_interval`.
    """
    alpha = None if alpha is None else checked_alpha(alpha)
    interval = None if interval is None else checked_level(interval)
    require_output_file(out, data)
    feedback = read_feedback(data, columns, responses_only=True)
    require_kind(feedback, ("comparisons", "demonstrations"), "score")
    model = open_run(run, precision)
    report_reading(model, feedback if alpha is None else replace(feedback, annotators=[], annotator=0 * feedback.annotator))
    fields = _fields(model, feedback, alpha, interval)
    rows = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    if out is not None:
        write_json_lines(out, rows)
    return rows


def _fields(model: "RewardModel", feedback: Feedback) -> dict[str, list[Any]]:
    import torch

    representation = model.backbone.represent(feedback)
    items, member = torch.from_numpy(feedback.items), model.member_of(feedback)
    with torch.no_grad():
        if feedback.kind == "comparisons":
            items = items.where(torch.from_numpy(feedback.values >= 0.5), items.flip(-1))
            chosen, rejected = model.head(representation, items, member[:, None]).T.tolist()
            probability = model.head.win_probability(representation, items, member).tolist()
            return {"chosen_reward": chosen, "rejected_reward": rejected, "probability": probability}
        fields = {"reward": model.head(representation, items[:, 0], member).tolist()}
        if model.member_kind == "axis":
            by_axis = model.head.all_members(representation)[items[:, 0]].tolist()
            fields["axes"] = [dict(zip(model.members, row, strict=True)) for row in by_axis]
        return fields
