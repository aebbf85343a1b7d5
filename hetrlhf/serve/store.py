"""The server's SQLite file: answers, people's links, and the weights that follow from the answers."""

import hashlib
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hetrlhf.errors import InputError
from hetrlhf.feedback.io.stored_answers import APPLICATION_ID, STORE_VERSION, STORES, require_store

_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {STORE_VERSION};
CREATE TABLE answers (
    annotator TEXT NOT NULL, key_a INTEGER NOT NULL, key_b INTEGER NOT NULL, choice TEXT, predicted REAL,
    prompt TEXT NOT NULL, response_a TEXT NOT NULL, response_b TEXT NOT NULL,
    time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE UNIQUE INDEX once ON answers (annotator, min(key_a, key_b), max(key_a, key_b));
CREATE TABLE links (digest BLOB PRIMARY KEY, annotator TEXT NOT NULL);
CREATE INDEX owners ON links (annotator);
CREATE TABLE weights (annotator TEXT PRIMARY KEY, run TEXT NOT NULL, weights BLOB NOT NULL);
COMMIT;
"""
_PAIR = "annotator = :name AND min(key_a, key_b) = min(:a, :b) AND max(key_a, key_b) = max(:a, :b)"


class Answer(NamedTuple):
    key_a: int  # of the response that was shown first
    key_b: int
    choice: str | None  # a, b or tie; None for a skip
    predicted: float | None  # the chance of a, before this answer was known
    prompt: str
    response_a: str
    response_b: str


class Store:
    """A method returns once its change is on the disk. With no `path`, nothing is kept."""

    def __init__(self, path: str | Path | None) -> None:
        if path is not None:
            if Path(path).suffix.lower() not in STORES:
                raise InputError(f"{path}: a store's name ends in {' or '.join(STORES)}")
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).touch(0o600)
        self._turn = threading.Lock()
        self._database = database = sqlite3.connect(path or ":memory:", timeout=60, check_same_thread=False)
        try:
            # With a rollback journal the one file holds every answer, so it is safe to copy alone.
            database.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            if not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
                database.executescript(_SCHEMA)
            require_store(database, path)
        except sqlite3.Error as error:
            raise InputError(f"{path}: cannot be a store: {error}") from None

    def answers(self, annotator: str) -> list[Answer]:
        query = f"SELECT {', '.join(Answer._fields)} FROM answers WHERE annotator = ? ORDER BY rowid"
        with self._transaction() as database:
            return [Answer(*row) for row in database.execute(query, (annotator,))]

    def add(self, annotator: str, answer: Answer) -> None:
        """A person has one answer to a pair: their latest."""
        columns, places = ", ".join(Answer._fields), ", ?" * len(answer)
        with self._transaction(changing=annotator) as database:
            database.execute(
                f"INSERT OR REPLACE INTO answers (annotator, {columns}) VALUES (?{places})",
                (annotator, *answer),
            )

    def remove(self, annotator: str, key_a: int, key_b: int) -> None:
        with self._transaction(changing=annotator) as database:
            database.execute(
                f"DELETE FROM answers WHERE {_PAIR}", {"name": annotator, "a": key_a, "b": key_b}
            )

    def answered_pairs(self) -> list[tuple[int, int, int]]:
        """The keys of each pair, and how many people have answered it."""
        query = "SELECT min(key_a, key_b), max(key_a, key_b), count(choice) FROM answers GROUP BY 1, 2"
        with self._transaction() as database:
            return database.execute(query).fetchall()

    def people(self) -> dict[str, int]:
        """Everyone with a link or an answer, and how many answers they gave."""
        both = "SELECT annotator, choice FROM answers UNION ALL SELECT annotator, NULL FROM links"
        with self._transaction() as database:
            return dict(database.execute(f"SELECT annotator, count(choice) FROM ({both}) GROUP BY 1"))

    def delete(self, annotator: str) -> bool:
        """Overwrite all that is kept of a person; False if there was nothing."""
        with self._transaction(changing=annotator) as database:
            queries = (f"DELETE FROM {table} WHERE annotator = ?" for table in ("answers", "links"))
            return sum(database.execute(query, (annotator,)).rowcount for query in queries) > 0

    def new_link(self, annotator: str) -> str:
        """This person's key. Only its digest is kept, so a copy of the store opens nothing."""
        key = secrets.token_urlsafe(24)
        with self._transaction() as database:
            database.execute("INSERT INTO links VALUES (?, ?)", (_digest(key), annotator))
        return key

    def owner_of(self, key: str) -> str | None:
        with self._transaction() as database:
            row = database.execute("SELECT annotator FROM links WHERE digest = ?", (_digest(key),)).fetchone()
        return row and row[0]

    def weights(self, annotator: str, run: str) -> bytes | None:
        query = "SELECT weights FROM weights WHERE annotator = ? AND run = ?"
        with self._transaction() as database:
            row = database.execute(query, (annotator, run)).fetchone()
        return row and row[0]

    def keep_weights(self, annotator: str, run: str, weights: bytes) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO weights VALUES (?, ?, ?)", (annotator, run, weights))

    @contextmanager
    def _transaction(self, changing: str | None = None) -> Iterator[sqlite3.Connection]:
        """The weights of a person whose answers are `changing` go with the same commit."""
        with self._turn, self._database as database:
            if changing is not None:
                database.execute("DELETE FROM weights WHERE annotator = ?", (changing,))
            yield database


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
