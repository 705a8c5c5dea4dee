"""What the target answered. Generation is slow and not reproducible, so this outlives any shard."""

import errno
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from eagle3pipe.samples import Tokens
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.turns import TurnJournal, turns_path
from eagle3pipe.system.errors import Damaged
from eagle3pipe.system.files import FORMAT, atomic, check_format, fingerprint, fingerprints

_SCHEMA = f"""
PRAGMA journal_mode = OFF;
CREATE TABLE sequences (
    sample_id TEXT, piece INTEGER, cut_off INTEGER, input_ids BLOB, loss_mask BLOB,
    PRIMARY KEY (sample_id, piece)
);
PRAGMA user_version = {FORMAT};
"""
# Tables that are made when they get their first row.
_UNVERIFIED = "unverified (sample_id TEXT, server TEXT, PRIMARY KEY (sample_id, server)) WITHOUT ROWID"
_REFUTED = "refuted (server TEXT PRIMARY KEY, fault TEXT)"
_LEFT = "left_to_engine (sample_id TEXT PRIMARY KEY, reason TEXT)"


def are_generated(store_inputs: dict[str, object]) -> bool:
    """Whether the target writes any of this store's answers. Only then is sampling among its inputs."""
    return "data.temperature" in store_inputs


def answers_path(run_dir: Path, store_inputs: dict[str, object]) -> Path:
    return run_dir / "answers" / f"{fingerprint(_without_layers(store_inputs))}.sqlite"


def _without_layers(store_inputs: dict[str, object]) -> dict[str, object]:
    """Stores of different layers share their answers."""
    return {name: value for name, value in store_inputs.items() if name != "model.layer_ids"}


def under_other_limits(run_dir: Path, store_inputs: dict[str, object], context: int) -> dict[int, Path]:
    """The files of answers that differ only in data.max_length, by that limit and the highest first.

    A file says nothing of itself and outlives its shards, so every limit up to the model's context is tried.
    """
    others = {path.stem: path for path in run_dir.glob("answers/*.sqlite")}
    others.pop(answers_path(run_dir, store_inputs).stem, None)
    if not others or not are_generated(store_inputs):
        return {}
    limits = range(context, 0, -1)
    names = fingerprints(_without_layers(store_inputs), "data.max_length", limits)
    return {limit: others[name] for limit, name in zip(limits, names, strict=True) if name in others}


class CutOff(IntEnum):
    """Why a conversation ended early. The numbers are stored."""

    NO = 0
    BY_LENGTH = 1  # one of the next three; the first release did not say which
    AT_MAX_NEW_TOKENS = 2
    AT_MAX_LENGTH = 3
    NO_ROOM = 4  # for a later prompt
    BY_TEMPLATE = 5  # which turned down what the target wrote
    UNKNOWN = 6  # whether there were further turns: it was recovered from a shard


@dataclass(frozen=True)
class Answer:
    sequences: list[Tokens]  # more than one where the chat template rewrites earlier turns
    cut_off: CutOff


def _has_table(database: sqlite3.Connection, name: str) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchone())


def _insert(database: sqlite3.Connection, table: str, pairs: list[tuple[str, str]]) -> None:
    if pairs:
        database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        database.executemany(f"INSERT OR REPLACE INTO {table.split()[0]} VALUES (?, ?)", pairs)


def _delete(database: sqlite3.Connection, table: str, column: str, values: list[str]) -> None:
    if _has_table(database, table):
        database.executemany(f"DELETE FROM {table} WHERE {column} = ?", zip(values))


class Answers:
    """An SQLite file. New answers are written in batches, by `flush`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._flushing = threading.Lock()
        self.turns = TurnJournal(turns_path(path))
        self._unwritten: dict[str, Answer] = {}
        self._servers: dict[str, Collection[str]] = {}  # the servers that wrote each unwritten answer

    def add(self, sample_id: str, answer: Answer, servers: Collection[str] = ()) -> None:
        """Queue an answer. If plain `servers` wrote it, it is unverified until they are accepted."""
        self._servers[sample_id] = servers
        self._unwritten[sample_id] = answer

    def flush(self) -> None:
        """Write all queued answers to the disk. It may be called from any thread."""
        with self._flushing:
            self._write_batch()

    def _write_batch(self) -> None:
        batch = dict(self._unwritten)
        rows = [
            (
                sample_id,
                piece,
                int(answer.cut_off),
                np.array(each.input_ids, "<i4").tobytes(),
                bytes(each.loss_mask),
            )
            for sample_id, answer in batch.items()
            for piece, each in enumerate(answer.sequences)
        ]
        if rows:
            with self._open() as database:
                database.executemany("INSERT OR IGNORE INTO sequences VALUES (?, ?, ?, ?, ?)", rows)
                _insert(database, _UNVERIFIED, [(each, url) for each in batch for url in self._servers[each]])
        for sample_id in batch:
            del self._unwritten[sample_id], self._servers[sample_id]
        self.turns.drop(batch)

    def forget(self, sample_ids: list[str]) -> None:
        self.flush()
        with self._open() as database:
            database.executemany("DELETE FROM sequences WHERE sample_id = ?", zip(sample_ids))
            _delete(database, "unverified", "sample_id", sample_ids)
        self.turns.drop(sample_ids)

    def unverified_servers(self) -> list[str]:
        return sorted(server for (server,) in self._select("DISTINCT server", "1", "unverified"))

    def unverified_ids(self, server: str) -> SampleIds:
        return SampleIds.of(row[0] for row in self._select("sample_id", "server = ?", "unverified", server))

    def unverified_servers_of(self, sample_id: str) -> list[str]:
        return [server for (server,) in self._select("server", "sample_id = ?", "unverified", sample_id)]

    def accept(self, server: str) -> None:
        """Mark all that this server has written so far as verified."""
        with self._open() as database:
            for table in ("unverified", "refuted"):
                _delete(database, table, "server", [server])

    def refute(self, server: str, fault: str) -> None:
        """Record that a server's answers are wrong. They may have taken days, so they are not yet deleted."""
        with self._open() as database:
            _insert(database, _REFUTED, [(server, fault)])

    def refuted(self) -> dict[str, str]:
        return dict(self._select("server, fault", "1", "refuted"))

    def forget_refuted(self) -> int:
        """Delete the answers of refuted servers, and return how many there were."""
        count = 0
        for server in self.refuted():
            sample_ids = list(self.unverified_ids(server))
            self.forget(sample_ids + self.turns.written_by(server))
            self.accept(server)  # nothing of it is left
            count += len(sample_ids)
        return count

    def leave_to_the_engine(self, reasons: dict[str, str]) -> None:
        """Record the samples that plain servers always fail on, so that the engine answers them."""
        if reasons:
            with self._open() as database:
                _insert(database, _LEFT, list(reasons.items()))

    def left_to_the_engine(self) -> list[str]:
        return [sample_id for (sample_id,) in self._select("sample_id", "1", "left_to_engine")]

    def get(self, sample_id: str) -> Answer | None:
        if (answer := self._unwritten.get(sample_id)) or not self.path.exists():
            return answer
        with self._open() as database:
            query = "SELECT cut_off, input_ids, loss_mask FROM sequences WHERE sample_id = ? ORDER BY piece"
            rows = database.execute(query, [sample_id]).fetchall()
        sequences = [Tokens(np.frombuffer(ids, "<i4").tolist(), list(mask)) for _, ids, mask in rows]
        return Answer(sequences, CutOff(rows[0][0])) if rows else None

    def count(self) -> int:
        """A quick upper bound on the number of stored sequences: deleted ones may still count."""
        if not self.path.exists():
            return 0
        with self._open() as database:
            return int(database.execute("SELECT max(rowid) FROM sequences").fetchone()[0] or 0)

    def ids(self) -> SampleIds:
        return SampleIds.of(row[0] for row in self._select("sample_id", "piece = 0 ORDER BY sample_id"))

    def cut_off_ids(self) -> dict[CutOff, SampleIds]:
        found: dict[CutOff, list[str]] = {}
        for sample_id, reason in self._select("sample_id, cut_off", "cut_off AND piece = 0"):
            found.setdefault(CutOff(reason), []).append(sample_id)
        return {reason: SampleIds.of(ids) for reason, ids in found.items()}

    def _select(self, columns: str, condition: str, table: str = "sequences", *values: str) -> Iterator[Any]:
        if self.path.exists():
            with self._open() as database:
                if _has_table(database, table):
                    yield from database.execute(f"SELECT {columns} FROM {table} WHERE {condition}", values)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():  # it appears with its table, so an empty file is a damaged one
                with atomic(self.path) as temporary, closing(sqlite3.connect(temporary)) as database:
                    database.executescript(_SCHEMA)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                version = database.execute("PRAGMA user_version").fetchone()[0]
                check_format(version, self.path)
                if version == 0:
                    raise self._damaged("it is empty")
                yield database
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, str(error), str(self.path)) from error
            if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self._damaged(str(error)) from error
            raise

    def _damaged(self, how: str) -> Damaged:
        return Damaged(
            f"{self.path} is damaged ({how}).",
            "Restore it, or delete it: the next run then recovers the answers from the shards.",
        )
