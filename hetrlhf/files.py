"""Writing files and folders so that a reader never sees half of one."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from hetrlhf.errors import InputError

_NOT_JSON = (".csv", ".tsv", ".parquet", ".xlsx", ".gz")


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path to fill with a file or folder; it becomes `path` if the block succeeds."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.unlink(missing_ok=True)


def require_unused(folder: str | Path) -> None:
    """Refuse an output folder that already holds something."""
    folder = Path(folder)
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is never overwritten; choose another folder")


def require_output_file(out: str | Path | None, *inputs: object) -> None:
    """Refuse, before any work is done, a misleading name, or to replace an input or what is no file."""
    if out is not None and Path(out).suffix.lower() in _NOT_JSON:
        raise InputError(f"{out}: the output is JSON text, so name it .jsonl or .json")
    if out is None or not (path := Path(out).resolve()).exists():
        return
    if not path.is_file():
        raise InputError(
            f"{out} is a {'folder' if path.is_dir() else 'device or pipe'}; the output is a file"
        )
    for source in inputs:
        if isinstance(source, str | Path) and path.is_relative_to(Path(source).expanduser().resolve()):
            raise InputError(f"{out} is also the input, or in its folder; choose another output file")


def write_json(path: str | Path, value: Any) -> None:
    """Write indented JSON; NaN and infinities become null."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    with atomic(path) as scratch:
        scratch.write_bytes(orjson.dumps(value, option=options))


def write_json_lines(path: str | Path, rows: Iterable[Any]) -> None:
    options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.writelines(orjson.dumps(row, option=options) for row in rows)
