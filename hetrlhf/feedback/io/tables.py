"""Chunks of named columns. Nothing here knows what feedback is."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import orjson

from hetrlhf.errors import InputError

CHUNK_ROWS = 20_000
MAX_COLUMNS = 2_000
MOST_BAD_IN_A_CHUNK = 50


class BadRows(InputError):
    """Rows that cannot be read, though the others can. The message is the first one's."""

    def __init__(self, causes: Mapping[int, str] | str, owners: Iterable[str] = ()) -> None:
        self.causes = {0: causes} if isinstance(causes, str) else dict(causes)
        """A whole message for each line or row number."""
        self.owners = list(owners)
        super().__init__(next(iter(self.causes.values())))


@dataclass(frozen=True)
class Coded(Sequence[Any]):
    """A column whose values are each held once, in order of first use, so that each is handled once."""

    values: Sequence[Any]
    codes: np.ndarray  # [rows] index into values

    @classmethod
    def of(cls, cells: Iterable[Any]) -> "Coded":
        if isinstance(cells, Coded):
            return cells
        cells = cells.tolist() if isinstance(cells, np.ndarray) else list(cells)
        # Other types may be unhashable, or equal as 1 and True are.
        types = set(map(type, cells)) - {str, type(None)}
        if types and types not in ({int}, {bool}):
            return cls(cells, np.arange(len(cells)))
        code = {cell: at for at, cell in enumerate(dict.fromkeys(cells))}
        return cls(list(code), np.fromiter(map(code.__getitem__, cells), np.int64, len(cells)))

    @classmethod
    def constant(cls, value: Any, rows: int) -> "Coded":
        return cls([value], np.zeros(rows, np.int64))

    @classmethod
    def joined(cls, columns: Iterable[Any]) -> "Coded":
        """One column after another. `take` puts the values in order again."""
        parts = list(map(cls.of, columns))
        distinct = {id(part.values): part.values for part in parts}
        starts = dict(zip(distinct, np.cumsum([0, *map(len, distinct.values())]).tolist(), strict=False))
        codes = np.concatenate([part.codes + starts[id(part.values)] for part in parts])
        return cls(list(chain.from_iterable(distinct.values())), codes)

    def take(self, rows: np.ndarray) -> "Coded":
        used, first, index = np.unique(self.codes[rows], return_index=True, return_inverse=True)
        order = first.argsort()
        return Coded(list(map(self.values.__getitem__, used[order].tolist())), order.argsort()[index])

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: Any) -> Any:
        return self.values[self.codes[row]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.values.__getitem__, self.codes.tolist())

    def array(self, function: Callable[[Any], Any] = lambda value: value) -> np.ndarray:
        """`function` of each row's value: [rows]."""
        return np.array(list(map(function, self.values)))[self.codes]


@dataclass(frozen=True)
class Table:
    """Consecutive rows of one file. Cells of a CSV are text; an absent JSON field is None."""

    name: str
    columns: dict[str, Any]  # each a list, a `Coded`, or an array of floats
    numbers: Any  # each row's line or row number, counted from 1
    unit: str = "line"
    typed: bool = True
    """False where every cell is text, so that a list or an object has to be written out."""
    spread: bool = False
    """Whether several rows came from one of the file's, whose number they share."""
    notes: tuple[str, ...] = ()
    left_out: Counter[str] = field(default_factory=Counter)
    """How many rows are not here, for each reason."""
    broken: BadRows | None = None
    """The lines among these that could not be split into cells."""

    def __len__(self) -> int:
        return len(self.numbers)

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.name}, {self.unit} {self.numbers[row]}: {cause}")

    def bad_rows(self, causes: Mapping[int, str]) -> BadRows:
        rows = list(islice(causes, 10 * MOST_BAD_IN_A_CHUNK))
        people = self.columns.get("annotator")
        owners = {(self.numbers[row], str(people[row]).strip()) for row in rows} if people is not None else ()
        messages = {int(self.numbers[row]): str(self.error(row, causes[row])) for row in reversed(rows)}
        return BadRows(dict(sorted(messages.items())), (name for _, name in owners))

    def refuse(self, rows: np.ndarray, cause: str) -> None:
        """Raise `BadRows` for those in a mask [rows], if any."""
        if rows.any():
            raise self.bad_rows(dict.fromkeys(np.flatnonzero(rows).tolist(), cause))

    def noting(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    def counting(self, rows: int | np.integer, reason: str) -> Self:
        return replace(self, left_out=self.left_out + Counter({reason: int(rows)}))

    def without(self, rows: np.ndarray, reason: str) -> Self:
        """Leave out the rows in a mask [rows], and count them."""
        return self.select(~rows).counting(rows.sum(), reason) if rows.any() else self

    def without_empty_rows(self) -> Self:
        empty = np.ones(len(self), bool)
        for cells in self.columns.values():
            if isinstance(cells, list) and all(cells):
                return self
            empty &= Coded.of(cells).array(lambda cell: cell in (None, "")).astype(bool)
            if not empty.any():
                return self
        return self.select(~empty)

    def select(self, kept: np.ndarray) -> Self:
        """The rows in a mask [rows]."""
        return self.take(np.flatnonzero(kept))

    def take(self, rows: np.ndarray) -> Self:
        columns = {
            name: cells[rows] if isinstance(cells, np.ndarray) else Coded.of(cells).take(rows)
            for name, cells in self.columns.items()
        }
        return replace(self, columns=columns, numbers=np.asarray(self.numbers, np.int64)[rows])


def missing_column(table: Table, name: str) -> InputError:
    found = ", ".join(each.removeprefix("__") for each in table.columns)
    return InputError(
        f"{table.name}: missing column '{name}' (found: {found:.200}); the `columns` setting renames"
    )


def column_name(written: object) -> str:
    """`Response A ` and `response_a` are the same column."""
    return re.sub(r"[\s-]+", "_", str(written).strip().lower())


def column_names(header: Sequence[object], place: str) -> list[str]:
    _require_few(header, place)
    names = list(map(column_name, header))
    for name, uses in Counter(filter(None, names)).items():
        if uses > 1:
            raise InputError(f"{place}: the column '{name}' appears twice")
    return names


def tables_of_rows(rows: Iterable[Any], name: str) -> Iterator[Table]:
    """Chunk dictionaries, which need not all have the same keys."""
    rows, start = iter(rows), 1
    while records := list(islice(rows, CHUNK_ROWS)):
        yield table_of_records(records, Table(name, {}, range(start, start + len(records)), "row"))
        start += len(records)


def table_of_records(records: list[Any], table: Table) -> Table:
    """Fill an empty table's columns."""
    if set(map(type, records)) != {dict}:
        for row, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise table.error(row, "expected an object with named fields")
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    _require_few(keys, table.name)
    for key in keys:
        cells = [record.get(key) for record in records]
        if (other := table.columns.get(column_name(key))) is not None:
            if any(old is not None and new is not None for old, new in zip(other, cells, strict=True)):
                raise InputError(f"{table.name}: the column '{column_name(key)}' appears twice")
            cells = [new if old is None else old for old, new in zip(other, cells, strict=True)]
        table.columns[column_name(key)] = cells
    return table


def tables_of_arrow(batches: Iterable[Any], name: str) -> Iterator[Table]:
    """Chunks from Arrow tables or record batches."""
    start = 1
    for batch in batches:
        yield table_of_arrow(batch, Table(name, {}, range(start, start + len(batch)), "row"))
        start += len(batch)


def table_of_arrow(batch: Any, table: Table) -> Table:
    """Fill an empty table's columns."""
    import pyarrow

    described = orjson.loads((batch.schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features") or {}
    names = column_names(batch.column_names, table.name)
    for name, written, column in zip(names, batch.column_names, batch.columns, strict=True):
        cells = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
        # `datasets` stores a class label as a number, and cells of mixed types as JSON text.
        feature = features.get(written) if pyarrow.types.is_integer(cells.type) else None
        if feature and feature.get("_type") == "ClassLabel":
            table.columns[name] = list(map(dict(enumerate(feature["names"])).get, cells.to_pylist()))
        elif "arrow.json" in str(cells.type):
            table.columns[name] = [_decoded(cell, cells.type) for cell in cells.to_pylist()]
        elif pyarrow.types.is_nested(cells.type) and (name == "tools" or "tool_calls" in str(cells.type)):
            table.columns[name] = list(map(_without_nulls, cells.to_pylist()))
        elif cells.type in ("string", "large_string", "int64"):
            coded = cells.dictionary_encode(null_encoding="encode")
            table.columns[name] = Coded(coded.dictionary.to_pylist(), np.from_dlpack(coded.indices))
        elif cells.type == "float64" and not cells.null_count:
            table.columns[name] = np.from_dlpack(cells)
        else:
            table.columns[name] = cells.to_pylist()
    return table


def _decoded(cell: Any, arrow_type: Any) -> Any:
    if cell is None or "arrow.json" not in str(arrow_type):
        return cell
    if isinstance(cell, dict):
        return {key: _decoded(inner, arrow_type[key].type) for key, inner in cell.items()}
    if isinstance(cell, list):
        return [_decoded(inner, arrow_type.value_type) for inner in cell]
    return orjson.loads(cell)


def _without_nulls(cell: Any) -> Any:
    """Arrow gives each object the fields of all the others, which would show in a tool's arguments."""
    if isinstance(cell, dict):
        return {key: _without_nulls(inner) for key, inner in cell.items() if inner is not None}
    return list(map(_without_nulls, cell)) if isinstance(cell, list) else cell


def _require_few(columns: Sequence[object], place: str) -> None:
    if len(columns) > MAX_COLUMNS:
        raise InputError(f"{place}: {len(columns):,} columns are over the limit of {MAX_COLUMNS:,}")
