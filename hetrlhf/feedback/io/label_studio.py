"""Label Studio's exports as a row for each annotation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hetrlhf.feedback.io import answers, cells, names, paths
from hetrlhf.feedback.io.questions import Reshaped, understood, with_answers, with_fields
from hetrlhf.feedback.io.tables import Coded, Table

_CONTROLS = ("selected", "choices", "rating", "number", "ranker")


def nested(table: Table, given: Mapping[str, str]) -> Reshaped:
    table = with_fields(table, "data")
    own = {name: (name,) for name in table.columns if name != "annotations"}
    table = paths.followed(table, own | {"__annotation": ("annotations", paths.EACH)})
    made = cells.containers(table, "annotations", table.columns.pop("__annotation"), dict)
    cancelled = np.array([bool(each.get("was_cancelled")) for each in made], bool)
    people = [each.get("completed_by") for each in made]
    people = [each.get("id", each.get("email")) if isinstance(each, dict) else each for each in people]
    results = cells.containers(table, "result", [each.get("result") for each in made], list)
    said = list(cells.converted(table, "result", Coded.of(results), _results))
    table, questions = with_answers(table, people, said)
    return understood(table.without(cancelled, "they were cancelled"), questions, given)


def flat(table: Table, given: Mapping[str, str]) -> Reshaped:
    """CSV and JSON-MIN: an answer is a choice's own text, or a list of the control's values."""
    columns, questions = dict(table.columns), []
    responses = {*names.RESPONSES, *names.pair_among(columns).values()}  # these too may say yes or no
    for name, column in table.columns.items():
        if cells.mostly(column, lambda cell: _flat_answer(cell, strict=True)):
            columns[name] = cells.convert(table, name, _flat_answer)
        elif name in responses or not (answers.are_choices(column) or answers.are_thumbs(column)):
            continue
        questions.append(name)
    return understood(replace(table, columns=columns), questions, given)


def _results(results: list[Any]) -> dict[str, Any]:
    try:
        return {
            each.get("from_name") or each["type"]: _answer(each["value"])
            for each in results
            if "value" in each
        }
    except (TypeError, KeyError, AttributeError):
        raise ValueError(f"must list Label Studio's results, not {results!r:.60}") from None


def _answer(value: dict[str, Any]) -> Any:
    """Of the controls that can judge a response. Free text and regions give None."""
    for control in _CONTROLS:
        if (answer := value.get(control)) is not None:
            if control == "choices":
                return ", ".join(answer) or None
            return None if answer == "none" else answer
    return None


def _flat_answer(cell: Any, strict: bool = False) -> Any:
    listed = cells.container(cell, list)
    value = listed[0] if listed and isinstance(listed[0], dict) else {}
    if strict and value.keys().isdisjoint(_CONTROLS):
        raise ValueError("is no answer")
    return _answer(value)
