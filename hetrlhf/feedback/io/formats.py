"""Files of each supported type as tables."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, count, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.headers import MOST_TITLE_ROWS, header_position
from hetrlhf.feedback.io.spreadsheets import SPREADSHEETS, read_workbook
from hetrlhf.feedback.io.stored_answers import STORES, read_store
from hetrlhf.feedback.io.tables import (
    CHUNK_ROWS,
    MOST_BAD_IN_A_CHUNK,
    BadRows,
    Table,
    column_names,
    table_of_arrow,
    table_of_records,
    tables_of_arrow,
    tables_of_rows,
)

MAX_LINE_CHARACTERS = 32_000_000
MAX_ARRAY_CHARACTERS = 1_000_000_000
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *SPREADSHEETS, *STORES)
_BLOCK_CHARACTERS = 4_000_000
_MANY_LINES = 10_000
_BY_CHANCE = 0.1
_RUNS_ON = (
    "it runs on to line {}, though each line looks like a row of its own; quote a cell that holds a "
    "quotation mark, and double that mark. If the file is right, save it as JSON Lines"
)
_ARROW_TYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}


def table_suffix(path: str | Path) -> str | None:
    suffix = Path(str(path).lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def read_table(path: str | Path, name: str | None = None) -> Iterator[Table]:
    """Read a file in chunks. `name`, by default the path, gives its type and stands in messages.

    A chunk names its broken lines in `broken`; `whole_rows` refuses them.
    """
    name = name or str(path)
    suffix = table_suffix(name)
    if suffix is None:
        raise InputError(f"{name}: unknown file type; use one of {', '.join(SUFFIXES)}, gzipped or not")
    opener: Any = gzip.open if name.lower().endswith(".gz") else open
    empty = True
    try:
        binary = suffix in (".parquet", *SPREADSHEETS, *STORES)
        # Line ends become \n inside quoted text too, so that a file's platform changes no token.
        with opener(path, "rb") if binary else opener(path, "rt", encoding="utf-8-sig") as file:
            readers: dict[str, Any] = {".parquet": _read_parquet, ".csv": _read_csv, ".tsv": _read_csv}
            readers |= dict.fromkeys(STORES, lambda *_: read_store(path, name))
            read: Any = read_workbook if suffix in SPREADSHEETS else readers.get(suffix, _read_json)
            for table in map(Table.without_empty_rows, read(file, name)):
                if not (len(table) or table.broken):
                    continue
                empty = False
                yield table
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10]
        raise InputError(f"{name}: not UTF-8 text, near {near!r}; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if empty:
        raise InputError(f"{name}: the file is empty: it has no rows")


def whole_rows(tables: Iterable[Table]) -> Iterator[Table]:
    for table in tables:
        if table.broken:
            raise table.broken
        yield table


def _lines(file: IO[str], name: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), first):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{name}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters")
        yield line


def _blocks(file: IO[str]) -> Iterator[str]:
    return iter(partial(file.read, _BLOCK_CHARACTERS), "")


def _read_json(file: IO[str], name: str) -> Iterator[Table]:
    # OpenAI names its JSON Lines files .json, so the content decides.
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if not is_array:
        return _read_json_lines(file, name)
    if next(islice(_blocks(file), MAX_ARRAY_CHARACTERS // _BLOCK_CHARACTERS, None), None):
        limit = f"{MAX_ARRAY_CHARACTERS:,} characters"
        raise InputError(f"{name}: a JSON array is limited to {limit}; save it as JSON Lines")
    file.seek(0)
    try:
        return tables_of_rows(orjson.loads(file.read()), name)
    except orjson.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: not valid JSON: {error.msg}") from None


def _read_json_lines(file: IO[str], name: str) -> Iterator[Table]:
    first = 1
    for block in _blocks(file):
        ended = block.count("\n")
        rest = next(_lines(file, name, first + ended), "")
        text = block + rest
        numbers = range(first, first + ended + bool(rest or not block.endswith("\n")))
        table = _uniform_lines(text, Table(name, {}, numbers)) if ended >= _MANY_LINES else None
        yield table or _any_lines(text, name, first)
        first = numbers.stop


def _any_lines(text: str, name: str, first: int) -> Table:
    lines = list(map(str.strip, text.split("\n")))
    table = Table(name, {}, list(compress(count(first), lines)))
    records: list[Any] = []
    causes: dict[int, str] = {}
    remaining = filter(None, lines)
    while len(records) < len(table):
        try:
            records.extend(map(orjson.loads, remaining))
        except orjson.JSONDecodeError as error:
            causes[len(records)] = cause = f"not valid JSON: {error.msg} at character {error.pos + 1}"
            if "limit" in error.msg:
                raise table.error(len(records), cause) from None
            if len(causes) > MOST_BAD_IN_A_CHUNK:
                raise InputError(str(table.bad_rows(causes))) from None
            records.append({})
    return table_of_records(records, replace(table, broken=table.bad_rows(causes) if causes else None))


def _uniform_lines(text: str, table: Table) -> Table | None:
    """Flat rows with the first one's fields and types, read without an object for each cell; else None."""
    import pyarrow
    import pyarrow.json

    try:
        # The types are given, or Arrow would turn text that looks like a date into one.
        fields = orjson.loads(text[: text.find("\n")]).items()
        schema = pyarrow.schema({key: _ARROW_TYPES[type(cell)] for key, cell in fields})
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error")
        rows = pyarrow.json.read_json(pyarrow.py_buffer(text.encode()), parse_options=options)
    except (ValueError, KeyError, AttributeError):
        return None
    return table_of_arrow(rows, table) if len(rows) == len(table) else None


def _read_csv(file: IO[str], name: str) -> Iterator[Table]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    filled = (
        (number, line[:4096]) for number, line in enumerate(_lines(file, name), 1) if line.strip(",;|\t\n ")
    )
    top = list(islice(filled, MOST_TITLE_ROWS))
    if not top:
        return
    at = header_position([re.split(r"[,;|\t]", line.replace('"', "")) for _, line in top])
    # After an open quote, what looks like a header is a cell's text.
    at = 0 if sum(line.count('"') for _, line in top[:at]) % 2 else at
    start, first = top[at]
    notes = (f"{name}: the header is line {start}; what is above it is not read.",) if at else ()
    try:
        # The header alone is sniffed: prose in the cells is full of commas and quotes.
        dialect = csv.Sniffer().sniff(first.replace('"', ""), delimiters=",;\t|")
    except csv.Error:
        dialect = csv.excel_tab if table_suffix(name) == ".tsv" else csv.excel
    delimiter = dialect.delimiter
    # A space after each separator is padding only if the rows have it too: a text may begin with one.
    below = "".join(line for _, line in top[at + 1 :])
    padded = dialect.skipinitialspace and below.count(delimiter + " ") > 0.9 * below.count(delimiter)
    file.seek(0)
    rows = _csv_rows(file, name, delimiter, padded, start)
    header_line, written = next(rows, (0, []))
    header = column_names(written, f"{name}, line {header_line}")
    while chunk := list(islice(rows, CHUNK_ROWS)):
        ragged = {
            number: f"{name}, line {number}: {len(cells)} fields, but the header on line {header_line} has "
            f"{len(header)}; put the header first, and quote text that holds a {delimiter!r}"
            for number, cells in chunk
            if len(cells) < len(header) or any(cells[len(header) :])
        }
        chunk = [row for row in chunk if row[0] not in ragged] if ragged else chunk
        columns = {column: [cells[at] for _, cells in chunk] for at, column in enumerate(header) if column}
        table = Table(name, dict(columns), [number for number, _ in chunk], typed=False, notes=notes)
        again = np.array([cells[1:] == written[1:] != [] for _, cells in chunk], bool)  # files were joined
        table = table.without(again, "they repeat the header")
        yield replace(table, broken=BadRows(ragged)) if ragged else table


def _csv_rows(
    file: IO[str], name: str, delimiter: str, padded: bool, first: int
) -> Iterator[tuple[int, list[str]]]:
    lines = islice(_lines(file, name), first - 1, None)
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True), first
    before: list[str] = []
    doubtful, long_rows = [], 0
    try:
        for cells in reader:
            if (last := reader.line_num + first - 1) > start:
                if _is_several_rows(cells, delimiter):
                    raise csv.Error(_RUNS_ON.format(last))
                long_rows += 1
                if _may_be_several_rows(cells, before, delimiter, padded):
                    doubtful.append((start, last))
            if any(map(str.strip, cells)):
                yield start, (before := cells)
            start = last + 1
        # Where many cells have line breaks, a few of them look so by chance.
        if len(doubtful) > _BY_CHANCE * long_rows:
            start, last = doubtful[0]
            raise csv.Error(_RUNS_ON.format(last))
    except csv.Error as error:
        raise InputError(f"{name}, line {start}: a quoted field is broken: {error}") from None


def _may_be_several_rows(cells: list[str], before: list[str], delimiter: str, padded: bool) -> bool:
    """Whether each line splits into a row whose cells begin with a space only where real ones do."""
    spaced = {at for row in (cells, before) for at, cell in enumerate(row) if padded or cell[:1] == " "}
    text = "\0".join(cell.replace(delimiter, "\0") if "\n" in cell else cell for cell in cells)
    rows = [line.split("\0") for line in text.split("\n") if line]
    return len(rows) > 1 and all(
        len(row) == len(cells) > 2 and all(at in spaced for at, cell in enumerate(row) if cell[:1] == " ")
        for row in rows
    )


def _is_several_rows(cells: list[str], delimiter: str) -> bool:
    """Two stray quotes join all the lines between them. In prose, a space follows a comma."""
    separator = re.compile(f"{re.escape(delimiter)}(?! )")
    lines = [line for line in "\0".join(separator.sub("\0", cell) for cell in cells).split("\n") if line]
    tight = [line.count("\0") for line in lines]
    # Cells may begin with a space too. Then it takes a whole line between the quotes to tell.
    spaced = [count and count + line.count(delimiter) for count, line in zip(tight, lines, strict=True)]
    separators = {len(cells) - 1}
    alike = set(tight) == separators or (len(lines) > 2 and set(spaced) == separators)
    return alike and len(cells) > 2 and len(lines) > 1


def _read_parquet(file: IO[bytes], name: str) -> Iterator[Table]:
    import pyarrow
    import pyarrow.parquet

    try:
        yield from tables_of_arrow(pyarrow.parquet.ParquetFile(file).iter_batches(CHUNK_ROWS), name)
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InputError(f"{name}: not a readable Parquet file: {error}") from None
