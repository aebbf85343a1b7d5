"""A table of what is known about annotators, and how each cluster is made up by it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import cells
from hetrlhf.feedback.io.formats import whole_rows
from hetrlhf.feedback.io.sources import Source, read_source, source_name
from hetrlhf.feedback.io.tables import Table, column_name, missing_column

_MOST_VALUES = 8
_ID_COLUMNS = ("annotator", "user_id", "annotator_id", "evaluator", "judge")
_UNKNOWN, _OTHER = "(not given)", "(other)"


@dataclass(frozen=True)
class Attributes:
    columns: dict[str, list[str | None]]  # each is [annotators]
    notes: list[str]


def read_attributes(
    source: Source, annotators: list[str], columns: Mapping[str, str] | None = None
) -> Attributes:
    """`columns` is the feedback's renaming; its name for `annotator` is accepted here too."""
    rows: dict[str, dict[str, str | None]] = {}
    alias = column_name((columns or {}).get("annotator", "annotator"))
    for table in map(_flattened, whole_rows(read_source(source))):
        id_column = next((name for name in (alias, *_ID_COLUMNS) if name in table.columns), None)
        if id_column is None:
            raise missing_column(table, "annotator")
        values = {name: cells.convert(table, name, _label) for name in table.columns if name != id_column}
        for row, name in enumerate(cells.convert(table, id_column, cells.identifier)):
            if name is None or name in rows:
                raise table.error(
                    row, f"'{id_column}' " + ("is missing" if name is None else f"repeats {name!r}")
                )
            rows[name] = {column: labels[row] for column, labels in values.items()}
    matched = len(rows.keys() & set(annotators))
    if not matched:
        raise InputError(f"{source_name(source)}: none of its ids is an annotator of the feedback")
    names = dict.fromkeys(column for row in rows.values() for column in row)
    note = f"Attributes cover {matched:,} of {len(annotators):,} annotators"
    note += f"; {len(rows) - matched:,} rows match none." if len(rows) > matched else "."
    return Attributes(
        {column: [rows.get(name, {}).get(column) for name in annotators] for column in names}, [note]
    )


def make_up(attributes: Attributes, cluster: list[int]) -> dict[str, dict[str, list[int]]]:
    """For each attribute and each of its values, how many of every cluster have it."""
    tables = {}
    for column, values in attributes.columns.items():
        labels, order = _few_labels(values)
        counts = Counter(zip(labels, cluster, strict=True))
        tables[column] = {label: [counts[label, each] for each in range(max(cluster) + 1)] for label in order}
    return tables


def _flattened(table: Table) -> Table:
    """Each field of a column of objects as a column, as in PRISM's survey."""
    columns: dict[str, Any] = {}
    for name, column in table.columns.items():
        if any(isinstance(cell, dict) for cell in column):
            objects = cells.containers(table, name, column, dict)
            keys = dict.fromkeys(key for each in objects for key in each)
            columns |= {f"{name}.{key}": [each.get(key) for each in objects] for key in keys}
        else:
            columns[name] = column
    return replace(table, columns=columns)


def _label(cell: Any) -> str | None:
    if isinstance(cell, list):
        return ", ".join(map(str, cell)) or None
    return cells.identifier(str(cell).lower() if isinstance(cell, bool) else cell)


def _few_labels(values: list[str | None]) -> tuple[list[str], list[str]]:
    """Each value's label, and the labels in order. Numbers become quartiles, and rare values one label."""
    common = Counter(value for value in values if value is not None)
    label_of, order = {value: value for value in common}, sorted(common)
    if len(common) > _MOST_VALUES:
        try:
            numbers = {value: cells.number(value) for value in common}
            edges = np.unique(
                np.nanquantile([numbers[value] for value in common.elements()], [0.25, 0.5, 0.75])
            )
            order = [f"up to {edges[0]:g}", *(f"over {a:g}, up to {b:g}" for a, b in pairwise(edges))]
            order.append(f"over {edges[-1]:g}")
            known = {value: number for value, number in numbers.items() if not np.isnan(number)}
            label_of = {value: order[np.searchsorted(edges, number)] for value, number in known.items()}
        except ValueError:
            order = [*(value for value, _ in common.most_common(_MOST_VALUES - 1)), _OTHER]
            label_of = {value: value if value in order else _OTHER for value in common}
    labels = [_UNKNOWN if value is None else label_of.get(value, _UNKNOWN) for value in values]
    return labels, order + [_UNKNOWN] * (_UNKNOWN in labels)
