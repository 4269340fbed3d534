"""A disk cache of remote files, with one size limit for all the processes on the machine."""

import sqlite3
import threading
from contextlib import suppress
from pathlib import Path

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 4000000;
CREATE TABLE IF NOT EXISTS files (key TEXT PRIMARY KEY, owner TEXT, content BLOB);
CREATE INDEX IF NOT EXISTS by_owner ON files (owner);
"""
_SIZE_QUERY = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
_ALL_ROWS_QUERY = "SELECT rowid FROM files"
_OTHER_OWNERS_QUERY = f"{_ALL_ROWS_QUERY} WHERE owner < ?1 OR owner > ?1"  # != would skip the index
_EVICTION_BATCH_SIZE = 64


class BoundedCache:
    """A cache that, when full, evicts other owners' entries and then stops accepting new ones.

    Under shuffled epochs, least-recently-used eviction would have a far lower hit rate.
    """

    def __init__(self, path: Path, max_bytes: float, owner: str) -> None:
        self._max_bytes = max_bytes
        self._owner = owner
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        with self._database:  # `max_bytes` may be lower than when the cache was filled
            while self._get_size() > max_bytes and (
                self._evict(_OTHER_OWNERS_QUERY, owner) or self._evict(_ALL_ROWS_QUERY)
            ):
                self._database.commit()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            rows = self._database.execute("SELECT content FROM files WHERE key = ?", [key])
            return next((bytes(content) for (content,) in rows.fetchall()), None)

    def put(self, key: str, content: bytes) -> None:
        """Store `content` if it fits. A full cache or disk is not an error."""
        with self._lock, suppress(sqlite3.OperationalError), self._database:
            while self._get_size() + len(content) > self._max_bytes:
                if not self._evict(_OTHER_OWNERS_QUERY, self._owner):
                    return
                self._database.commit()
            self._database.execute(
                "INSERT OR IGNORE INTO files VALUES (?, ?, ?)", [key, self._owner, content]
            )

    def _get_size(self) -> int:
        return int(self._database.execute(_SIZE_QUERY).fetchall()[0][0])

    def _evict(self, row_query: str, *parameters: str) -> bool:
        """Delete a batch of the rows that `row_query` selects. Return False if there were none."""
        statement = f"DELETE FROM files WHERE rowid IN ({row_query} LIMIT {_EVICTION_BATCH_SIZE})"
        return self._database.execute(statement, parameters).rowcount > 0
