"""`pool`: one opinion for each prompt, and what each annotator's report cost the others."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetrlhf.feedback.opinions import Profiles, as_distributions, profiles, require_unvetoed
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import Feedback, as_written
from hetrlhf.feedback.sources import Source
from hetrlhf.files import require_output_file, write_json_lines


@dataclass(frozen=True)
class Pooled:
    rows: list[dict[str, Any]]
    """For each prompt, in input order: `prompt`, `responses`, `pooled`, and `costs` by annotator."""
    notes: tuple[str, ...]


def pool(
    data: Source, alpha: float, out: str | Path | None = None, *, columns: Mapping[str, str] | None = None
) -> Pooled:
    """Pool each prompt's opinions (Eq 4.3) and price them (Eq I.3).

    Args:
        data: a table with `prompt`, `response`, `annotator` and `probability`.
        alpha: -inf pools by each answer's lowest probability, 0 by geometric mean, 1 by mean, inf by highest.
        out: a JSON Lines file to write the rows to.
        columns: our column names mapped to the table's.
    """
    require_output_file(out, data)
    feedback = read_feedback(data, columns)
    require_kind(feedback, ["opinions"], "pooling")
    feedback = as_distributions(feedback.compact())
    from hetrlhf.functional.divergences import NO_COSTS_AT_INFINITY
    from hetrlhf.functional.numerics import checked_alpha

    alpha = checked_alpha(alpha)
    require_unvetoed(feedback, alpha)

    by_prompt = {prompt: row for batch in profiles(feedback) for prompt, row in _rows(feedback, batch, alpha)}
    rows = [by_prompt[prompt] for prompt in range(len(by_prompt))]
    if math.isinf(alpha):
        feedback = feedback.noting(f"`costs` is null: {NO_COSTS_AT_INFINITY}.")
    if overflowing := sum("log_costs" in row for row in rows):
        feedback = feedback.noting(
            f"{overflowing:,} prompts have a cost too large for a float, written as null; see `log_costs`."
        )
    if out is not None:
        write_json_lines(out, rows)
    return Pooled(rows, feedback.notes)


def _rows(feedback: Feedback, batch: Profiles, alpha: float) -> Iterator[tuple[int, dict[str, Any]]]:
    import torch

    from hetrlhf.convex.vcg import log_vcg_costs
    from hetrlhf.functional.pooling import pool_opinions

    opinions = torch.from_numpy(batch.opinions)
    pooled = pool_opinions(opinions, alpha).tolist()
    log_costs = log_vcg_costs(opinions, alpha) if math.isfinite(alpha) else None
    costs = [] if log_costs is None else log_costs.exp().tolist()
    for index, prompt in enumerate(batch.prompt.tolist()):
        row: dict[str, Any] = {
            "prompt": as_written(feedback.prompts[prompt]),
            "responses": [feedback.responses[item] for item in batch.items[index].tolist()],
            "pooled": pooled[index],
            "costs": None,
        }
        if log_costs is not None:
            names = [feedback.annotators[annotator] for annotator in batch.annotator[index].tolist()]
            row["costs"] = dict(zip(names, costs[index], strict=True))
            if math.inf in costs[index]:
                row["log_costs"] = dict(zip(names, log_costs[index].tolist(), strict=True))
        yield prompt, row
