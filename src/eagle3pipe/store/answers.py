"""What the target answered. Generation is slow and not reproducible, so this outlives any shard."""

import errno
import json
import sqlite3
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from eagle3pipe.samples import Tokens
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.samples import prompt_digest
from eagle3pipe.store.tables import copy_without
from eagle3pipe.system.errors import Damaged
from eagle3pipe.system.files import (
    FORMAT,
    PARTIAL,
    atomic,
    check_format,
    fingerprint,
    fingerprints,
    parse_json,
    read_if_whole,
    write_json,
)
from eagle3pipe.system.progress import Progress, on_progress

_SCHEMA = f"""
PRAGMA journal_mode = OFF;
CREATE TABLE sequences (
    sample_id TEXT, piece INTEGER, cut_off INTEGER, input_ids BLOB, loss_mask BLOB,
    PRIMARY KEY (sample_id, piece)
);
PRAGMA user_version = {FORMAT};
"""
# Tables that are made when they get their first row.
_OPTIONAL_TABLES = {
    "unverified": "(sample_id TEXT, server TEXT, PRIMARY KEY (sample_id, server)) WITHOUT ROWID",
    "refuted": "(server TEXT PRIMARY KEY, fault TEXT)",
    "left_to_engine": "(sample_id TEXT PRIMARY KEY, reason TEXT)",
}
_PROGRESS_FILE = "answering.json"
_PROGRESS_SECONDS = 5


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


@contextmanager
def _unless_table_is_missing() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        if str(error).removeprefix("no such table: ") not in _OPTIONAL_TABLES:
            raise


def _insert(database: sqlite3.Connection, table: str, pairs: Collection[tuple[str, str]]) -> None:
    if pairs:
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} {_OPTIONAL_TABLES[table]}")
        database.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", pairs)


def _delete(database: sqlite3.Connection, table: str, column: str, values: list[str]) -> None:
    with _unless_table_is_missing():
        database.executemany(f"DELETE FROM {table} WHERE {column} = ?", zip(values))


class Answers:
    """An SQLite file. New answers are written in batches, by `flush`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.turns = TurnJournal(turns_path(path))
        self._flushing = threading.Lock()
        self._unwritten: dict[str, tuple[Answer, Collection[str]]] = {}  # with the servers that wrote each

    def add(self, sample_id: str, answer: Answer, servers: Collection[str] = ()) -> None:
        """Queue an answer. If plain `servers` wrote it, it is unverified until they are accepted."""
        self._unwritten[sample_id] = answer, servers

    def flush(self) -> None:
        """Write all queued answers to the disk. It may be called from any thread."""
        with self._flushing:
            batch = dict(self._unwritten)
            rows, unverified = [], []
            for sample_id, (answer, servers) in batch.items():
                unverified += [(sample_id, server) for server in servers]
                for piece, tokens in enumerate(answer.sequences):
                    input_ids = np.array(tokens.input_ids, "<i4").tobytes()
                    rows.append((sample_id, piece, int(answer.cut_off), input_ids, bytes(tokens.loss_mask)))
            if rows:
                with self._open() as database:
                    database.executemany("INSERT OR IGNORE INTO sequences VALUES (?, ?, ?, ?, ?)", rows)
                    _insert(database, "unverified", unverified)
            for sample_id in batch:
                del self._unwritten[sample_id]
            self.turns.drop(batch)

    def get(self, sample_id: str) -> Answer | None:
        if queued := self._unwritten.get(sample_id):
            return queued[0]
        query = "SELECT cut_off, input_ids, loss_mask FROM sequences WHERE sample_id = ? ORDER BY piece"
        rows = list(self._select(query, sample_id))
        sequences = [Tokens(np.frombuffer(ids, "<i4").tolist(), list(mask)) for _, ids, mask in rows]
        return Answer(sequences, CutOff(rows[0][0])) if rows else None

    def count(self) -> int:
        """A quick upper bound on the number of stored sequences: deleted ones may still count."""
        return max(self._column("SELECT rowid FROM sequences ORDER BY rowid DESC LIMIT 1"), default=0)

    def ids(self) -> SampleIds:
        return SampleIds.of(
            self._column("SELECT sample_id FROM sequences WHERE piece = 0 ORDER BY sample_id")
        )

    def cut_off_ids(self) -> dict[CutOff, SampleIds]:
        found: dict[CutOff, list[str]] = {}
        query = "SELECT sample_id, cut_off FROM sequences WHERE cut_off AND piece = 0"
        for sample_id, reason in self._select(query):
            found.setdefault(CutOff(reason), []).append(sample_id)
        return {reason: SampleIds.of(ids) for reason, ids in found.items()}

    def forget(self, sample_ids: list[str]) -> None:
        self.flush()
        with self._open() as database:
            _delete(database, "sequences", "sample_id", sample_ids)
            _delete(database, "unverified", "sample_id", sample_ids)
        self.turns.drop(sample_ids)

    def erase(self, sample_ids: Collection[str]) -> None:
        """Like `forget`, but no byte of their answers stays in the files."""
        if self.path.exists():
            self.count()  # it refuses a damaged file
            with atomic(self.path) as temporary:
                copy_without(self.path, temporary, "sample_id", sample_ids)
        self.turns.drop(sample_ids)
        self.turns.rewrite()  # without any line that a kill has torn

    def unverified_servers(self) -> list[str]:
        return sorted(self._column("SELECT DISTINCT server FROM unverified"))

    def unverified_ids(self, server: str) -> SampleIds:
        return SampleIds.of(self._column("SELECT sample_id FROM unverified WHERE server = ?", server))

    def unverified_servers_of(self, sample_id: str) -> list[str]:
        return list(self._column("SELECT server FROM unverified WHERE sample_id = ?", sample_id))

    def accept(self, server: str) -> None:
        """Mark all that this server has written so far as verified."""
        with self._open() as database:
            for table in ("unverified", "refuted"):
                _delete(database, table, "server", [server])

    def refute(self, server: str, fault: str) -> None:
        """Record that a server's answers are wrong. They may have taken days, so they are not yet deleted."""
        with self._open() as database:
            _insert(database, "refuted", [(server, fault)])

    def refuted(self) -> dict[str, str]:
        return dict(self._select("SELECT server, fault FROM refuted"))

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
                _insert(database, "left_to_engine", reasons.items())

    def left_to_the_engine(self) -> list[str]:
        return list(self._column("SELECT sample_id FROM left_to_engine"))

    def _select(self, query: str, *values: str) -> Iterator[Any]:
        if self.path.exists():
            with self._open() as database, _unless_table_is_missing():
                yield from database.execute(query, values)

    def _column(self, query: str, *values: str) -> Iterator[Any]:
        return (value for (value,) in self._select(query, *values))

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


@dataclass(frozen=True)
class WrittenTurn:
    answer: list[int]
    cut_off: bool  # by the request's max_tokens
    server: str | None = None  # that wrote it, unless an engine did that has passed the canary


def turns_path(answers: Path) -> Path:
    return answers.with_suffix(".turns")


class TurnJournal:
    """Finished turns whose samples are not in the answers' file yet, which is written in batches.

    Each is appended as a line of JSON the moment that it comes. Nothing is synced: a kill loses no line,
    and a power cut the last few.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()  # the answers' file is written from a thread

    @cached_property
    def _lines(self) -> dict[str, dict[str, bytes]]:
        """By sample, and by the digest of the turn's prompt."""
        lines: dict[str, dict[str, bytes]] = {}
        with suppress(FileNotFoundError):
            for line in self._path.read_bytes().split(b"\n"):
                with suppress(Damaged, KeyError):
                    stored = parse_json(line, self._path)
                    lines.setdefault(stored["sample"], {})[stored["prompt"]] = b"\n" + line
        return lines

    def add(self, sample_id: str, prompt: list[int], turn: WrittenTurn) -> None:
        digest = prompt_digest(prompt)
        content = {"format": FORMAT, "sample": sample_id, "prompt": digest, "turn": vars(turn)}
        line = b"\n" + json.dumps(content, separators=(",", ":")).encode()  # it ends a torn line too
        with self._lock:
            self._lines.setdefault(sample_id, {})[digest] = line
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.write(line)

    def get(self, sample_id: str, prompt: list[int]) -> WrittenTurn | None:
        with self._lock:
            of_sample = self._lines.get(sample_id)
        line = of_sample.get(prompt_digest(prompt)) if of_sample else None
        return WrittenTurn(**json.loads(line)["turn"]) if line else None

    def sample_ids(self) -> list[str]:
        with self._lock:
            return list(self._lines)

    def written_by(self, server: str) -> list[str]:
        """The samples with a turn that this server wrote."""
        with self._lock:
            return [
                sample_id
                for sample_id, lines in self._lines.items()
                if any(json.loads(line)["turn"]["server"] == server for line in lines.values())
            ]

    def drop(self, sample_ids: Iterable[str]) -> None:
        with self._lock:
            dropped = self._lines.keys() & sample_ids
            for sample_id in dropped:
                del self._lines[sample_id]
        if dropped:
            self.rewrite()

    def rewrite(self) -> None:
        with self._lock:
            if not self._lines:
                self._path.unlink(missing_ok=True)
                return
            temporary = self._path.with_name(self._path.name + PARTIAL)
            temporary.write_bytes(b"".join(line for each in self._lines.values() for line in each.values()))
            temporary.replace(self._path)


def answering_progress(run_dir: Path) -> dict[str, int] | None:
    """For `status`: how many samples plain servers have answered (`done`), and of how many (`total`)."""
    return read_if_whole(run_dir / _PROGRESS_FILE)


def noting_answers(run_dir: Path) -> AbstractContextManager[None]:
    """Keep `answering_progress` up to date during a block."""
    due = 0.0

    def note(work: Progress) -> None:
        nonlocal due
        if work.label == "answer" and (work.ended or time.monotonic() > due):
            due = time.monotonic() + min(work.seconds, _PROGRESS_SECONDS)
            with suppress(OSError):
                write_json(run_dir / _PROGRESS_FILE, {"done": work.done, "total": work.total})

    return on_progress(note)
