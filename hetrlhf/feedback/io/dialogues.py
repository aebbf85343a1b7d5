"""Each row's prompt and responses, from texts, transcripts and conversations."""

from itertools import chain
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import numpy as np

from hetrlhf.feedback.io import cells, chats
from hetrlhf.feedback.io.names import PROMPTS
from hetrlhf.feedback.io.tables import Coded, Table, missing_column
from hetrlhf.feedback.messages import TOOLS, Messages, Prompt, Structured, as_messages

_NO_PROMPT = "is plain text, so the table needs a 'prompt' column"


def texts(table: Table, columns: tuple[str, ...]) -> tuple[Coded, list[Coded], list[str]]:
    """Each row's prompt, its responses column by column, and notes on how they were read."""
    (prompts, *responses), notes = _twins(table, columns) or _any_texts(table, columns)
    if "system" in table.columns and not cells.looks_numeric(Coded.of(table.columns["system"]).values):
        prompts = _each_pair(prompts, cells.convert(table, "system", _system), _with_system)
        notes.append("The 'system' column is read as each row's system message.")
    if "tools" in table.columns and any(map(_lists_objects, Coded.of(table.columns["tools"]).values)):
        prompts = _each_pair(prompts, cells.convert(table, "tools", chats.tools), _with_tools)
    return prompts, responses, notes


def as_turns(prompt: Prompt) -> Messages:
    return (("user", prompt),) if isinstance(prompt, str) else prompt


def _twins(table: Table, columns: tuple[str, ...]) -> tuple[list[Coded], list[str]] | None:
    """The usual battle, in which two whole conversations part at the reply that is judged."""
    if len(columns) != 2 or "prompt" in table.columns:
        return None
    found = chats.twins(*(table.columns[name] for name in columns))
    if not found or (np.array(list(map(len, found[0]))) + 1 > 2 * _turns(table)).any():
        return None
    return [Coded(column, np.arange(len(table))) for column in found], []


def _any_texts(table: Table, columns: tuple[str, ...]) -> tuple[list[Coded], list[str]]:
    prompts = Coded.constant(None, len(table))
    if "prompt" in table.columns:
        prompts = chats.with_marked_turns(chats.column(table, "prompt"))
    responses, notes = [chats.column(table, name) for name in columns], []
    plain = all(set(map(type, side.values)) == {str} for side in responses)
    if plain and "prompt" not in table.columns:
        # Replies may begin alike by chance, while the prompt sits in a column of another name.
        if not table.columns.keys().isdisjoint(PROMPTS) and not chats.transcript(responses[0][0]):
            raise missing_column(table, "prompt")
        notes.append("There is no 'prompt' column, so the prompt is what comes before the replies.")
    return _parted(table, columns, prompts, responses) if notes or not plain else [prompts, *responses], notes


def _turns(table: Table) -> np.ndarray:
    """The reply that each row judges, counted from 1; infinite for the last."""
    if "__turn" not in table.columns:
        return np.full(len(table), np.inf)
    turns = cells.numbers(table, "__turn", required=False)
    return np.where(np.isnan(turns), np.inf, turns)


def _parted(table: Table, columns: tuple[str, ...], prompts: Coded, responses: list[Coded]) -> list[Coded]:
    turns = _turns(table).tolist() if "__turn" in table.columns and len(columns) > 1 else [None] * len(table)
    if (usual := _last_replies(list(prompts), list(map(list, responses)), turns)) is not None:
        return [Coded(column, np.arange(len(table))) for column in usual]
    rows, causes = [], {}
    for row, (prompt, turn, *sides) in enumerate(zip(prompts, turns, *responses, strict=True)):
        try:
            rows.append(_row(prompt, sides, turn, columns))
        except ValueError as error:
            causes[row] = str(error)
    if len(causes) > len(rows) and next(iter(causes.values())).endswith(_NO_PROMPT):
        raise missing_column(table, "prompt")
    if causes:
        raise table.bad_rows(causes)
    return [Coded(column, np.arange(len(table))) for column in zip(*rows, strict=True)]


def _last_replies(prompts: list[Any], sides: list[list[Any]], turns: list[Any]) -> list[list[Any]] | None:
    """As `_row`, but all at once, if the sides of every row differ only in their last message."""
    if prompts[0] is None and all(set(map(type, side)) == {str} for side in sides):
        sides = [list(map(chats.transcript, side)) for side in sides]
    if any(set(map(type, side)) != {tuple} for side in sides):
        return None
    if turns[0] is not None:
        if min(turns) < 1:
            return None
        sides = [
            [s if len(s) <= 2 * t else _up_to(s, t) for s, t in zip(side, turns, strict=True)]
            for side in sides
        ]
    contexts, *others = (list(map(itemgetter(slice(-1)), side)) for side in sides)
    last = [list(map(itemgetter(-1), side)) for side in sides]
    if any(other != contexts for other in others) or {*map(itemgetter(0), chain(*last))} != {"assistant"}:
        return None
    if any(contexts) if prompts[0] is not None else not all(contexts):
        return None
    contexts = contexts if prompts[0] is None else list(map(as_turns, prompts))
    return [contexts, *(list(map(itemgetter(1), side)) for side in last)]


def _row(prompt: Any, sides: Any, turn: float | None, columns: tuple[str, ...]) -> tuple[Any, ...]:
    """The prompt is what the sides share, up to the first reply after which they differ."""
    if str in map(type, sides):
        if all(type(side) is str for side in sides):
            if prompt is not None:
                return prompt, *sides
            if None in (written := list(map(chats.transcript, sides))):
                return _shared_words(sides, columns)
            sides = written
        else:
            sides = [(("assistant", side),) if isinstance(side, str) else side for side in sides]
    whole = []
    for name, side in zip(columns, sides, strict=True):
        if turn is not None and len(side) > 2 * turn:
            side = _up_to(side, turn)
        if side[-1][0] != "assistant":
            raise ValueError(f"'{name}' must end with an assistant message, not one by {side[-1][0]!r:.40}")
        whole.append(side if prompt is None else _after(prompt, side))
    first, last = whole[0], whole[-1]
    if (context := first[:-1]) and context == last[:-1]:
        return (context, first[-1][1], last[-1][1])[: 1 + len(sides)]
    shared = range(1, min(len(first), len(last)))
    ends = [at for at in shared if first[at][0] == last[at][0] == "assistant" and first[:at] == last[:at]]
    if not ends and min(len(first), len(last)) == 1:
        raise ValueError(f"'{columns[0]}' has no messages before the reply, and there is no 'prompt'")
    if not ends:
        raise ValueError("the two conversations differ before their first reply, so they share no prompt")
    rests = (side[ends[-1] :] for side in whole)
    return first[: ends[-1]], *(r[0][1] if len(r) == 1 else Structured(as_messages(r)) for r in rests)


def _after(prompt: Prompt, side: Messages) -> Messages:
    """The side with the prompt before it, unless it holds that already."""
    opening, context = as_turns(prompt), side[:-1]
    restarts = opening[-1][0] == "assistant" and context[:1] == opening[:1]
    if context and (prompt == "" or restarts or all(turn in context for turn in opening)):
        return side
    return opening + side


def _up_to(side: Messages, turn: float) -> Messages:
    if turn < 1:
        raise ValueError(f"'turn' counts a conversation's replies from 1, and cannot be {turn:g}")
    for at, (role, _) in enumerate(side):
        if role == "user" and (turn := turn - 1) < 0:
            return side[:at]
    return side


def _shared_words(sides: list[str], columns: tuple[str, ...]) -> tuple[str, ...]:
    shared = commonprefix(sides) if len(sides) > 1 else ""  # noqa: RUF071
    end = max(shared.rfind(" "), shared.rfind("\n"), 0)
    if not shared[:end].strip():
        raise ValueError(f"'{columns[0]}' {_NO_PROMPT}")
    return shared[:end], *(side[end:] for side in sides)


def _each_pair(prompts: Coded, others: Coded, join: Any) -> Coded:
    pairs = Coded(
        range(len(prompts.values) * len(others.values)), prompts.codes * len(others.values) + others.codes
    )
    pairs = pairs.take(np.arange(len(prompts)))
    places = (divmod(pair, len(others.values)) for pair in pairs.values)
    return Coded([join(prompts.values[one], others.values[other]) for one, other in places], pairs.codes)


def _system(cell: Any) -> str:
    if not (cells.is_blank(cell) or isinstance(cell, str)):
        raise ValueError(f"must be text, not {cell!r:.60}")
    return "" if cells.is_blank(cell) else cells.within_limit(cell)


def _with_system(prompt: Prompt, system: str) -> Prompt:
    turns = as_turns(prompt)
    if not system or turns[0] == ("system", system):
        return prompt
    if turns[0][0] == "system":
        return (("system", f"{system}\n\n{turns[0][1]}"), *turns[1:])
    return (("system", system), *turns)


def _lists_objects(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lstrip().startswith("[") and "{" in cell
    return isinstance(cell, list | np.ndarray) and any(isinstance(each, dict) for each in cell)


def _with_tools(prompt: Prompt, tools: str) -> Prompt:
    return ((TOOLS, tools), *as_turns(prompt)) if tools else prompt
