"""Where tables come from: a file, a folder, an address, the hub, or memory."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from hetrlhf.addresses import public_name
from hetrlhf.errors import InputError
from hetrlhf.feedback.io import polis, tldr
from hetrlhf.feedback.io.downloads import downloaded
from hetrlhf.feedback.io.folders import SPLIT_WORD, table_files
from hetrlhf.feedback.io.formats import read_table, table_suffix
from hetrlhf.feedback.io.tables import (
    CHUNK_ROWS,
    Coded,
    Table,
    column_name,
    column_names,
    tables_of_arrow,
    tables_of_rows,
)

logger = logging.getLogger(__name__)

Source = Any
"""A path, an address, a hub name (`owner/name[:subset]`), a Dataset(Dict), a DataFrame or rows."""


def source_name(source: Source) -> str:
    """For messages, reports and configs."""
    return public_name(str(source)) if isinstance(source, str | os.PathLike) else "the data"


def read_source(source: Source) -> Iterator[Table]:
    """All of a source's rows, in order, in chunks."""
    if not isinstance(source, str | os.PathLike):
        yield from _read_object(source, source_name(source))
        return
    name, path = str(source), Path(source).expanduser()
    if "://" in name:
        yield from _read_address(name)
    elif path.exists() and (export := polis.export_at(path)):
        yield polis.read_export(export)
    elif path.is_dir():
        yield from tldr.without_repeats(_read_folder(path))
    elif path.exists():
        yield from read_table(path)
    elif name in tldr.RELEASES:
        files = (_read_address(address, lasting=True) for address in tldr.RELEASES[name])
        yield from tldr.without_repeats(chain.from_iterable(files))
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name) and not table_suffix(name):
        tables = _read_hub(name)
        yield from map(tldr.with_our_prompts, tables) if name == tldr.POSTS else tables
    else:
        raise InputError(f"{source_name(source)}: no such file or folder")


def own_columns(source: Source, names: Sequence[str] | str, rows: int) -> dict[str, list[Any]]:
    """These columns as they are written, from a table that was read as so many `rows`."""
    listed = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    found: dict[str, list[Any]] = {name: [] for name in listed}
    for table in read_source(source) if found else ():
        for name, cells in found.items():
            if column_name(name) not in table.columns:
                raise InputError(f"{table.name}: it has no column '{name}' to keep")
            cells.extend(Coded.of(table.columns[column_name(name)]))
    if any(len(cells) != rows for cells in found.values()):
        raise InputError(f"{source_name(source)}: its rows do not each give one result, so none can be kept")
    return found


def _read_folder(folder: Path) -> Iterator[Table]:
    for path, split in table_files(folder).items():
        marked = True
        for table in read_table(path):
            marked = bool(split) or "split" in table.columns
            yield _in_split(table, split)
        if not marked and SPLIT_WORD.search(str(path.relative_to(folder)).lower()):
            logger.warning(f"{path}: its name is not a split's, such as test.csv, so its rows may train.")


def _read_object(source: Any, name: str) -> Iterator[Table]:
    if isinstance(source, Table):
        yield source
    elif isinstance(source, Mapping):
        for part, dataset in source.items():
            for table in _read_object(dataset, f"{name} ({part})"):
                yield _in_split(table, _split_of(str(part)))
    elif hasattr(source, "with_format"):
        yield from tables_of_arrow(source.with_format("arrow").iter(CHUNK_ROWS), name)
    elif hasattr(source, "notna"):
        source = source.reset_index([level for level in source.index.names if level not in (None, *source)])
        column_names(list(source), name)  # of two with one name, pandas would drop the first
        rows = source.astype(object).where(source.notna(), None).to_dict("records")
        yield from (replace(table, typed=False) for table in tables_of_rows(rows, name))
    elif hasattr(source, "to_batches"):
        yield from tables_of_arrow(source.to_batches(CHUNK_ROWS), name)
    elif isinstance(source, Iterable):
        yield from tables_of_rows(source, name)
    else:
        raise InputError(f"{name} must be a path, a table or rows, not {type(source).__name__}")


def _split_of(part: str) -> str | None:
    """The parts of a hub dataset or a `DatasetDict` are splits, with names such as `test` or `test_prefs`."""
    found = SPLIT_WORD.match(part.lower())
    return found[1] if found else None


def _in_split(table: Table, split: str | None) -> Table:
    if split is None or "split" in table.columns:
        return table
    return replace(table, columns={**table.columns, "split": [split] * len(table)})


def _read_address(address: str, lasting: bool = False) -> Iterator[Table]:
    with downloaded(address, lasting) as path:
        yield from read_table(path, public_name(address))


def _read_hub(name: str) -> Iterator[Table]:
    import datasets

    repository, _, subset = name.partition(":")
    try:
        builder = datasets.load_dataset_builder(repository, subset or None)
        files = [(str(part), each) for part, own in (builder.config.data_files or {}).items() for each in own]
        # `datasets` guesses the types in text files: 007 would become 7, and the response None a blank.
        guessed = builder.name in ("csv", "json") and not getattr(builder.config, "field", None)
        ours = guessed and all(table_suffix(address) for _, address in files)
        parts = None if ours else datasets.load_dataset(repository, subset or None)
    except Exception as error:
        cause = f"no such file or folder, and the hub did not give it: {_first_line(error)}"
        raise InputError(f"{name}: {cause}") from None
    if parts is not None:
        yield from _read_object(parts, name)
        return
    for part, address in files:
        yield from (_in_split(table, _split_of(part)) for table in _read_address(address))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
