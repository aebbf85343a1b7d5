"""Writing files and folders so that a reader never sees half of one, and nobody's work is replaced."""

import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import orjson

from hetrlhf.addresses import is_address
from hetrlhf.errors import InputError

_NOT_JSON = (".csv", ".tsv", ".parquet", ".xlsx", ".gz")
_SCRATCH = re.compile(r"(\..*\.[0-9a-f]{8}\.partial)(\.lock)?")
# The fields of a line of `score`, `ask` and `pool`, in order. One field more may be somebody's label.
_OUTPUT_LINES = re.compile(
    r"reward( reward_interval)?( axes)?"
    r"|chosen_reward rejected_reward probability( chosen_interval rejected_interval)?"
    r"|prompt response_a response_b annotator information( \S+_a \S+_b)*"
    r"|prompt responses pooled costs( log_costs)?"
)
_RESPONSE_LINES = re.compile(r"prompt response( annotator)?")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hetrlhf"
    return Path(os.environ.get("HETRLHF_CACHE") or default).expanduser()


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path to fill with a file or folder; it becomes `path` if the block succeeds.

    An empty folder that is there already is filled and not replaced: it may be the current folder or a
    mount, and has its own permissions.
    """
    path = Path(path).resolve()
    home = path if path.is_dir() else path.parent
    home.mkdir(parents=True, exist_ok=True)
    with _held(home / f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial", timeout=-1) as scratch:
        yield scratch
        if home == path:
            require_unused(path)
            for entry in sorted(scratch.iterdir()):
                entry.rename(path / entry.name)
        else:
            scratch.replace(path)


def remove_abandoned(folder: Path) -> None:
    """Delete what killed writers have left in `folder`. One that is alive still holds its lock."""
    for name in {found[1] for path in folder.glob(".*") if (found := _SCRATCH.fullmatch(path.name))}:
        with suppress(OSError), _held(folder / name, timeout=0):
            pass


def require_unused(folder: str | Path, ignored: Collection[str] = ()) -> None:
    """Refuse, before any work is done, an output folder that cannot be written or holds something."""
    require_writable(folder)
    path = Path(folder)
    others = (each for each in path.glob("*") if not (each.name in ignored or _SCRATCH.fullmatch(each.name)))
    if path.exists() and (not path.is_dir() or any(others)):
        raise InputError(f"{folder} already exists and is never overwritten; choose another folder")


def require_output_file(out: str | Path | None, *inputs: object) -> None:
    """Refuse, before any work is done, a misleading name, or to replace anything but an earlier output."""
    if out is None:
        return
    if Path(out).suffix.lower() in _NOT_JSON:
        raise InputError(f"{out}: the output is JSON text, so name it .jsonl or .json")
    if os.path.exists(out):  # noqa: PTH110 (a Path raises on a name that is too long)
        _require_replaceable(Path(out), inputs)
    require_writable(out)


def require_writable(out: str | Path) -> None:
    """Try writing where `out` will be, since permissions alone do not tell; and tidy that place."""
    if is_address(str(out)):
        raise InputError(f"{out} is an address, and outputs are written only to disk")
    try:
        path = Path(out).resolve()
        with suppress(FileNotFoundError):
            path.stat()  # `exists` hides a name that is too long, and a loop of links
        home = path if path.is_dir() else next(folder for folder in path.parents if folder.exists())
        tempfile.TemporaryFile(dir=home).close()
    except (OSError, RuntimeError) as error:  # the second is Python 3.12's, for a loop of links
        raise InputError(f"{out} cannot be written: {getattr(error, 'strerror', error)}") from None
    if any(folder.name == "model" and (folder / "model.json").is_file() for folder in path.parents):
        raise InputError(f"{out} is inside a run's model, which would then count as damaged")
    for folder in {home, path.parent}:
        remove_abandoned(folder)


def write_json(path: str | Path, value: Any) -> None:
    """Write indented JSON; NaN and infinities become null."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    with atomic(path) as scratch:
        scratch.write_bytes(orjson.dumps(value, option=options))


def write_json_lines(path: str | Path, rows: Iterable[Any], generated: bool = False) -> None:
    lines = (orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY) for row in rows)
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.writelines(_sealed(line) if generated else line + b"\n" for line in lines)


def _sealed(line: bytes) -> bytes:
    """With its checksum in white space, which JSON ignores: a response may be a person's, or edited."""
    checksum = zlib.crc32(line)
    return line + bytes(b" \t"[checksum >> bit & 1] for bit in range(16)) + b"\n"


@contextmanager
def _held(scratch: Path, timeout: float) -> Iterator[Path]:
    """Own a scratch path, and delete it at the end. The operating system frees a killed process's lock."""
    lock = scratch.with_name(f"{scratch.name}.lock")
    with filelock.FileLock(lock, timeout=timeout):
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.unlink(missing_ok=True)
            with suppress(OSError):  # Windows deletes it on release
                lock.unlink()


def _require_replaceable(out: Path, inputs: Iterable[object]) -> None:
    if not out.is_file():
        raise InputError(f"{out} is a {'folder' if out.is_dir() else 'device or pipe'}; the output is a file")
    for source in inputs:
        if isinstance(source, str | Path) and out.resolve().is_relative_to(
            Path(source).expanduser().resolve()
        ):
            raise InputError(f"{out} is also the input, or in its folder; choose another output file")
    if not _is_output(out):
        raise InputError(
            f"{out} holds answers or other work that hetrlhf did not write, and is never overwritten; "
            "choose another output file"
        )


def _is_output(path: Path) -> bool:
    """Whether the file is empty, or just as a command wrote it."""
    with path.open("rb") as file, suppress(ValueError, TypeError):
        if file.read(2) == b"{\n":
            metrics = orjson.loads(b"{" + file.read())
            return "split" in metrics and isinstance(metrics.get("records", metrics.get("prompts")), int)
        file.seek(0)
        for line in file:
            fields = " ".join(dict.keys(orjson.loads(line)))
            generated = _RESPONSE_LINES.fullmatch(fields) and line == _sealed(line.rstrip())
            if not (generated or _OUTPUT_LINES.fullmatch(fields)):
                return False
        return True
    return False
