"""What a labelling tool's fields and questions mean, since each project names them for itself."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import answers, cells, names
from hetrlhf.feedback.io.tables import Coded, Table, column_name, table_of_records

Reshaped = tuple[Table, dict[str, str]]
"""A table, and `columns` for it."""
_RESPONSES = ("response", "completion", "answer", "output", "generation", "reply", "summary")
_MAIN_QUESTIONS = ("choice", "preference", "overall")
_OWN_COLUMNS = {"id", "data", "meta", "fields", "metadata", "annotator", "annotation_id", "split"}
_OWN_COLUMNS |= {"created_at", "updated_at", "lead_time"}


def with_fields(table: Table, name: str) -> Table:
    """The fields of the objects in a column, in place of the columns that are not ours."""
    fields = table_of_records(
        cells.containers(table, name, table.columns[name], dict), replace(table, columns={})
    ).columns
    kept = (name, "annotations", "meta", "metadata", "split")
    return replace(table, columns={own: table.columns[own] for own in kept if own in table.columns} | fields)


def with_answers(table: Table, people: list[Any], said: list[dict[str, Any]]) -> tuple[Table, list[str]]:
    asked = table_of_records(said, replace(table, columns={})).columns
    # A question may bear the name of the field that it is about.
    asked = {f"{name}_answer" if name in table.columns else name: column for name, column in asked.items()}
    return replace(table, columns=table.columns | asked | {"annotator": people}), list(asked)


def understood(table: Table, questions: list[str], given: Mapping[str, str]) -> Reshaped:
    """Which fields are the prompt and the responses, and which questions judge them."""
    if not len(table):
        return table, {}
    fields = [name for name in table.columns if name not in questions]
    found = {} if given.keys() & {*names.RESPONSES} else names.pair_among(fields)
    sides = [column_name((found | dict(given)).get(side, "")) for side in names.A_OR_B]
    prompt = next((name for name in names.PROMPTS if name in fields), None)
    found |= {"prompt": prompt} if prompt else {}
    if not prompt and all(sides) and {*fields} <= {*sides, *_OWN_COLUMNS}:
        found["prompt"] = "''"
    asked = {name: table.columns[name] for name in questions if not _all_blank(table.columns[name])}
    choices = [name for name in asked if answers.are_choices(asked[name], sides)] if all(sides) else []
    rankings = [name for name in asked if cells.mostly(asked[name], lambda cell: _ranked(cell)[1])]
    if rankings and ("rank" in given or (not choices and "choice" not in given)):
        table = _answered(table, [name := _only(table, rankings, "rank", given)])
        return _as_rankings(table, name), ({"prompt": prompt} if prompt else {})
    if all(sides) or "choice" in given:
        if asked or "choice" in given:
            found["choice"] = _only(table, choices or list(asked), "choice", given)
        judging = [found["choice"]] if asked else questions
    else:
        if "response" not in given:
            if not (response := next((name for name in _RESPONSES if name in fields), None)):
                listed = ", ".join(name for name in fields if name not in _OWN_COLUMNS)
                raise InputError(
                    f"{table.name}: say in `columns` which fields hold the responses, as response_a and "
                    f"response_b or as response (found: {listed:.200})"
                )
            found["response"] = response
        judging = [name for name in asked if cells.looks_numeric(asked[name])]
        thumbs = [name for name in asked if answers.are_thumbs(asked[name])]
        found |= {name: name for name in judging} | ({"label": thumbs[0]} if len(thumbs) == 1 else {})
        judging += thumbs
    return _answered(table, judging), found


def _all_blank(column: Any) -> bool:
    return all(map(cells.is_blank, column))


def _only(table: Table, questions: list[str], ours: str, given: Mapping[str, str]) -> str:
    if ours in given:
        return column_name(given[ours].partition(":")[0])
    main = [name for name in questions if name in _MAIN_QUESTIONS] or questions
    if len(main) > 1:
        options = " or ".join(f"{ours}={name}" for name in main)
        raise InputError(
            f"{table.name}: several questions may hold the judgment; give {options} in `columns`"
        )
    return main[0]


def _answered(table: Table, questions: list[str]) -> Table:
    blank = [
        Coded.of(table.columns[name]).array(cells.is_blank) for name in questions if name in table.columns
    ]
    return table.without(np.all(blank, axis=0), "they hold no answer") if blank else table


def _ranked(answer: Any) -> list[tuple[str, Any]]:
    """Each label with its rank, from labels in order, ranked labels, or a ranker's one list."""
    if isinstance(answer, dict) and len(answer) == 1:
        (answer,) = answer.values()
    if not isinstance(answer, list | dict | np.ndarray):
        raise ValueError(f"must be a ranking, not {answer!r:.60}")
    listed = enumerate(cells.container(answer, list), 1)
    return [(str(e.get("value")), e.get("rank")) if isinstance(e, dict) else (str(e), at) for at, e in listed]


def _as_rankings(table: Table, question: str) -> Table:
    """A label is the name of a field, or the id of an item in a list."""
    ranked = list(cells.convert(table, question, _ranked))
    columns = {name: list(column) for name, column in table.columns.items() if name != question}
    fields = {label: column_name(label) for label in {label for own in ranked for label, _ in own}}
    responses, causes = [], {}
    for row, own in enumerate(ranked):
        items = {} if all(fields[label] in columns for label, _ in own) else _items(columns, row)
        for label, _ in own:
            responses.append(columns[fields[label]][row] if fields[label] in columns else items.get(label))
            if responses[-1] is None:
                causes[row] = f"'{question}' ranks {label!r:.40}, which names no field and no item"
    if causes:
        raise table.bad_rows(causes)
    table = replace(
        table, columns={n: c for n, c in columns.items() if n not in names.RESPONSES}, spread=True
    )
    table = table.take(np.arange(len(table)).repeat(list(map(len, ranked))))
    ranks = [rank for own in ranked for _, rank in own]
    return replace(table, columns=table.columns | {"response": responses, "rank": ranks, question: ranks})


def _items(columns: Mapping[str, list[Any]], row: int) -> dict[str, Any]:
    items = []
    for column in columns.values():
        with suppress(ValueError):
            items += [each for each in cells.container(column[row], list) if isinstance(each, dict)]
    return {str(each.get("id")): each.get("body") or each.get("html") or each.get("title") for each in items}
