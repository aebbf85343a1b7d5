"""Tables that mix comparisons, rankings and ratings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hetrlhf.feedback.io import cells
from hetrlhf.feedback.io.names import A_OR_B, CHOSEN_REJECTED, MAIN_AXES, RESPONSE
from hetrlhf.feedback.io.tables import Coded, Table, column_name
from hetrlhf.feedback.records import PADDING, Feedback

# What marks a row of each layout, the first that fits; and the further columns that are its own.
_LAYOUTS = (
    ((*A_OR_B, "choice"), ()),
    (CHOSEN_REJECTED, ()),
    (A_OR_B, ("choice",)),
    ((*RESPONSE, "rank"), ()),
    (RESPONSE, ()),
)


def by_layout(
    table: Table, columns: Mapping[str, str], judged: bool
) -> Iterator[tuple[Table, Mapping[str, str]]]:
    """A table's rows of each layout, with the `columns` that bear on them. Most tables have one layout.

    Unless the rows are `judged`, their ranks are not read.
    """
    given = {column_name(ours): column_name(theirs) for ours, theirs in columns.items()}
    names = {ours: given.get(ours, ours) for marks, own in _LAYOUTS for ours in (*marks, *own)}
    names = {
        ours: theirs
        for ours, theirs in names.items()
        if theirs in table.columns and (judged or ours != "rank")
    }
    fitting = [(marks, own) for marks, own in _LAYOUTS if names.keys() >= {*marks}]
    rated = not table.columns.keys().isdisjoint(given.get(name, name) for name in MAIN_AXES)
    if len({marks[0] for marks, _ in fitting}) < 2 and not (rated and "rank" in names):
        yield table, columns
        return
    filled = {
        ours: ~Coded.of(table.columns[theirs]).array(cells.is_blank).astype(bool)
        for ours, theirs in names.items()
    }
    layout = np.select(
        [np.all([filled[name] for name in marks], 0) for marks, _ in fitting], range(len(fitting)), -1
    )
    if (layout <= 0).all():
        yield table, columns
        return
    # A row that fits none is judged as the commonest kind, whose errors name what it lacks.
    layout[layout < 0] = np.bincount(layout[layout >= 0]).argmax()
    for at in np.unique(layout):
        own, part = {*fitting[at][0], *fitting[at][1]}, table.select(layout == at)
        if at != layout.min():
            part = replace(part, notes=(), left_out=type(part.left_out)())
        foreign = {theirs for ours, theirs in names.items() if ours not in own} - {
            names.get(ours) for ours in own
        }
        usable = {
            ours: theirs
            for ours, theirs in columns.items()
            if column_name(ours) in own
            or (column_name(ours) not in names and ("response" in own or column_name(ours) not in MAIN_AXES))
        }
        yield replace(part, columns={n: c for n, c in part.columns.items() if n not in foreign}), usable


def mixed(comparisons: Feedback, singles: Feedback) -> Feedback:
    """One table, in the order of the rows. The two have the same texts and annotators."""
    if not len(singles):
        return comparisons.select(comparisons.rows.min(axis=1).argsort(kind="stable"))

    def padded(own: np.ndarray, before: int, after: int, filling: float) -> np.ndarray:
        return np.pad(own, ((0, 0), (before, after)), constant_values=filling)

    sides: dict[str, Any] = {
        name: padded(getattr(singles, name), 0, 1, PADDING) for name in ("items", "rows")
    }
    lone = replace(singles, kind="mixed", values=padded(singles.values, 0, 1, np.nan), **sides)
    both = lone.joined(replace(comparisons, values=padded(comparisons.values, len(singles.axes), 0, np.nan)))
    return both.select(both.rows[:, 0].argsort(kind="stable"))
