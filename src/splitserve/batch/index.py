"""A batch's requests, and where each one's result is. It is a temporary database, so that memory is bounded.

It is rebuilt on every run: the output file is the only thing that is stored.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from splitserve.batch.input_file import BatchError, BatchRequest

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE requests (line INTEGER PRIMARY KEY, key TEXT UNIQUE, custom_id TEXT, url, body, error);
    CREATE UNIQUE INDEX custom_ids ON requests (custom_id) WHERE custom_id != 'null';
    CREATE TABLE copies (digest BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID;
    CREATE TABLE results (line INTEGER PRIMARY KEY, start INTEGER, size INTEGER, failed INTEGER);
"""
_UNANSWERED = "FROM requests WHERE line NOT IN (SELECT line FROM results)"


class ByteRange(NamedTuple):
    """Of the output file, in bytes."""

    start: int
    size: int


class BatchIndex:
    """A request's key is a digest of its content, so it survives edits to the other lines."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # on disk, and unlinked from the start
        self._db.executescript(_TABLES)
        self.total = 0

    def add(self, requests: Iterable[BatchRequest]) -> None:
        for request in map(self._unless_repeated, requests):
            custom_id, error = json.dumps(request.custom_id), request.error and json.dumps(request.error)
            row = request.line, self._key(request), custom_id, request.url, request.body, error
            self._db.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?)", row)
            self.total += 1

    def line_of(self, key: str) -> int | None:
        row = self._db.execute("SELECT line FROM requests WHERE key = ?", (key,)).fetchone()
        return None if row is None else int(row[0])

    def record(self, line: int, extent: ByteRange, *, failed: bool) -> bool:
        """False if that line has a result already."""
        row = line, *extent, failed
        return self._db.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", row).rowcount > 0

    def forget_results(self) -> None:
        self._db.execute("DELETE FROM results")

    def counts(self) -> tuple[int, int]:
        """Requests with a result, and those of them that failed."""
        done, failed = self._db.execute("SELECT count(*), total(failed) FROM results").fetchone()
        return done, int(failed)

    def unanswered(self, *, invalid: bool) -> Iterator[tuple[str, BatchRequest]]:
        """Keys and requests, in the input's order. Results may be recorded meanwhile."""
        query = f"SELECT * {_UNANSWERED} AND line > ? AND (error IS NOT NULL) = ? ORDER BY line LIMIT 1"
        line = 0
        while row := self._db.execute(query, (line, invalid)).fetchone():
            line, key, custom_id, url, body, error = row
            error = error and BatchError(*json.loads(error))
            yield key, BatchRequest(line, json.loads(custom_id), url, body, error)

    def byte_ranges(self) -> Iterator[ByteRange]:
        """The results, in the input's order."""
        return map(ByteRange._make, self._db.execute("SELECT start, size FROM results ORDER BY line"))

    def close(self) -> None:
        self._db.close()

    def _unless_repeated(self, request: BatchRequest) -> BatchRequest:
        """A repeat loses its id, or its error would hide the first one's result from a reader by id."""
        query = "SELECT line FROM requests WHERE custom_id = ? AND custom_id != 'null'"
        first = self._db.execute(query, (json.dumps(request.custom_id),)).fetchone()
        if first is None:
            return request
        reason = f"the custom_id {request.custom_id!r} is already that of line {first[0]}."
        error = BatchError("duplicate_custom_id", reason)
        return BatchRequest(request.line, None, "", ascii(request.custom_id).encode(), error)

    def _key(self, request: BatchRequest) -> str:
        head = json.dumps([request.custom_id, request.url, request.error and request.error.code])
        digest = hashlib.sha256(head.encode() + request.body)
        if request.custom_id is None:  # only these can be alike
            count = "INSERT INTO copies VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET count = count + 1"
            self._db.execute(count, (digest.digest(),))
            copies = self._db.execute("SELECT count FROM copies WHERE digest = ?", (digest.digest(),))
            digest.update(b"%d" % copies.fetchone())
        return digest.hexdigest()[:32]
