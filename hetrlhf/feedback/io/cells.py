"""One column of a table as ids, numbers, labels, lists or objects; a bad cell is named."""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import orjson

from hetrlhf.feedback.io.tables import MOST_BAD_IN_A_CHUNK, Coded, Table

MAX_TEXT_CHARACTERS = 1_000_000
_MISSING = {"", "na", "n/a", "nan", "null", "none", "-"}
# 1,234 may be a thousand or a little over one, so it is refused.
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
_THOUSANDS_POINT = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_GROUPED_DIGITS = re.compile(r"[+-]?\d{1,3}(,\d{3})+(\.\d*)?")
_SAMPLED_CELLS = 200
# NumPy prints no commas between a list's values, and array(..., dtype=object) around an inner list.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\d.])(\s+(?=[-{'"\d]))?|array\(|,\s*dtype=\w+\)"""
)


class NeverSkipped(ValueError):
    """A cell that is over a limit, or ambiguous. To leave out such rows would leave out a kind of answer."""


def convert(table: Table, column: str, parse: Callable[[Any], Any]) -> Coded:
    """Parse every cell; `parse` raises ValueError with the cause."""
    return converted(table, column.removeprefix("__"), Coded.of(table.columns[column]), parse)


def converted(table: Table, name: str, cells: Coded, parse: Callable[[Any], Any]) -> Coded:
    parsed: list[Any] = []
    causes: dict[int, str] = {}
    remaining = iter(cells.values)
    while len(parsed) < len(cells.values) and len(causes) <= MOST_BAD_IN_A_CHUNK:
        try:
            parsed.extend(map(parse, remaining))
        except ValueError as error:
            if isinstance(error, NeverSkipped):
                raise table.error(int((cells.codes == len(parsed)).argmax()), f"'{name}' {error}") from None
            causes[len(parsed)] = f"'{name}' {error}"
            parsed.append(None)
    if causes:
        rows = np.flatnonzero(np.isin(cells.codes, list(causes))).tolist()
        raise table.bad_rows({row: causes[cells.codes[row]] for row in rows})
    return Coded(parsed, cells.codes)


def mostly(column: Any, parse: Callable[[Any], Any]) -> bool:
    """Whether `parse` takes most of the first filled cells."""
    good = bad = 0
    for cell in islice((cell for cell in column if not is_blank(cell)), _SAMPLED_CELLS):
        try:
            parse(cell)
            good += 1
        except (ValueError, LookupError):
            bad += 1
    return good > bad


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def decoded(text: str) -> Any:
    """A list or an object that is written out, as JSON or as Python and pandas print it."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        return ast.literal_eval(
            _NUMPY.sub(lambda m: (m[1] or "") + "," * bool(m[2]), within_limit(text)).strip()
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"is neither valid JSON nor a Python list; it may be cut short: {text!r:.60}"
        ) from None


def container(cell: Any, kind: type) -> Any:
    """A cell as a `list` or a `dict`, which is empty for a blank."""
    if is_blank(cell):
        return kind()
    value = decoded(cell) if isinstance(cell, str) and cell.lstrip()[0] in "[{" else cell
    if kind is list and isinstance(value, tuple | np.ndarray):
        return list(value)
    # `datasets` writes a list of objects as an object of lists.
    if kind is list and isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, kind):
        raise ValueError(f"must be {'a list' if kind is list else 'an object'}, not {cell!r:.60}")
    return value


def containers(table: Table, name: str, column: Any, kind: type) -> list[Any]:
    if set(map(type, cells := list(column))) <= {kind}:
        return cells
    return list(converted(table, name, Coded.of(column), lambda cell: container(cell, kind)))


def identifier(cell: Any) -> str | None:
    """Ids are text: `007` is not `7`, `NA` is a person, and the number 7 is `7`."""
    cell = cell.item() if isinstance(cell, np.number) else cell
    if isinstance(cell, float) and cell.is_integer():
        if abs(cell) > 2**53:
            raise NeverSkipped(f"is a number too long to be exact, {cell!r}; write such ids as text")
        cell = int(cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        raise ValueError(f"must be text or a number, not {cell!r:.60}")
    return within_limit(str(cell)).strip() or None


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
        fault = (
            NeverSkipped if isinstance(written, str) and _GROUPED_DIGITS.fullmatch(written) else ValueError
        )
        raise fault(f"must be a finite number such as 1234.5, not {cell!r:.60}")
    return value


def numbers(table: Table, column: str, *, required: bool) -> np.ndarray:
    """[rows] float64."""
    cells = table.columns[column]
    floats = isinstance(cells, np.ndarray) or set(map(type, cells)) == {float}
    if not floats or np.isinf(values := np.array(cells)).any():
        cells = Coded.of(cells)
        values = converted(table, column.removeprefix("__"), cells, number).array()
        code = _first_match(_THOUSANDS_POINT, cells.values)
        if code is not None and any(
            _first_match(_DECIMAL_COMMA, c) is not None for c in table.columns.values()
        ):
            cause = f"'{column}' {cells.values[code]!r} is ambiguous in a file with decimal commas"
            raise table.error(int((cells.codes == code).argmax()), cause)
    if required:
        table.refuse(np.isnan(values), f"'{column.removeprefix('__')}' is missing")
    return values


def number_or_nan(cell: Any) -> float:
    try:
        return number(cell)
    except ValueError:
        return math.nan


def looks_numeric(cells: Sequence[Any]) -> bool:
    """Whether most filled cells are numbers, so that the others are mistakes and not prose."""
    texts = (str(cell).strip() for cell in cells if cell is not None)
    filled = list(islice((cell for cell in texts if cell.lower() not in _MISSING), _SAMPLED_CELLS))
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


def within_limit(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise NeverSkipped(f"has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    if not text.isascii():
        text.encode()  # a lone surrogate raises a ValueError here, and would crash the tokenizer
    return text
