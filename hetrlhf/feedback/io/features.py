"""Numbers and vectors that a table gives for each response, such as a judge's scores or embeddings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import answers, cells
from hetrlhf.feedback.io.tables import BadRows, Coded, Table, column_name

MAX_FEATURE_SIZE = 100_000
_SPELLINGS = {
    "chosen": ("chosen_{}", "{}_chosen"),
    "rejected": ("rejected_{}", "{}_rejected"),
    "response_a": ("{}_a", "response_a_{}"),
    "response_b": ("{}_b", "response_b_{}"),
    "response": ("{}",),
}


class Features:
    """Gathers the named features. Each distinct set of values is held once, and has a number."""

    def __init__(self, names: Iterable[str]) -> None:
        """`names` may map each to the size that it must have."""
        self.names = list(dict.fromkeys(names))
        self._sizes: dict[str, int] = dict(names) if isinstance(names, Mapping) else {}
        self._numbers: dict[bytes, int] = defaultdict(count().__next__)

    def spellings(self) -> set[str]:
        """Every column that might hold a feature."""
        return {
            each.format(column_name(name))
            for name in self.names
            for own in _SPELLINGS.values()
            for each in own
        }

    def columns(self, table: Table, side: str) -> list[str]:
        """The column that holds each feature of the responses in the column `side`."""
        found = []
        for name in self.names:
            spellings = [spelling.format(column_name(name)) for spelling in _SPELLINGS[side]]
            if not (present := [column for column in spellings if column in table.columns]):
                listed = ", ".join(table.columns)
                cause = f"the feature '{name}' needs a column '{spellings[0]}' (found: {listed:.200})"
                raise InputError(f"{table.name}: {cause}")
            found.append(present[0])
        return found

    def add(self, table: Table, side: str) -> np.ndarray:
        """The number of each row's values: [rows]."""
        if not self.names:
            return np.zeros(len(table), np.int64)
        named = zip(self.names, self.columns(table, side), strict=True)
        try:
            values = np.hstack([self._read(table, column, name) for name, column in named])
        except BadRows as error:  # a scorer tends to fail on texts of one kind, so these are not skipped
            raise InputError(str(error)) from None
        return np.array([self._numbers[row.tobytes()] for row in values + 0])  # -0 becomes 0

    def arrays(self, numbers: Sequence[int]) -> dict[str, np.ndarray]:
        """Each feature for some of `add`'s numbers: [numbers, size]."""
        if not self._sizes:
            return {}
        values = np.frombuffer(b"".join(self._numbers), np.float32).reshape(len(self._numbers), -1)
        parts = np.hsplit(values, np.cumsum(list(self._sizes.values()))[:-1])
        return {name: part[list(numbers)] for name, part in zip(self._sizes, parts, strict=True)}

    def _read(self, table: Table, column: str, name: str) -> np.ndarray:
        """[rows, size] float32."""
        if any(map(_is_vector, Coded.of(table.columns[column]).values)):
            vectors = cells.convert(table, column, _vector)
            sizes = vectors.array(len)
        else:
            vectors, sizes = None, np.ones(len(table), int)
        size = self._sizes.setdefault(name, int(sizes[0]))
        if (ragged := sizes != size).any():
            row = int(ragged.argmax())
            raise table.error(row, f"'{column}' has {sizes[row]:,} numbers, but '{name}' had {size:,} before")
        values = vectors.array() if vectors else _numbers(table, column)[:, None]
        if (bad := ~(np.abs(values) <= np.finfo(np.float32).max).all(axis=1)).any():
            raise table.error(int(bad.argmax()), f"'{column}' holds a number that is not finite in float32")
        return values.astype(np.float32)


def _numbers(table: Table, column: str) -> np.ndarray:
    """[rows]. A check that passed or failed is 1 or 0."""
    if not answers.are_thumbs(table.columns[column]):
        return cells.numbers(table, column, required=True)
    values = cells.convert(table, column, answers.thumb).array()
    table.refuse(np.isnan(values), f"'{column}' is missing")
    return values


def _is_vector(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray) or (isinstance(cell, str) and "[" in cell)


def _vector(cell: Any) -> np.ndarray:
    if not _is_vector(cell):
        if np.isnan(number := cells.number(cell)):
            raise ValueError("is missing")
        return np.array([number])
    try:
        listed = cells.decoded(cell) if isinstance(cell, str) else cell
        vector = np.asarray(listed)
    except ValueError:
        vector = np.array(None)
    if vector.ndim != 1 or vector.dtype.kind not in "fiu" or not vector.size:
        raise ValueError(f"must be a list of finite numbers such as [0.5, 1.5], not {cell!r:.60}")
    if vector.size > MAX_FEATURE_SIZE:
        raise ValueError(f"has {vector.size:,} numbers; the limit is {MAX_FEATURE_SIZE:,}")
    return vector
