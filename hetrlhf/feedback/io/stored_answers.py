"""The SQLite file in which `hetrlhf serve` keeps people's answers, as a table."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.tables import CHUNK_ROWS, Table

STORES = (".sqlite", ".db")
STORE_VERSION = 1
APPLICATION_ID = int.from_bytes(b"hetr")
COLUMNS = ("annotator", "prompt", "response_a", "response_b", "choice")


def require_store(database: sqlite3.Connection, name: object) -> None:
    application, version = database.execute(
        "SELECT * FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID:
        raise InputError(f"{name}: a database, but not a store of `hetrlhf serve`")
    if version > STORE_VERSION:
        raise InputError(f"{name}: its format is version {version}; upgrade hetrlhf")


def read_store(path: str | Path, name: str) -> Iterator[Table]:
    """A chunk at a time, so that a running server is never kept waiting. A skipped pair has no choice."""
    query = (
        f"SELECT rowid, {', '.join(COLUMNS)} FROM answers WHERE rowid > ? ORDER BY rowid LIMIT {CHUNK_ROWS}"
    )
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            require_store(database, name)
            last = 0
            while rows := database.execute(query, (last,)).fetchall():
                numbers, *columns = map(list, zip(*rows, strict=True))
                yield Table(name, dict(zip(COLUMNS, columns, strict=True)), numbers, "row", typed=False)
                last = numbers[-1]
    except sqlite3.Error as error:
        raise InputError(f"{name}: cannot be read: {error}") from None
