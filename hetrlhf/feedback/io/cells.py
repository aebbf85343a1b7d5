"""One column of a table as text, conversations, ids, numbers or labels; a bad cell is named."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hetrlhf.feedback.io.tables import Coded, Table
from hetrlhf.feedback.records import Messages, Prompt

MAX_TEXT_CHARACTERS = 1_000_000
_MISSING = {"", "na", "n/a", "nan", "null", "none", "-"}
# 1,234 may be a thousand or a little over one, so it is refused.
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
_THOUSANDS_POINT = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")


def convert(table: Table, column: str, parse: Callable[[Any], Any]) -> Coded:
    """Parse every cell; `parse` raises ValueError with the cause."""
    cells = Coded.of(table.columns[column])
    parsed: list[Any] = []
    try:
        parsed.extend(map(parse, cells.values))
    except ValueError as error:
        raise table.error(int((cells.codes == len(parsed)).argmax()), f"'{column}' {error}") from None
    return Coded(parsed, cells.codes)


def text_or_messages(cell: Any) -> Prompt:
    if isinstance(cell, str):
        return _within_limit(cell)
    if cell is None:
        raise ValueError("is missing")
    if isinstance(cell, Sequence | np.ndarray) and len(cell) and all(map(_is_message, cell)):
        _within_limit("".join(message["content"] for message in cell))
        return tuple((message["role"].lower(), message["content"]) for message in cell)
    raise ValueError(f"must be text or a list of messages with a text role and content, not {cell!r:.60}")


def split_turn(prompt: Prompt | None, response: Prompt) -> tuple[Prompt, str]:
    """The context and the last reply, from any of TRL's text and conversation layouts."""
    if isinstance(response, str):
        if prompt is None:
            raise ValueError("is plain text, so the table needs a 'prompt' column")
        return prompt, response
    context, (role, reply) = response[:-1], response[-1]
    if role != "assistant":
        raise ValueError(f"must end with an assistant message, not one by {role!r:.40}")
    opening: Messages = (("user", prompt),) if isinstance(prompt, str) else prompt or ()
    already_there = all(turn in context for turn in opening)
    if not (opening or context):
        raise ValueError("has no messages before the reply, and there is no 'prompt'")
    return (context if already_there else opening + context), reply


def identifier(cell: Any) -> str | None:
    """Ids are text: `007` is not `7`, `NA` is a person, and the number 7 is `7`."""
    if isinstance(cell, float) and cell.is_integer():
        if abs(cell) > 2**53:
            raise ValueError(f"is a number too long to be exact, {cell!r}; write such ids as text")
        cell = int(cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        raise ValueError(f"must be text or a number, not {cell!r:.60}")
    return _within_limit(str(cell)).strip() or None


def number(cell: Any) -> float:
    """A finite number, or NaN for a blank. `35%` is 0.35 and `3,5` is 3.5."""
    if cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING):
        return math.nan
    written, scale = cell, 1
    if isinstance(cell, str):
        scale = 100 if cell.strip().endswith("%") else 1
        written = cell.strip().removesuffix("%").strip().replace("\N{MINUS SIGN}", "-")
        if _DECIMAL_COMMA.fullmatch(written):
            written = written.replace(",", ".")
    try:
        value = float(written) / scale
    except (TypeError, ValueError, OverflowError):
        value = math.inf
    if math.isinf(value) or isinstance(cell, bool):
        raise ValueError(f"must be a finite number such as 1234.5, not {cell!r:.60}")
    return value


def numbers(table: Table, column: str, *, required: bool) -> np.ndarray:
    """[rows] float64."""
    cells = table.columns[column]
    floats = isinstance(cells, np.ndarray) or set(map(type, cells)) == {float}
    if not floats or np.isinf(values := np.array(cells)).any():
        values = convert(table, column, number).array()
        row = _first_match(_THOUSANDS_POINT, cells)
        if row is not None and any(
            _first_match(_DECIMAL_COMMA, c) is not None for c in table.columns.values()
        ):
            raise table.error(row, f"'{column}' {cells[row]!r} is ambiguous in a file with decimal commas")
    if required and np.isnan(values).any():
        raise table.error(int(np.isnan(values).argmax()), f"'{column}' is missing")
    return values


def looks_numeric(cells: Sequence[Any]) -> bool:
    """Whether most filled cells are numbers, so that the others are mistakes and not prose."""
    filled = [str(cell).strip() for cell in cells if cell is not None]
    filled = [cell for cell in filled if cell.lower() not in _MISSING]
    numeric = sum(
        re.fullmatch(r"[-+\N{MINUS SIGN}]?[\d.,][\d.,'\s]*([eE][-+]?\d+)?\s?%?", c) is not None
        for c in filled
    )
    return 2 * numeric > len(filled)


def one_of[Value](meanings: Mapping[str, Value], expected: str) -> Callable[[Any], Value]:
    def parse(cell: Any) -> Value:
        try:
            return meanings[str(cell).strip().lower()]
        except KeyError:
            raise ValueError(f"must be {expected}, not {cell!r:.60}") from None

    return parse


def _first_match(pattern: re.Pattern, cells: Sequence[Any]) -> int | None:
    short = ((row, cell) for row, cell in enumerate(cells) if isinstance(cell, str) and len(cell) < 30)
    return next((row for row, cell in short if pattern.fullmatch(cell.strip())), None)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))


def _within_limit(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    if not text.isascii():
        text.encode()  # a lone surrogate raises a ValueError here, and would crash the tokenizer
    return text
