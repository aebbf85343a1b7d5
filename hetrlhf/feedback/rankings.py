"""Rows about one response each, gathered into records about several."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.ratings import on_one_axis
from hetrlhf.feedback.records import PADDING, Feedback

MAX_RECORD_CELLS = 200_000_000
_VOTES = (-1, 0, 1)
_NO_PREFERENCE = "nobody prefers one of a prompt's responses to another"

RowError = Callable[[int, str], InputError]


def grouped(rows: Feedback, occasion: np.ndarray, error: RowError) -> Feedback:
    """One record for all of an annotator's rows on a prompt, within a split and an `occasion` [rows].

    In a ranking, a response that comes twice takes its mean rank, or its best if ties are unordered.
    """
    keys = [key for key in (occasion, rows.split, rows.annotator) if key.any()] + [rows.prompt]
    order = np.lexsort(keys)
    begins = np.zeros(len(order), bool)
    for key in (key[order] for key in keys):
        begins[1:] |= key[1:] != key[:-1]
    record = np.empty(len(order), np.int64)
    record[order] = begins.cumsum()
    values, judged = rows.values[:, 0], record * len(rows.responses) + rows.items[:, 0]
    if not np.diff(np.sort(judged, kind="stable")).all():
        _, first, index = np.unique(judged, True, True)
        again = first[index] != np.arange(len(rows))
        if rows.kind == "opinions":
            raise error(int(again.argmax()), "this annotator already has a row for this prompt and response")
        values = (np.bincount(index, values) / np.bincount(index))[index]
        values = np.floor(values) if rows.unordered else values
        order = order[~again[order]]
        rows = rows.noting(f"{again.sum():,} rows repeat a response in a ranking, and are merged with it.")
    starts = np.flatnonzero(np.diff(record[order], prepend=-1))
    sizes = np.diff(starts, append=len(order))
    if len(sizes) * sizes.max() > MAX_RECORD_CELLS:
        cause = f"{len(sizes):,} records of up to {sizes.max():,} responses are over the limit"
        raise error(order[starts[sizes.argmax()]], f"{cause} of {MAX_RECORD_CELLS:,} cells")
    source = np.full((len(sizes), sizes.max()), PADDING)
    source[np.arange(sizes.max()) < sizes[:, None]] = order
    filled = source != PADDING
    records = replace(
        rows.select(order[starts]),
        items=np.where(filled, rows.items[source, 0], PADDING),
        values=np.where(filled, values[source], np.nan),
        rows=np.where(filled, rows.rows[source, 0], PADDING),
    )
    return _with_an_order(records) if records.unordered else records


def implied_rankings(ratings: Feedback) -> Feedback:
    """Each annotator's ranking of the responses that they rated for a prompt. Other feedback is unchanged.

    Two equal votes (1, 0 or -1) say nothing of which response is better; two equal ratings are a tie.
    """
    if ratings.kind != "ratings":
        return ratings
    require_implied_preference(ratings := on_one_axis(ratings))
    levels = np.unique(ratings.values)
    votes = bool(np.isin(levels, _VOTES).all())
    ranks = len(levels) - np.searchsorted(levels, ratings.values).astype(float)
    note = f"Each annotator's '{ratings.axes[0]}' of a prompt's responses is read as a ranking of them."
    rows = replace(ratings, kind="rankings", values=ranks, axes=[], unordered=votes).noting(note)
    return grouped(
        rows, np.zeros(len(rows), int), lambda _, cause: InputError(f"{rows.source}: {cause}")
    ).compact()


def require_implied_preference(ratings: Feedback) -> None:
    """Refuse ratings, on one axis, that set no response above or beside another."""
    cells = np.column_stack([ratings.annotator, ratings.prompt, ratings.values])
    if (sittings := len(np.unique(cells[:, :2], axis=0))) == len(ratings):
        raise InputError(
            f"{ratings.source}: nobody rated two responses to one prompt, so the ratings imply no "
            "preference; only a run that learned from ratings takes single ones"
        )
    if np.isin(ratings.values, _VOTES).all() and len(np.unique(cells, axis=0)) == sittings:
        raise InputError(f"{ratings.source}: {_NO_PREFERENCE}")


def _with_an_order(rankings: Feedback) -> Feedback:
    level = np.nanmin(rankings.values, axis=1) == np.nanmax(rankings.values, axis=1)
    if level.all():
        raise InputError(f"{rankings.source}: {_NO_PREFERENCE}")
    if not level.any():
        return rankings
    return (
        rankings.select(~level).compact().noting(f"Left out {level.sum():,} records that prefer no response.")
    )
