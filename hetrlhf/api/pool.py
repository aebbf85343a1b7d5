"""`pool`: one opinion for each prompt, and what each annotator's report cost the others."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.opinions import as_distributions, pooled_shares, profiles
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import Feedback, as_written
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
    written = np.fromiter(map(as_written, feedback.responses), object)
    items = _by_prompt(feedback.item_prompt, written, pooled_shares(feedback, alpha))
    rows: list[dict[str, Any]] = [
        {"prompt": as_written(feedback.prompts[prompt]), "responses": texts, "pooled": shares, "costs": None}
        for prompt, texts, shares in items
    ]
    if math.isinf(alpha):
        feedback = feedback.noting(f"`costs` is null: {NO_COSTS_AT_INFINITY}.")
    elif unpriced := _add_costs(rows, feedback, alpha):
        feedback = feedback.noting(
            f"{unpriced:,} opinions have a null cost: a cost makes honesty the best report only among "
            "annotators who list the same responses."
        )
    if overflowing := sum("log_costs" in row for row in rows):
        feedback = feedback.noting(
            f"{overflowing:,} prompts have a cost too large for a float, written as null; see `log_costs`."
        )
    if out is not None:
        write_json_lines(out, rows)
    return Pooled(rows, feedback.notes)


def _add_costs(rows: list[dict[str, Any]], feedback: Feedback, alpha: float) -> int:
    """Returns the number of opinions that are in no panel, and so have no cost."""
    import torch

    from hetrlhf.convex.vcg import log_vcg_costs

    log_costs = np.full(len(feedback), np.nan)
    for batch in profiles(feedback):
        log_costs[batch.records] = log_vcg_costs(torch.from_numpy(batch.opinions), alpha).numpy()
    costs = torch.from_numpy(log_costs).exp().numpy()
    overflowing = np.isin(feedback.prompt, feedback.prompt[costs == np.inf])
    names, unpriced = np.array(feedback.annotators, object)[feedback.annotator], np.isnan(log_costs)
    for field, values, wanted in (("costs", costs, slice(None)), ("log_costs", log_costs, overflowing)):
        known = np.where(unpriced[wanted], np.array(None), values[wanted])
        for prompt, annotators, own in _by_prompt(feedback.prompt[wanted], names[wanted], known):
            rows[prompt][field] = dict(zip(annotators, own, strict=True))
    return int(unpriced.sum())


def _by_prompt(prompt: np.ndarray, left: np.ndarray, right: np.ndarray) -> Iterator[tuple[int, list, list]]:
    """Each value of `prompt` [n], ascending, with its entries of two columns [n]."""
    order, counts = np.argsort(prompt, kind="stable"), np.bincount(prompt)
    lefts, rights = left[order].tolist(), right[order].tolist()
    for number, (start, end) in enumerate(pairwise([0, *counts.cumsum().tolist()])):
        if end > start:
            yield number, lefts[start:end], rights[start:end]
