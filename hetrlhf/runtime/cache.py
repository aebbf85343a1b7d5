"""The disk cache of frozen layers' output."""

import logging
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import torch
import xxhash
from torch import Tensor

from hetrlhf.files import cache_folder

logger = logging.getLogger(__name__)

_MAPPED_BYTES = 256 * 2**20  # mapped pages count as resident memory, so the mapping is bounded
_MOST_RESERVED_BYTES = 10e9  # the last twentieth of a disk is left to the run, up to this much
_WORDS = 1021  # a prime, so that no row of a matrix lines up with a row of its fingerprint
_TURN = threading.Lock()  # SQLite waits for a busy file by sleeping, which leaves a core idle


def raw_bytes(tensor: Tensor) -> memoryview:
    return memoryview(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())


def fingerprint(weight: Tensor) -> bytes:
    """The same on any device. Rows and columns of its bits are summed there, so that little leaves a GPU."""
    raw = weight.detach().contiguous().view(-1).view(torch.uint8)
    whole = len(raw) - len(raw) % (8 * _WORDS)
    words = raw[:whole].clone() if raw.storage_offset() % 8 else raw[:whole]
    table = words.view(torch.int64).view(-1, _WORDS)
    digest = xxhash.xxh3_128(raw_bytes(raw[whole:]))
    for sums in (table.sum(0), table.sum(1)) if whole else ():
        digest.update(raw_bytes(sums))
    return digest.digest()


class StateCache:
    """Tensors by the token ids that gave them, in one memory-mapped SQLite file for each trunk.

    SQLite makes writes atomic and lets runs share the file. The cache is only ever an economy: a
    damaged entry is a miss, and one that cannot be written is dropped.
    """

    def __init__(self, trunk: str, dtype: torch.dtype, budget_bytes: float) -> None:
        self.path = cache_folder() / "trunks" / f"{trunk}.sqlite"
        self.dtype, self.budget_bytes = dtype, budget_bytes
        self._warned = False

    def get(self, keys: Iterable[tuple[bytes, bytes]]) -> dict[tuple[bytes, bytes], Tensor]:
        """The flat tensors of those keys that are stored."""
        found = {}
        if self.path.exists():
            with self._errors_absorbed(), self._connect() as database:
                os.utime(self.path)
                for key in keys:
                    digest = _digest(key)
                    row = database.execute("SELECT sum, data FROM states WHERE key = ?", (digest,)).fetchone()
                    if row and isinstance(row[1], bytes) and row[0] == _digest((digest, row[1])):
                        found[key] = torch.frombuffer(bytearray(row[1]), dtype=self.dtype)
        return found

    def put(self, entries: Mapping[tuple[bytes, bytes], Tensor]) -> None:
        with self._errors_absorbed():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            wanted, disk = (
                sum(tensor.nbytes for tensor in entries.values()),
                shutil.disk_usage(self.path.parent),
            )
            if disk.free - wanted < min(disk.total / 20, _MOST_RESERVED_BYTES):
                self._warn("the disk is nearly full")
                return
            if not self._make_room(wanted):
                self._warn(f"it is full at {self.budget_bytes / 1e9:g} GB (see `cache_gb`)")
                return
            with self._connect() as database, database:
                for key, tensor in entries.items():
                    digest, data = _digest(key), raw_bytes(tensor)
                    row = (digest, _digest((digest, data)), data)
                    database.execute("INSERT OR REPLACE INTO states VALUES (?, ?, ?)", row)

    def _make_room(self, wanted: int) -> bool:
        """Evict other trunks, least recently used first. Ours stays: an epoch rereads it in a cycle."""
        files = {path: path.stat() for path in self.path.parent.glob("*.sqlite")}
        if wanted + (files[self.path].st_size if self.path in files else 0) > self.budget_bytes:
            return False
        excess = wanted + sum(stat.st_size for stat in files.values()) - self.budget_bytes
        for path in sorted(files.keys() - {self.path}, key=lambda path: files[path].st_mtime):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= files[path].st_size
        return True

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with _TURN, closing(sqlite3.connect(self.path, timeout=60)) as database:
            # Checksums catch what a power cut leaves, so there is no need to wait for the disk.
            database.executescript(
                f"PRAGMA page_size = 65536; PRAGMA synchronous = OFF; PRAGMA mmap_size = {_MAPPED_BYTES};"
                "CREATE TABLE IF NOT EXISTS states (key BLOB PRIMARY KEY, sum BLOB, data BLOB);"
            )
            yield database

    @contextmanager
    def _errors_absorbed(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            self._warn(str(error))
        except sqlite3.DatabaseError:
            with suppress(OSError):
                self.path.unlink()

    def _warn(self, cause: str) -> None:
        if not self._warned:
            logger.warning(f"The cache in {self.path.parent} is not keeping everything: {cause}.")
        self._warned = True


def _digest(parts: tuple[bytes, bytes | memoryview]) -> bytes:
    digest = xxhash.xxh3_128(parts[0], seed=len(parts[0]))
    digest.update(parts[1])
    return digest.digest()
