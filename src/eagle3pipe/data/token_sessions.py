"""Requests that are known by their token ids, merged wherever one continues another.

Only the longest sequences are kept, in sorted order. None of them starts with another, so a new sequence can
only be the start of the next one, or continue the one before it. That holds in any order of arrival.
"""

import pickle
import sqlite3
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace

import xxhash

from eagle3pipe.data.convert import Converter
from eagle3pipe.data.rows import BadRow, Row
from eagle3pipe.data.served import ServedRequest
from eagle3pipe.data.tally import Fate

_SCHEMA = """
CREATE TABLE sequences (number INTEGER PRIMARY KEY, tokens UNIQUE);
CREATE TABLE requests (sequence, number, entry, PRIMARY KEY (sequence, number)) WITHOUT ROWID;
CREATE TABLE answers (digest PRIMARY KEY) WITHOUT ROWID;
"""
_NEXT = "SELECT number, tokens FROM sequences WHERE tokens >= ? ORDER BY tokens LIMIT 1"
_PREVIOUS = "SELECT number, tokens FROM sequences WHERE tokens < ? ORDER BY tokens DESC LIMIT 1"

# From a session's digests and its prompt's, the digest that decides whether it is held out.
SideOf = Callable[[list[int], str], str]


class TokenSessions:
    def __init__(self, database: sqlite3.Connection, converter: Converter, side_of: SideOf) -> None:
        database.executescript(_SCHEMA)
        self._run, self._converter, self._side_of = database.execute, converter, side_of

    def enter(self, number: int, row: Row, request: ServedRequest) -> bool:
        """Add a request to the sequence that holds it. Returns whether that is a new one."""
        tokens = request.tokens.tobytes()
        sequence = self._join(tokens)
        if sequence is None:
            self._run("INSERT INTO sequences VALUES (?, ?)", (number, tokens))
        digest = xxhash.xxh3_128_digest(tokens, seed=request.start)
        is_repeat = not self._run("INSERT OR IGNORE INTO answers VALUES (?)", (digest,)).rowcount
        entry = (Row(row.file, row.number, {}), replace(request, tokens=array("I")), is_repeat)
        self._run("INSERT INTO requests VALUES (?, ?, ?)", (sequence or number, number, pickle.dumps(entry)))
        return sequence is None

    def _join(self, tokens: bytes) -> int | None:
        """Return the sequence that holds these tokens, after lengthening it if they continue it."""
        sequence, following = self._run(_NEXT, (tokens,)).fetchone() or (None, b"")
        if sequence and following.startswith(tokens):
            return sequence
        sequence, previous = self._run(_PREVIOUS, (tokens,)).fetchone() or (None, b"")
        if sequence and tokens.startswith(previous):
            self._run("UPDATE sequences SET tokens = ? WHERE number = ?", (tokens, sequence))
            return sequence
        return None

    def drain(self) -> Iterator[tuple[int, Fate]]:
        """Yield what becomes of each request, with the number of its sequence's first one."""
        for number, tokens in self._run("SELECT number, tokens FROM sequences ORDER BY number"):
            entries = self._run("SELECT entry FROM requests WHERE sequence = ? ORDER BY number", (number,))
            requests = [pickle.loads(entry) for (entry,) in entries]
            for fate in self._fates(array("I", tokens).tolist(), requests):
                yield number, fate
        self._run("DELETE FROM sequences")
        self._run("DELETE FROM requests")

    def _fates(self, tokens: list[int], entries: list[tuple[Row, ServedRequest, bool]]) -> Iterator[Fate]:
        """The longest request gets the sample. It comes last, since the caller may stop after it."""
        requests = []
        for row, request, is_repeat in entries:
            if is_repeat:
                yield Fate(row, duplicates=1)
            else:
                requests.append((row, request))
        if not requests:
            return
        requests.sort(key=lambda entry: entry[1].stop)
        try:
            converted = self._converter.convert_served(tokens, [request for _, request in requests])
        except BadRow as error:
            yield from (Fate(row, rejection=error) for row, _ in requests)
            return
        for row, request in requests[:-1]:
            yield Fate(row, merged=True, saved_tokens=min(request.stop, len(tokens)))
        session = [digest for _, request in requests for digest in request.session]
        side = self._side_of(session, converted.samples[0].prompt)
        yield Fate(requests[-1][0], converted.samples, side, fits=converted.fits)
