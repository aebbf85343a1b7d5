"""Which files of a folder are read, and which splits their names mark."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.formats import SUFFIXES, table_suffix

logger = logging.getLogger(__name__)

SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|eval|test)(?:ing|uation)?(?![a-z])")
_SPLIT_NAME = re.compile(rf"(?:split=)?{SPLIT_WORD.pattern}(?:[-_. ]?\d+(?:-of-\d+(?:-[0-9a-f]+)?)?)?")
_PRISM = {"conversations.jsonl", "utterances.jsonl"}
_WITHOUT_ROWS = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|notes|requirements)(\.txt)?|makefile"
    r"|(dataset_infos?|dataset_dict)\.json|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|pdf|docx?|html|bib|cff|png|jpe?g|gif|svg|py|pyc|ipynb|r|sh|ya?ml|toml|lock)"
)


def table_files(folder: Path) -> dict[Path, str | None]:
    """Each table in a folder, with the split that its name marks. Nothing that may hold rows is skipped."""
    names = sorted(path.relative_to(folder) for path in _visible_files(folder))
    skipped = [name for name in names if _holds_no_rows(folder / name)]
    names = sorted({*names} - {*skipped})
    if {name.name for name in names} >= _PRISM:
        logger.info(f"{folder}: of PRISM's files, only utterances.jsonl is read: it has every rating.")
        names = [name for name in names if name.name == "utterances.jsonl"]
    if unread := [name for name in names if not table_suffix(name)]:
        raise InputError(
            f"{folder}: {_listed(unread)} may hold rows, and cannot be read; save each as one of "
            f"{', '.join(SUFFIXES)}, or move it out of the folder"
        )
    if not names:
        raise InputError(f"{folder}: the folder holds no JSON, CSV, TSV, Parquet or Excel file")
    if skipped:
        logger.info(f"{folder}: not read, since they are no tables: {_listed(skipped)}.")
    splits = _named_splits([name.as_posix().lower().removesuffix(".gz").rpartition(".")[0] for name in names])
    return {folder / name: split for name, split in zip(names, splits, strict=True)}


def _named_splits(names: Sequence[str]) -> Iterator[str | None]:
    """`test`, `test-0001` and `test/week2` are test rows. So is `votes_test`, if there is a `votes_train`."""
    patterns = [SPLIT_WORD.sub("*", name) for name in names]
    words = [SPLIT_WORD.findall(name) for name in names]
    trained = {pattern for pattern, own in zip(patterns, words, strict=True) if own[-1:] == ["train"]}
    for name, pattern, own in zip(names, patterns, words, strict=True):
        whole = [found[1] for part in name.split("/") if (found := _SPLIT_NAME.fullmatch(part))]
        marks = whole or (own if pattern in trained and patterns.count(pattern) > 1 else [])
        yield marks[-1] if marks else None


def _visible_files(folder: Path) -> Iterator[Path]:
    """Linked folders too, each once."""

    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        again = (place := Path(parent).resolve()) in seen
        seen.add(place)
        folders[:] = [] if again else sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in files if not (again or name.startswith((".", "~$"))))


def _holds_no_rows(path: Path) -> bool:
    blank = not table_suffix(path) and path.is_file() and not path.stat().st_size
    of_a_dataset = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return blank or of_a_dataset or bool(_WITHOUT_ROWS.fullmatch(path.name.lower()))


def _listed(names: Sequence[Path]) -> str:
    return ", ".join(map(str, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
