"""Where tables come from: a file, a folder, an address, the hub, or memory."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetrlhf.errors import InputError
from hetrlhf.feedback import tldr
from hetrlhf.feedback.formats import read_table, table_suffix
from hetrlhf.feedback.tables import CHUNK_ROWS, Table, tables_of_arrow, tables_of_rows

Source = Any
"""A path, an address, a hub name (`owner/name[:subset]`), a Dataset(Dict), a DataFrame or rows."""

_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|eval|test)(?:ing|uation)?(?![a-z])")
_DATASET_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def source_name(source: Source) -> str:
    """For messages and reports; without an address's query, which may hold a key."""
    name = str(source) if isinstance(source, str | os.PathLike) else "the data"
    return name.partition("?")[0] if "://" in name else name


def read_source(source: Source) -> Iterator[Table]:
    """All of a source's rows, in order, in chunks."""
    if not isinstance(source, str | os.PathLike):
        yield from _read_object(source, source_name(source))
        return
    name, path = str(source), Path(source).expanduser()
    if path.is_dir():
        yield from _read_folder(path)
    elif path.exists():
        yield from read_table(path)
    elif name in tldr.RELEASES:
        for address in tldr.RELEASES[name]:
            yield from _read_address(address)
    elif "://" in name:
        # `datasets` takes a file without an ETag to be unchanged for ever.
        yield from _read_address(name, afresh=not name.startswith("hf://"))
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name) and not table_suffix(name):
        tables = _read_hub(name)
        yield from map(tldr.with_our_prompts, tables) if name == tldr.POSTS else tables
    else:
        raise InputError(f"{name}: no such file or folder")


def _read_folder(folder: Path) -> Iterator[Table]:
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if table_suffix(path)
        and path.is_file()
        and path.name not in _DATASET_METADATA
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise InputError(f"{folder}: the folder holds no JSON, CSV, TSV or Parquet file")
    for path in paths:
        for table in read_table(path):
            yield _split_by_name(table, str(path.relative_to(folder)))


def _read_object(source: Any, name: str) -> Iterator[Table]:
    if isinstance(source, Mapping):
        for part, dataset in source.items():
            for table in _read_object(dataset, f"{name} ({part})"):
                yield _split_by_name(table, str(part))
    elif hasattr(source, "with_format"):
        yield from tables_of_arrow(source.with_format("arrow").iter(CHUNK_ROWS), name)
    elif hasattr(source, "notna"):
        rows = source.astype(object).where(source.notna(), None).to_dict("records")
        yield from tables_of_rows(rows, name)
    else:
        yield from tables_of_rows(source, name)


def _split_by_name(table: Table, name: str) -> Table:
    """The rows of `test.csv` in a folder, or of a hub `test` split, are test rows."""
    named = _SPLIT_IN_NAME.findall(name.lower())
    if not named or "split" in table.columns:
        return table
    return replace(table, columns={**table.columns, "split": [named[-1]] * len(table)})


def _read_address(address: str, afresh: bool = False) -> Iterator[Table]:
    import datasets

    name, settings = source_name(address), datasets.DownloadConfig(force_download=afresh)
    try:
        path = datasets.DownloadManager(download_config=settings).download(address)
    except Exception as error:  # each protocol raises its own kinds
        raise InputError(f"{name}: cannot be downloaded: {_first_line(error).partition('?')[0]}") from None
    return read_table(path, name)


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
        yield from (_split_by_name(table, part) for table in _read_address(address))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
