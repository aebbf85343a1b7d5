"""From a table in any layout to one with our columns, and which kind of feedback those hold."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import answers, cells, names, paths, tldr
from hetrlhf.feedback.io.names import A_OR_B, CHOSEN_REJECTED, MAIN_AXES, NOT_AN_AXIS, OURS, RESPONSE
from hetrlhf.feedback.io.published import LAYOUTS, Layout
from hetrlhf.feedback.io.tables import Coded, Table, column_name, missing_column
from hetrlhf.feedback.records import Kind

_OURS = Layout("a plain table", "")
_CHOICES = ("winner", "preference", "preferred", "preference_strength", "verdict", "label")
VERDICTS = ("label", "rating")
"""Columns that say whether a response was liked, if they hold only thumbs."""


def as_plain(table: Table, columns: Mapping[str, str], wanted: Collection[str], judged: bool) -> Table:
    """Apply the layout that the table has, and over it `columns`, which maps our names to the table's.

    `wanted` names other columns to keep. Unless `judged`, the table need not say who won.
    """
    if not len(table):
        return table
    table = tldr.as_plain_table(table) if tldr.is_tldr(table) else table
    given = {column_name(ours): str(theirs) for ours, theirs in columns.items()}
    layout = next((each for each in LAYOUTS if each.fits(table.columns.keys() | given.keys())), _OURS)
    table, found = layout.reshape(table, given) if layout.reshape else (table, {})
    if not len(table):
        return table
    own = table.columns.keys() & names.PLAIN
    known = {ours: theirs for ours, theirs in paths.present(table, layout.columns).items() if ours not in own}
    found |= _plainly_ours(table, known | found | given, judged)
    for ours in given.keys() - {*OURS}:
        _require_an_axis(table, known | found | given, ours)
    # A rating that the user has renamed is not read twice.
    specs = {o: t for o, t in (known | found).items() if o in OURS or t not in given.values()} | given
    kept = ({*names.PLAIN, *wanted} if layout.closed else {*table.columns}) - specs.keys()
    table = paths.mapped(table, {ours: theirs for ours, theirs in specs.items() if theirs}, kept)
    renames = {ours: f"__{ours}" for ours in names.ON_REQUEST if ours in specs}
    renames |= {"completion": "response"} if "response" not in table.columns else {}
    table = replace(table, columns={renames.get(name, name): each for name, each in table.columns.items()})
    if read_as := [f"{ours}={theirs}" for ours, theirs in found.items() if ours not in (theirs, *given)]:
        table = table.noting(f"Recognised {layout.name}, with {', '.join(read_as)}.")
    elif layout is not _OURS:
        table = table.noting(f"Recognised {layout.name}.")
    return _with_answers(table, specs, judged)


def _plainly_ours(table: Table, specs: Mapping[str, str], judged: bool) -> dict[str, str]:
    """Common names for the two responses and the choice between them."""
    present = table.columns.keys() | specs.keys()
    found = {} if present & {*names.RESPONSES} else names.pair_among(table.columns)
    if (found or present >= {*A_OR_B}) and present.isdisjoint(("choice", *CHOSEN_REJECTED)):
        choices = [name for name in _CHOICES if name in table.columns]
        in_words = [
            name for name in choices if answers.are_choices(table.columns[name], list(found.values()))
        ]
        if len(only := in_words or (choices if judged else [])) == 1:
            found["choice"] = only[0]
    return found


def _require_an_axis(table: Table, specs: Mapping[str, str], ours: str) -> None:
    """A column of ratings may take any name that is not a slip for one of ours."""
    theirs = column_name(specs[ours])
    if not theirs and ours in table.columns:
        return
    column = table.columns.get(theirs)
    if column is None:
        rated = bool(paths.present(table, {ours: specs[ours]}))
    else:
        rated = cells.looks_numeric(column) or answers.are_thumbs(column) or not any(column)
    named = not any(map(NOT_AN_AXIS.fullmatch, (ours, theirs))) and not difflib.get_close_matches(
        ours, OURS, 1, 0.75
    )
    if not (rated and named and {"response", "completion"} & {*table.columns, *specs}):
        nearest = difflib.get_close_matches(ours, OURS, 1, cutoff=0)[0]
        hint = f"did you mean {theirs}={ours}?" if theirs in OURS else f"the nearest is '{nearest}'"
        raise InputError(f"columns: '{ours}' is not one of our names; {hint} (ours: {', '.join(OURS)})")


def _with_answers(table: Table, specs: Mapping[str, str], judged: bool) -> Table:
    """Choices and thumbs as numbers. If rows must be `judged`, unanswered questions are left out."""
    if judged and table.columns.keys() >= {*A_OR_B, "choice"}:
        unanswered = Coded.of(table.columns["choice"]).array(cells.is_blank).astype(bool)
        table = table.without(unanswered, "their question was not answered")
    columns = dict(table.columns)
    if columns.keys() >= {*A_OR_B, "choice"}:
        sides = [column_name(specs.get(side, side)) for side in A_OR_B]
        columns["choice"] = answers.shares(table, specs.get("choice", "choice"), sides)
    elif "response" in columns:
        for name in {*VERDICTS, *specs} - {*OURS}:
            if name in columns and answers.are_thumbs(columns[name]):
                columns[name] = cells.convert(table, name, answers.thumb).array()
                table = table.noting(f"Recognised thumbs in '{name}', and read them as ratings of 1 and 0.")
        if "__picked" in columns:
            columns["__picked"] = cells.convert(table, "__picked", answers.thumb).array()
    return replace(table, columns=columns)


def layout_of(table: Table, responses_only: bool) -> tuple[Kind, tuple[str, ...]]:
    """The kind of feedback and the columns that hold responses. Ratings count as demonstrations here."""
    present = table.columns.keys()
    by_whom = [] if table.spread or "__conversation" in present else ["annotator"]
    kind: Kind
    responses: tuple[str, ...]
    if present & set(CHOSEN_REJECTED) and not present >= {*A_OR_B, "choice"}:
        kind, responses, needed = "comparisons", CHOSEN_REJECTED, []
    elif present & set(A_OR_B):
        kind, responses, needed = "comparisons", A_OR_B, [] if responses_only else ["choice"]
    elif not responses_only and ("rank" in present or is_choice_of_one(table)):
        kind, responses, needed = "rankings", RESPONSE, by_whom
    elif "probability" in present and not responses_only:
        kind, responses, needed = "opinions", RESPONSE, ["annotator"]
    elif "response" in present:
        kind, responses, needed = "demonstrations", RESPONSE, []
    else:
        kind, responses, needed = "prompts", (), ["prompt"]
    for name in (*responses, *needed):
        if name not in present:
            raise missing_column(table, name)
    return kind, responses


def is_choice_of_one(table: Table) -> bool:
    """Beside ranks or PRISM's scores, `picked` only says how a conversation went on."""
    return "__picked" in table.columns and table.columns.keys().isdisjoint(("rank", "score", *VERDICTS))


def axes_of(table: Table) -> list[str]:
    """The numeric columns that are not ids or times."""
    return [
        name
        for name, column in table.columns.items()
        if not NOT_AN_AXIS.fullmatch(name) and cells.looks_numeric(column)
    ]


def verdicts(table: Table) -> dict[str, np.ndarray]:
    """What says how much each response was liked, if anything: its name, and numbers [rows]."""
    if "__picked" in table.columns:
        return {"picked": table.columns["__picked"]}
    for name in MAIN_AXES:
        if name in table.columns and cells.looks_numeric(column := table.columns[name]):
            return {
                name: column
                if isinstance(column, np.ndarray)
                else Coded.of(column).array(cells.number_or_nan)
            }
    return {}
