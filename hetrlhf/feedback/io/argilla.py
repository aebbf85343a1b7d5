"""Argilla's exports as a row for each user's responses to a record."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import cells
from hetrlhf.feedback.io.questions import Reshaped, understood, with_answers, with_fields
from hetrlhf.feedback.io.tables import Table, table_of_records


def nested(table: Table, given: Mapping[str, str]) -> Reshaped:
    asked = table_of_records(
        cells.containers(table, "responses", table.columns["responses"], dict), replace(table, columns={})
    )
    return _by_user(with_fields(table, "fields"), asked.columns, given)


def version_1(table: Table, given: Mapping[str, str]) -> Reshaped:
    asked = {name: column for name, column in table.columns.items() if f"{name}_suggestion" in table.columns}
    return _by_user(table, asked, given)


def flat(table: Table, given: Mapping[str, str]) -> Reshaped:
    asked = {}
    for name in table.columns:
        if name.endswith(".responses"):
            values, users, status = (
                cells.containers(table, own, table.columns.get(own, [None] * len(table)), list)
                for own in (name, f"{name}.users", f"{name}.status")
            )
            table.refuse(
                np.array([*map(len, values)]) != [*map(len, users)], f"'{name}' needs a user for each"
            )
            asked[name.removesuffix(".responses")] = [
                [{"value": v, "user_id": u, "status": s} for v, u, s in zip_longest(*row)]
                for row in zip(values, users, status, strict=True)
            ]
    return _by_user(table, asked, given)


def _by_user(table: Table, asked: Mapping[str, Any], given: Mapping[str, str]) -> Reshaped:
    by_user: list[dict[Any, dict[str, Any]]] = [{} for _ in range(len(table))]
    for question, column in asked.items():
        for users, responses in zip(by_user, cells.containers(table, question, column, list), strict=True):
            for at, each in enumerate(responses):
                if not isinstance(each, dict) or isinstance(user := each.get("user_id"), list | dict):
                    raise InputError(f"{table.name}: '{question}' must list responses, not {each!r:.60}")
                own = users.setdefault((at,) if user in (None, "None") else user, {})
                if each.get("status") in (None, "submitted"):
                    own[question] = each.get("value")
    rows = np.arange(len(table)).repeat(list(map(len, by_user)))
    fields = {
        name: column for name, column in table.columns.items() if name not in asked and ".resp" not in name
    }
    table = replace(table, columns=fields, spread=True)
    table = table.counting(by_user.count({}), "they hold no judgment").take(rows)
    people = [None if isinstance(user, tuple) else user for user in chain.from_iterable(by_user)]
    said = list(chain.from_iterable(map(dict.values, by_user)))
    table, questions = with_answers(table, people, said)
    unsent = np.array([not own for own in said], bool)
    return understood(table.without(unsent, "they are drafts or were discarded"), questions, given)
