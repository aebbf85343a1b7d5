"""Files of any supported type as chunks of named columns. Nothing here knows what feedback is."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, count, islice
from pathlib import Path
from typing import IO, Any

import orjson

from hetrlhf.errors import InputError

CHUNK_ROWS = 20_000
MAX_LINE_CHARACTERS = 32_000_000
MAX_ARRAY_CHARACTERS = 2_000_000_000
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BLOCK_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Table:
    """Consecutive rows of one file. Cells of a CSV are text; an absent JSON field is None."""

    name: str
    columns: dict[str, Sequence[Any]]
    numbers: Sequence[int]  # each row's line or row number, counted from 1
    unit: str = "line"

    def __len__(self) -> int:
        return len(self.numbers)

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.name}, {self.unit} {self.numbers[row]}: {cause}")


def column_name(written: object) -> str:
    """`Response A ` and `response_a` are the same column."""
    return re.sub(r"[\s-]+", "_", str(written).strip().lower())


def table_suffix(path: str | Path) -> str | None:
    suffix = Path(str(path).lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def read_table(path: str | Path, name: str | None = None) -> Iterator[Table]:
    """Read a file in chunks. `name`, by default the path, gives its type and stands in messages."""
    name = name or str(path)
    suffix = table_suffix(name)
    if suffix is None:
        raise InputError(f"{name}: unknown file type; use one of {', '.join(SUFFIXES)}, gzipped or not")
    opener: Any = gzip.open if name.lower().endswith(".gz") else open
    empty = True
    try:
        binary = suffix == ".parquet"
        with opener(path, "rb") if binary else opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            read = _read_parquet if binary else _read_csv if suffix in (".csv", ".tsv") else _read_json
            for table in read(file, name):
                empty = False
                yield table
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10]
        raise InputError(f"{name}: not UTF-8 text, near {near!r}; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if empty:
        raise InputError(f"{name}: the file is empty: it has no rows")


def tables_of_rows(rows: Iterable[Any], name: str) -> Iterator[Table]:
    """Chunk dictionaries, which need not all have the same keys."""
    rows, start = iter(rows), 1
    while records := list(islice(rows, CHUNK_ROWS)):
        yield _table_of(records, Table(name, {}, range(start, start + len(records)), "row"))
        start += len(records)


def _table_of(records: list[Any], table: Table) -> Table:
    """Fill an empty table's columns."""
    if set(map(type, records)) != {dict}:
        for row, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise table.error(row, "expected an object with named fields")
    for key in dict.fromkeys(chain.from_iterable(records)):
        cells = [record.get(key) for record in records]
        if (other := table.columns.get(column_name(key))) is not None:
            if any(old is not None and new is not None for old, new in zip(other, cells, strict=True)):
                raise InputError(f"{table.name}: the column '{column_name(key)}' appears twice")
            cells = [new if old is None else old for old, new in zip(other, cells, strict=True)]
        table.columns[column_name(key)] = cells
    return table


def _lines(file: IO[str], name: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), first):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{name}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters")
        yield line


def _read_json(file: IO[str], name: str) -> Iterator[Table]:
    # OpenAI names its JSON Lines files .json, so the content decides.
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if not is_array:
        return _read_json_lines(file, name)
    text = "".join(islice(iter(partial(file.read, 1_000_000), ""), MAX_ARRAY_CHARACTERS // 1_000_000))
    if file.read(1):
        raise InputError(f"{name}: a JSON array is limited to 2 GB; save it as JSON Lines")
    try:
        return tables_of_rows(orjson.loads(text), name)
    except orjson.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: not valid JSON: {error.msg}") from None


def _read_json_lines(file: IO[str], name: str) -> Iterator[Table]:
    first = 1
    while block := file.read(_BLOCK_CHARACTERS):
        lines = block.split("\n")
        lines[-1] += next(_lines(file, name, first + len(lines) - 1), "")
        filled = list(map(str.strip, lines))
        table = Table(name, {}, list(compress(count(first), filled)))
        records: list[Any] = []
        try:
            records.extend(map(orjson.loads, filter(None, filled)))
        except orjson.JSONDecodeError as error:
            raise table.error(
                len(records), f"not valid JSON: {error.msg} at character {error.pos + 1}"
            ) from None
        if records:
            yield _table_of(records, table)
        first += len(lines)


def _read_csv(file: IO[str], name: str) -> Iterator[Table]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    first = next((line for line in _lines(file, name) if line.strip(",;|\t\r\n ")), None)
    if first is None:
        return
    try:
        # The header alone is sniffed: prose in the cells is full of commas and quotes.
        dialect = csv.Sniffer().sniff(first[:4096].replace('"', ""), delimiters=",;\t|")
    except csv.Error:
        dialect = csv.excel_tab if table_suffix(name) == ".tsv" else csv.excel
    delimiter = dialect.delimiter
    file.seek(0)
    rows = _csv_rows(file, name, delimiter, dialect.skipinitialspace)
    header_line, written = next(rows, (0, []))
    header = [column_name(cell) for cell in written]
    for column in header:
        if column and header.count(column) > 1:
            raise InputError(f"{name}, line {header_line}: the column '{column}' appears twice")
    while chunk := list(islice(rows, CHUNK_ROWS)):
        for number, cells in chunk:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise InputError(
                    f"{name}, line {number}: {len(cells)} fields, but the header on line {header_line} has "
                    f"{len(header)}; put the header first, and quote text that holds a {delimiter!r}"
                )
        columns = {column: [cells[at] for _, cells in chunk] for at, column in enumerate(header) if column}
        yield Table(name, dict(columns), [number for number, _ in chunk])


def _csv_rows(file: IO[str], name: str, delimiter: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(_lines(file, name), delimiter=delimiter, skipinitialspace=padded, strict=True)
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {start}: a quoted field is broken: {error}") from None


def _read_parquet(file: IO[bytes], name: str) -> Iterator[Table]:
    import pyarrow
    import pyarrow.parquet

    try:
        yield from tables_of_arrow(pyarrow.parquet.ParquetFile(file).iter_batches(CHUNK_ROWS), name)
    except pyarrow.ArrowException as error:
        raise InputError(f"{name}: not a readable Parquet file: {error}") from None


def tables_of_arrow(batches: Iterable[Any], name: str) -> Iterator[Table]:
    """Chunks from Arrow tables or record batches."""
    start = 1
    for batch in batches:
        columns = {column_name(key): cells for key, cells in batch.to_pydict().items()}
        yield Table(name, columns, range(start, start + len(batch)), "row")
        start += len(batch)
