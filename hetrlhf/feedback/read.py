"""From tables to `Feedback`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import cells, layouts, tldr
from hetrlhf.feedback.io.sources import Source, read_source, source_name
from hetrlhf.feedback.io.tables import Coded, Table, column_name
from hetrlhf.feedback.records import (
    ANONYMOUS,
    PADDING,
    TEST,
    TRAIN,
    UNSPLIT,
    VALIDATION,
    Feedback,
    Kind,
    Prompt,
)

MAX_RECORD_CELLS = 200_000_000
_SAMPLED_IDS = 200
_SPLIT = cells.one_of(
    dict.fromkeys(("train", "training"), TRAIN)
    | dict.fromkeys(("validation", "valid", "val", "dev", "eval", "valid1", "valid2"), VALIDATION)
    | dict.fromkeys(("test", "testing"), TEST),
    "train, validation or test",
)
_CHOICE = cells.one_of({"a": 1.0, "b": 0.0, "tie": 0.5}, "a, b or tie")
_VALUE_COLUMN = {"rankings": "rank", "opinions": "probability"}


def read_feedback(
    source: Source,
    columns: Mapping[str, str] | None = None,
    *,
    axes: Sequence[str] | None = None,
    responses_only: bool = False,
) -> Feedback:
    """Read feedback in any documented layout. Every row is kept, or named in an `InputError`.

    Args:
        source: a file, folder, address, hub name, Dataset, DataFrame, list of rows, or `Feedback`.
        columns: our column names mapped to the table's, such as `{"annotator": "worker_id"}`.
        axes: the rating columns; by default, the numeric columns that are not ids or times.
        responses_only: read each `response` row alone, ignoring ranks, ratings and probabilities, and
            pairs without a `choice` as ties.
    """
    if isinstance(source, Feedback):
        return source
    rows = _Rows(None if axes is None else [column_name(axis) for axis in axes], responses_only)
    with tqdm(desc="Reading", unit=" rows", delay=2, leave=False, disable=None) as progress:
        for table in read_source(source):
            plain = tldr.as_plain_table(table) if tldr.is_tldr(table) else table
            rows.add(layouts.renamed(plain, columns or {}))
            progress.update(len(table))
    feedback = rows.feedback(source_name(source))
    if empty := sum(not response.strip() for response in feedback.responses):
        feedback = feedback.noting(f"{empty:,} distinct responses are empty; they are read as empty text.")
    if feedback.annotators and (anonymous := (feedback.annotator == ANONYMOUS).sum()):
        feedback = feedback.noting(f"{anonymous:,} rows name no annotator; they stand for the population.")
    for column in feedback.unread:
        feedback = feedback.noting(f"The '{column}' column is not used: every response counts alike.")
    if feedback.axes:
        feedback = feedback.noting(f"Rated axes: {', '.join(feedback.axes)}.")
    return rows.grouped(feedback) if feedback.kind in _VALUE_COLUMN else feedback


def require_kind(feedback: Feedback, kinds: Sequence[Kind], purpose: str) -> None:
    """Refuse feedback of a kind that `purpose` cannot use, naming the columns that it needs."""
    needs = {
        "comparisons": "comparisons (columns chosen, rejected; or response_a, response_b, choice)",
        "rankings": "rankings (response, rank)",
        "ratings": "ratings (response, and a numeric column per axis)",
        "opinions": "opinions (response, probability)",
        "demonstrations": "responses (response)",
        "prompts": "prompts",
    }
    if feedback.kind not in kinds:
        wanted = " or ".join(needs[kind] for kind in kinds)
        raise InputError(f"{feedback.source}: {purpose} needs {wanted}, but the table holds {feedback.kind}")


class _Rows:
    """Gathers chunks as numbers, so that each distinct text is held once."""

    def __init__(self, axes: list[str] | None, responses_only: bool) -> None:
        self.axes, self.responses_only = axes, responses_only
        self.kind: Kind | None = None
        self.prompts: dict[Prompt, int] = defaultdict(count().__next__)
        self.items: dict[tuple[int, str], int] = defaultdict(count().__next__)
        self.annotators: dict[str | None, int] = defaultdict(count().__next__, {None: ANONYMOUS})
        self.arrays: dict[str, list[np.ndarray]] = defaultdict(list)
        self.values: list[dict[str, np.ndarray]] = []
        self.places: list[Table] = []
        self.unread: set[str] = set()
        self.spare: dict[str, frozenset[str]] = {}

    def add(self, table: Table) -> None:
        kind, response_columns = layouts.layout_of(table, self.responses_only)
        if self.kind not in (None, kind):
            raise table.error(
                0, f"these rows hold {kind}, but those of {self.places[0].name} hold {self.kind}"
            )
        self.kind = kind
        if kind == "demonstrations":
            self.unread |= table.columns.keys() & _VALUE_COLUMN.values()
        prompts, responses = _texts(table, response_columns)
        prompt = prompts.array(self.prompts.__getitem__)
        names = _optional(table, "annotator", cells.identifier, None)
        annotator = names.array(self.annotators.__getitem__)
        if "annotator" not in table.columns:
            for name in table.columns.keys() - {"prompt", "choice", "split", *response_columns}:
                self.spare.setdefault(name, _first_ids(table.columns[name]))
        if (nameless := annotator == ANONYMOUS).any():
            if kind in _VALUE_COLUMN:
                raise table.error(int(nameless.argmax()), "'annotator' is missing")
            blank = np.all([nameless, *(side.array(len) == 0 for side in responses)], axis=0)
            if "annotator" in table.columns and responses and blank.any():
                cause = "no annotator and no response: remove totals and rows of units"
                raise table.error(int(blank.argmax()), cause)
        self.arrays["prompt"].append(prompt)
        self.arrays["items"].append(self._items(prompt, responses))
        self.arrays["annotator"].append(annotator)
        self.arrays["split"].append(_optional(table, "split", _SPLIT, UNSPLIT).array().astype(np.int8))
        self.arrays["sided"].append(np.full(len(table), response_columns == layouts.A_OR_B))
        self.values.append(self._values(table, kind, response_columns))
        self.places.append(replace(table, columns={}))

    def _items(self, prompt: np.ndarray, responses: list[Coded]) -> np.ndarray:
        """[rows, sides]. Items are numbered as they come row by row, however the file was cut into chunks."""
        texts: list[str] = []
        text = np.empty((len(prompt), len(responses)), np.int64)
        for at, side in enumerate(responses):
            text[:, at] = side.codes + len(texts)
            texts += side.values
        keys, first, index = np.unique(prompt[:, None] * len(texts) + text, True, True)
        order, items = first.argsort(), np.empty_like(keys)
        parts = (divmod(key, len(texts)) for key in keys[order].tolist())
        items[order] = [self.items[own, texts[at]] for own, at in parts]
        return items[index].reshape(text.shape)

    def _values(self, table: Table, kind: Kind, response_columns: tuple[str, ...]) -> dict[str, np.ndarray]:
        if response_columns == layouts.A_OR_B:
            return {"win": _optional(table, "choice", _CHOICE, 0.5).array()}
        if kind == "comparisons":
            return {"win": np.ones(len(table))}
        if kind in _VALUE_COLUMN:
            return {"value": cells.numbers(table, _VALUE_COLUMN[kind], required=True)}
        if kind == "prompts" or self.responses_only:
            return {}
        for axis in self.axes or ():
            if axis not in table.columns:
                raise layouts.missing_column(table, axis)
        axes = self.axes or layouts.axes_of(table)
        return {axis: cells.numbers(table, axis, required=False) for axis in axes}

    def feedback(self, source: str) -> Feedback:
        """One record a row."""
        if self.kind is None:
            raise InputError(f"{source} is empty: it has no rows")
        arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in self.arrays.items()}
        names = list(dict.fromkeys(name for chunk in self.values for name in chunk))
        values = np.full((len(arrays["prompt"]), len(names)), np.nan)
        start = 0
        for place, chunk in zip(self.places, self.values, strict=True):
            for name, column in chunk.items():
                values[start : start + len(place), names.index(name)] = column
            start += len(place)
        rated = self.kind == "demonstrations" and bool(names)
        return Feedback(
            kind="ratings" if rated else self.kind,
            prompts=list(self.prompts),
            responses=[response for _, response in self.items],
            item_prompt=np.array([prompt for prompt, _ in self.items], np.int64),
            annotators=[name for name in self.annotators if name is not None],
            values=values,
            rows=np.broadcast_to(np.arange(len(values))[:, None], arrays["items"].shape),
            axes=names if rated else [],
            unread=tuple(sorted(self.unread)),
            spare=self.spare,
            source=source,
            **arrays,
        )

    def grouped(self, rows: Feedback) -> Feedback:
        """One record for all of an annotator's rows on a prompt, within a split."""
        label = (rows.prompt * len(rows.annotators) + rows.annotator) * 4 + rows.split - UNSPLIT
        order = np.argsort(label, kind="stable")
        starts = np.flatnonzero(np.diff(label[order], prepend=-1))
        sizes = np.diff(starts, append=len(order))
        if len(sizes) * sizes.max() > MAX_RECORD_CELLS:
            cause = f"{len(sizes):,} records of up to {sizes.max():,} responses are over the limit"
            raise self._error(order[starts[sizes.argmax()]], f"{cause} of {MAX_RECORD_CELLS:,} cells")
        source_rows = np.full((len(sizes), sizes.max()), PADDING)
        source_rows[np.arange(sizes.max()) < sizes[:, None]] = order
        filled = source_rows != PADDING
        items = np.where(filled, rows.items[source_rows, 0], PADDING)
        by_item = np.argsort(items, axis=1, kind="stable")
        ordered = np.take_along_axis(items, by_item, axis=1)
        repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != PADDING)
        if repeated.any():
            row = np.take_along_axis(source_rows, by_item, axis=1)[:, 1:][repeated].min()
            raise self._error(row, "this annotator already has a row for this prompt and response")
        values = np.where(filled, rows.values[source_rows, 0], np.nan)
        return replace(rows.select(order[starts]), items=items, values=values, rows=source_rows)

    def _error(self, row: int, cause: str) -> InputError:
        for place in self.places:
            if row < len(place):
                break
            row -= len(place)
        return place.error(row, cause)


def _first_ids(column: Any) -> frozenset[str]:
    sample = (cell for cell in islice(column, _SAMPLED_IDS) if isinstance(cell, str | int))
    return frozenset(str(cell).strip() for cell in sample)


def _optional(table: Table, column: str, parse: Any, default: Any) -> Coded:
    if column in table.columns:
        return cells.convert(table, column, parse)
    return Coded([default], np.zeros(len(table), np.int64))


def _texts(table: Table, response_columns: tuple[str, ...]) -> tuple[Coded, list[Coded]]:
    """Each row's prompt, and its responses column by column."""
    prompts = _optional(table, "prompt", cells.text_or_messages, None)
    responses = [cells.convert(table, column, cells.text_or_messages) for column in response_columns]
    if "prompt" in table.columns and all(set(map(type, side.values)) == {str} for side in responses):
        return prompts, responses
    rows = []
    for row, (prompt, *sides) in enumerate(zip(prompts, *responses, strict=True)):
        turns = []
        for column, side in zip(response_columns, sides, strict=True):
            try:
                turns.append(cells.split_turn(prompt, side))
            except ValueError as error:
                raise table.error(row, f"'{column}' {error}") from None
        contexts, replies = zip(*turns, strict=True)
        if len(set(contexts)) > 1:
            raise table.error(row, "the two conversations differ before their last message")
        rows.append((contexts[0], *replies))
    prompts, *responses = map(Coded.of, zip(*rows, strict=True))
    return prompts, responses
