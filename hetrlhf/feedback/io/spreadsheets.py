"""Excel workbooks as tables of text, as a CSV of each sheet would give."""

import re
import zipfile
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import IO, Any

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.headers import MOST_TITLE_ROWS, header_position
from hetrlhf.feedback.io.names import header_names
from hetrlhf.feedback.io.tables import CHUNK_ROWS, Table, column_name, column_names

SPREADSHEETS = (".xlsx", ".xlsm", ".xls")
MAX_UNPACKED_BYTES = 1_000_000_000
MAX_SHEET_CELLS = 50_000_000
_EXTENT = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_SPLIT_SHEETS = {"train", "validation", "test"}


def read_workbook(file: IO[bytes], name: str) -> Iterator[Table]:
    """Every visible sheet whose header has our names, or else the first. The others are named in a note."""
    import python_calamine as calamine

    try:
        _require_small(file, name)
        book = calamine.CalamineWorkbook.from_filelike(file)
        visible = [
            each.name for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible
        ]
        grids = {sheet: _filled(book.get_sheet_by_name(sheet, load_merged_cells=True)) for sheet in visible}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{name}: not a readable workbook: {error}") from None
    sheets = {sheet: rows for sheet, rows in grids.items() if rows}
    starts = {
        s: header_position([cells for _, cells in rows[:MOST_TITLE_ROWS]]) for s, rows in sheets.items()
    }
    ours = [s for s, rows in sheets.items() if header_names(map(column_name, rows[starts[s]][1])) > 1]
    ours = ours or list(sheets)[:1]
    passed = ", ".join(
        sheet for sheet in book.sheet_names if sheet not in ours and (sheet in sheets or sheet not in visible)
    )
    for sheet in ours:
        place, below = f"{name}, sheet {sheet}", iter(sheets[sheet][starts[sheet] :])
        number, written = next(below)
        header = column_names(written, f"{place}, row {number}")
        notes = [f"{name}: these sheets are hidden or lack our columns, and are not read: {passed}."] * bool(
            passed
        )
        notes += [f"{place}: the header is row {number}; what is above it is not read."] * bool(starts[sheet])
        while chunk := list(islice(below, CHUNK_ROWS)):
            columns = {own: [_text(cells[at]) for _, cells in chunk] for at, own in enumerate(header) if own}
            if column_name(sheet) in _SPLIT_SHEETS:
                columns.setdefault("split", [sheet] * len(chunk))
            yield Table(
                place, columns, [number for number, _ in chunk], "row", typed=False, notes=tuple(notes)
            )


def _require_small(file: IO[bytes], name: str) -> None:
    """A sheet is held as a full grid, up to its last cell."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{name}: unpacked, it is over the limit of {MAX_UNPACKED_BYTES:,} bytes")
            for each in archive.namelist():
                with archive.open(each) as part:
                    extent = _EXTENT.search(part.read(4096))
                width = reduce(lambda sum_, letter: 26 * sum_ + letter - 64, extent[1], 0) if extent else 0
                if extent and width * int(extent[2]) > MAX_SHEET_CELLS:
                    last = (extent[1] + extent[2]).decode()
                    raise InputError(
                        f"{name}: a sheet ends at {last}, over the limit of {MAX_SHEET_CELLS:,} cells"
                    )
    file.seek(0)


def _filled(sheet: Any) -> list[tuple[int, list[Any]]]:
    """The rows that hold anything, numbered. A cell that is merged over several rows is in each."""
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    return [(number, cells) for number, cells in enumerate(grid, 1) if any(cell != "" for cell in cells)]


def _text(cell: Any) -> Any:
    """A sheet keeps 15 digits. A longer whole number stays a float, so that it is refused as an id."""
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if isinstance(cell, float):
        return cell if abs(cell) > 2**53 else str(int(cell)) if cell.is_integer() else repr(cell)
    return str(cell)
