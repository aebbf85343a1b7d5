"""What annotators' words mean: choices between two responses, and thumbs."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hetrlhf.feedback.io import cells
from hetrlhf.feedback.io.paths import Stated
from hetrlhf.feedback.io.tables import Coded, Table, column_name

SLIGHT_WIN = 0.75
_THING = "(?:model|response|completion|answer|output|reply|summary|option|text|assistant)"
_WIN = re.compile(
    rf"(?:(?:{_THING}_?)?(a|b|left|right|first|second)|{_THING}_?([12]))"
    r"(?:(?:_is)?(?:_(slightly|somewhat)|_clearly|_much|_significantly)?_better|_wins)?"
)
_TIE = re.compile(r"tie(_\(\w+\))?|tied|draw|equal|same|neither|both(_?(are_)?(good|bad))?|no_preference")
_UP = ("true", "yes", "up", "thumbs_up", "good", "like", "liked", "\N{THUMBS UP SIGN}")
_DOWN = ("false", "no", "down", "thumbs_down", "bad", "dislike", "disliked", "\N{THUMBS DOWN SIGN}")
_THUMBS = dict.fromkeys(_UP, 1.0) | dict.fromkeys(_DOWN, 0.0)


def choice(cell: Any, sides: Sequence[str] = ()) -> float:
    """The first response's share of the win. A cell may also name one of the columns in `sides`."""
    if isinstance(cell, Stated) and 0 <= cell <= 1:
        return cell
    if cells.is_blank(cell):
        raise ValueError("is missing")
    word = column_name(cell)
    if word in sides:
        return float(word == sides[0])
    if _TIE.fullmatch(word):
        return 0.5
    if (found := _WIN.fullmatch(word)) is None:
        raise ValueError(f"must be a, b or tie, or a word such as left or model_b, not {cell!r:.60}")
    share = SLIGHT_WIN if found[3] else 1.0
    return share if (found[1] or found[2]) in ("a", "left", "first", "1") else 1 - share


def are_choices(column: Any, sides: Sequence[str] = ()) -> bool:
    return cells.mostly(column, partial(choice, sides=sides))


def shares(table: Table, source: str, sides: Sequence[str]) -> Coded:
    """The `choice` column, which is the table's `source`. The user must say what numbers mean."""
    column = Coded.of(table.columns["choice"])
    if not any(isinstance(cell, Stated) for cell in column.values) and cells.looks_numeric(column):
        numbers = cells.numbers(table, "choice", required=False)
        low, high = np.nanmin(numbers), np.nanmax(numbers)
        low, high = (-max(-low, high), max(-low, high)) if low < 0 else (0, 1) if high <= 1 else (low, high)
        raise table.error(
            int(np.isfinite(numbers).argmax()),
            f"'{source}' holds numbers, which may favour either response; give the two ends of their scale "
            f"in `columns`: choice={source}:{low:g}..{high:g} if {low:g} is a clear win for the first, or "
            f"choice={source}:{high:g}..{low:g} if {high:g} is",
        )
    return cells.convert(table, "choice", partial(choice, sides=sides))


def thumb(cell: Any) -> float:
    """1 or 0, and NaN for a blank."""
    if cells.is_blank(cell):
        return np.nan
    word = column_name(cell).removesuffix(".0")
    if word not in _THUMBS and word not in ("0", "1"):
        raise ValueError(f"must be true or false, not {cell!r:.60}")
    return _THUMBS.get(word, float(word == "1"))


def are_thumbs(column: Any) -> bool:
    """In words: a column of 0 and 1 is a rating already."""
    return cells.mostly(column, lambda cell: _THUMBS[column_name(cell)])
