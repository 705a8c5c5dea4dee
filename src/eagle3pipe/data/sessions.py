"""The requests of a session, merged. Each repeats the one before, so only the longest is tokenized.

Rows are scanned into a scratch database, where those that another row holds join it. The others are then
converted in input order.
"""

import heapq
import pickle
import sqlite3
import tempfile
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import xxhash

from eagle3pipe.data.convert import Converted, Converter, Provenance, ServedRequest, Task
from eagle3pipe.data.rows import BadRow, Row
from eagle3pipe.data.scan import AnswerKey, Scan, scan_row
from eagle3pipe.data.sides import Sessions, digest
from eagle3pipe.data.tally import RejectionLimit, RowResult
from eagle3pipe.data.workers import Workers
from eagle3pipe.system.progress import track

# An answer is `written` if a row ends with it, and `joined` if several rows hold it and part there.
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -131072;
CREATE TABLE waiting (number INTEGER PRIMARY KEY, place, entry);
CREATE TABLE joined (exact, number, place, PRIMARY KEY (exact, number)) WITHOUT ROWID;
CREATE TABLE answers (exact INTEGER PRIMARY KEY, batch, row, written, joined);
CREATE TABLE written_loosely (loose, exact, PRIMARY KEY (loose, exact)) WITHOUT ROWID;
CREATE TABLE supervised (key INTEGER PRIMARY KEY);
CREATE TABLE sequences (number INTEGER PRIMARY KEY, tokens UNIQUE);
CREATE TABLE requests (sequence, number, entry, PRIMARY KEY (sequence, number)) WITHOUT ROWID;
CREATE TABLE seen_requests (digest PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE rejected (number INTEGER PRIMARY KEY, entry);
"""
_NEXT = "SELECT number, tokens FROM sequences WHERE tokens >= ? ORDER BY tokens LIMIT 1"
_PREVIOUS = "SELECT number, tokens FROM sequences WHERE tokens < ? ORDER BY tokens DESC LIMIT 1"

_Numbered = Iterator[tuple[int, RowResult]]  # with the number by which they are put back into input order


def row_results(
    converter: Converter,
    rows: Iterator[tuple[int, Row]],
    scratch: Path | None,
    lacking: Callable[[], float],
    max_rejected: float,
    label: str = "read",
) -> Generator[RowResult, None, None]:
    """Yield what becomes of each row, given with the index of its source. Close the generator to stop early.

    Rows are read in batches, each only until it promises the samples that are `lacking`. A later batch cannot
    change a sample that is made, so it only leaves out the answers that are supervised already.
    Without a `scratch` folder, rows wait in memory. `label` names the progress bar.
    """
    with closing(_Batch(scratch, converter)) as batch, closing(Workers(converter)) as workers:
        scans = workers.map(scan_row, (Task(source, row) for source, row in rows))
        limit = RejectionLimit(max_rejected)
        has_more = True
        while has_more:
            has_more = False
            with track(label, None, "rows", limit.rows) as progress:
                for task, scan in scans:
                    if isinstance(scan, BadRow) and not batch.size:
                        yield RowResult(task.row.file, task.row.number, rejection=scan)
                    else:
                        batch.add(task, scan)
                    limit.count(scan if isinstance(scan, BadRow) else None)
                    if limit.rows % 256 == 0:
                        progress.update(limit.rows)
                    if batch.size and (batch.size >= lacking() or limit.is_reached):
                        has_more = True
                        break
                progress.update(limit.rows)
            yield from batch.drain(workers)


class _Batch:
    """The rows that wait to be converted, and what earlier batches have supervised.

    Rows of text are entered under the digests of their answers. One whose last answer another row holds too
    joins that row, and each answer is supervised by the first row that holds it as it was written.

    Of requests with token ids only the longest sequences are kept, in sorted order. None starts with another,
    so a new one can only be the start of the next, or continue the one before it, in any order of arrival.
    """

    def __init__(self, scratch: Path | None, converter: Converter) -> None:
        if scratch is None:
            self._database = sqlite3.connect(":memory:")
        else:
            with tempfile.NamedTemporaryFile(dir=scratch) as file:  # without a name, no crash can leave it
                self._database = sqlite3.connect(file.name)
        self._database.executescript(_SCHEMA)
        self._converter = converter
        self._sessions = Sessions()
        self._batch = self._last_number = 0
        self.size = 0  # rows and sequences that will be converted

    def close(self) -> None:
        self._database.close()
        self._sessions.close()

    def add(self, task: Task, scan: Scan | list[ServedRequest] | BadRow) -> None:
        if isinstance(scan, list):
            self._sessions.add(scan[0].provenance.clues)
            for request in scan:
                self._add_ids(task.row, request)
        elif isinstance(scan, Scan):
            self._sessions.add(scan.provenance.clues)
            self._add_text(task, scan)
        else:  # it waits only to keep the input order
            result = RowResult(task.row.file, task.row.number, rejection=scan)
            self._run("INSERT INTO rejected VALUES (?, ?)", self._new_number(), pickle.dumps(result))

    def drain(self, workers: Workers) -> Iterator[RowResult]:
        """Convert the batch, and start the next."""
        entries = self._run("SELECT number, entry FROM rejected ORDER BY number")
        rejected = ((number, pickle.loads(entry)) for number, entry in entries)
        in_order = heapq.merge(self._drain_text(workers), self._drain_ids(), rejected, key=itemgetter(0))
        yield from (result for _, result in in_order)
        for table in ("waiting", "joined", "sequences", "requests", "rejected"):
            self._run(f"DELETE FROM {table}")
        self._database.commit()
        self._batch += 1
        self.size = 0

    def _add_text(self, task: Task, scan: Scan) -> None:
        number = self._new_number()
        place = pickle.dumps((task.row.file, task.row.number, scan.losses, scan.provenance.row_digest))
        if self._add_answers(scan, number):
            self._run("INSERT INTO joined VALUES (?, ?, ?)", scan.answers[-1].exact, number, place)
        else:
            self._run("INSERT INTO waiting VALUES (?, ?, ?)", number, place, pickle.dumps((task, scan)))
            self.size += 1

    def _add_answers(self, scan: Scan, number: int) -> bool:
        """Enter a row's answers. Returns whether another row of the batch holds all of them.

        It goes from the last answer back: once one is found in another row, all before it are there too.
        """
        for answer in reversed(scan.answers):
            exact = answer.exact
            is_last = answer is scan.answers[-1]
            written = is_last and scan.ends_with_answer
            if written:
                self._run("INSERT OR IGNORE INTO written_loosely VALUES (?, ?)", answer.loose, exact)
            found = self._one("SELECT batch, row, written FROM answers WHERE exact = ?", exact)
            batch, row, was_written = found or (None, None, False)
            if batch != self._batch:
                values = (exact, self._batch, number if is_last else None, written or was_written)
                self._run("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?, 0)", *values)
                continue
            self._run("UPDATE answers SET written = written OR ?, joined = 1 WHERE exact = ?", written, exact)
            if row is not None and not is_last:  # this row goes on from that one
                query = "INSERT INTO joined SELECT ?, number, place FROM waiting WHERE number = ?"
                self._run(query, exact, row)
                self._run("DELETE FROM waiting WHERE number = ?", row)
                self._run("UPDATE answers SET row = NULL WHERE exact = ?", exact)
                self.size -= 1
            return is_last
        return False

    def _drain_text(self, workers: Workers) -> _Numbered:
        in_work: deque[tuple[int, Scan, bool]] = deque()

        def tasks() -> Iterator[Task]:
            for number, entry in self._run("SELECT number, entry FROM waiting ORDER BY number"):
                task, scan = pickle.loads(entry)
                task, altered = self._assign_answers(task, scan)
                in_work.append((number, scan, altered))
                yield task

        for task, converted in workers.map(Converter.convert, tasks()):
            number, scan, altered = in_work.popleft()
            yield from ((number, result) for result in self._text_results(task, scan, converted, altered))

    def _assign_answers(self, task: Task, scan: Scan) -> tuple[Task, bool]:
        """Return the task with the answers that fall to it, and whether its client altered the history."""
        supervised, joined = [], []
        altered = False
        clues = scan.provenance.clues
        origin = self._sessions.find(clues)
        # Among sessions only the examples of a few-shot prompt count as shared. Otherwise a sample's mask,
        # and so its id, would change when another session's log is deleted.
        scope = origin.session if origin.opening == clues.openings[0] else None
        # An agent may repeat itself, so this row's own last answer does not count.
        elsewhere = "SELECT 1 FROM written_loosely WHERE loose = ? AND exact != ?"
        for number, answer in enumerate(scan.answers):
            query = "SELECT written, joined FROM answers WHERE exact = ?"
            written, is_joined = self._one(query, answer.exact)
            is_copy = not written and bool(self._one(elsewhere, answer.loose, scan.answers[-1].exact))
            supervised.append(not is_copy and self._claim(answer, written, scope))
            altered = altered or is_copy
            if is_joined:
                joined.append(number)
                self._run("UPDATE answers SET joined = 0 WHERE exact = ?", answer.exact)
        return replace(task, supervised=tuple(supervised), joined=tuple(joined)), altered

    def _claim(self, answer: AnswerKey, written: bool, scope: int | None) -> bool:
        """Return whether to supervise the answer here. That is so at most once in a `scope`."""
        if not written and not answer.supervised:
            return False
        return self._is_new("supervised", digest(scope, answer.exact if written else answer.in_history))

    def _text_results(
        self, task: Task, scan: Scan, converted: Converted, altered: bool
    ) -> Iterator[RowResult]:
        """Yield the results of a converted row and of the rows that joined it.

        The one with the samples comes last, since the caller may stop as soon as it has enough.
        """
        fault = converted.fault
        samples = converted.samples
        held = converted.answers_before_fault if fault else len(scan.answers)
        own = RowResult(task.row.file, task.row.number, rejection=fault, losses=[] if fault else scan.losses)
        if fault and not samples:
            yield own
        repeats = []
        for number in task.joined:
            query = "SELECT place FROM joined WHERE exact = ? ORDER BY number"
            for (place,) in self._run(query, scan.answers[number].exact):
                file, line, losses, row_digest = pickle.loads(place)
                if number >= held:
                    yield RowResult(file, line, rejection=fault)
                elif number < held - 1:
                    saved = converted.tokens_alone.get(number, 0)
                    yield RowResult(file, line, losses=losses, merged=True, saved_tokens=saved)
                elif own.rejection:  # the samples end before the fault, so they are this row's
                    yield own
                    own = RowResult(file, line, losses=losses)
                else:
                    yield RowResult(file, line, losses=losses, duplicates=len(samples) or 1)
                    if scan.ends_with_answer:  # so that row holds all of this one
                        repeats.append(row_digest)
        if samples:
            yield self._with_samples(own, converted, scan.provenance, repeats, altered)
        elif not fault:
            yield replace(own, duplicates=1)

    def _add_ids(self, row: Row, request: ServedRequest) -> None:
        number = self._new_number()
        tokens = request.tokens.tobytes()
        sequence = self._join_sequence(tokens)
        if sequence is None:
            self._run("INSERT INTO sequences VALUES (?, ?)", number, tokens)
            self.size += 1
        is_new = self._is_new("seen_requests", xxhash.xxh3_128_digest(tokens, seed=request.start))
        entry = (row.file, row.number, replace(request, tokens=array("I")), is_new)
        self._run("INSERT INTO requests VALUES (?, ?, ?)", sequence or number, number, pickle.dumps(entry))

    def _join_sequence(self, tokens: bytes) -> int | None:
        """Return the sequence that holds these tokens, after lengthening it if they continue it."""
        sequence, following = self._one(_NEXT, tokens) or (None, b"")
        if sequence and following.startswith(tokens):
            return sequence
        sequence, previous = self._one(_PREVIOUS, tokens) or (None, b"")
        if sequence and tokens.startswith(previous):
            self._run("UPDATE sequences SET tokens = ? WHERE number = ?", tokens, sequence)
            return sequence
        return None

    def _drain_ids(self) -> _Numbered:
        for number, tokens in self._run("SELECT number, tokens FROM sequences ORDER BY number"):
            yield from ((number, result) for result in self._id_results(number, array("I", tokens).tolist()))

    def _id_results(self, sequence: int, ids: list[int]) -> Iterator[RowResult]:
        """Yield the results of a sequence's requests. The longest gets the sample, and so comes last."""
        entries = []
        duplicates = []
        for (entry,) in self._run("SELECT entry FROM requests WHERE sequence = ? ORDER BY number", sequence):
            file, line, request, is_new = pickle.loads(entry)
            if is_new:
                entries.append((RowResult(file, line), request))
            else:
                duplicates.append(request)
                yield RowResult(file, line, duplicates=1)
        if not entries:
            return
        entries.sort(key=lambda entry: entry[1].stop)
        try:
            converted = self._converter.convert_served(ids, [request for _, request in entries])
        except BadRow as error:
            yield from (replace(result, rejection=error) for result, _ in entries)
            return
        for result, request in entries[:-1]:
            yield replace(result, merged=True, saved_tokens=min(request.stop, len(ids)))
        result, longest = entries[-1]
        repeats = [each.provenance.row_digest for each in duplicates if each.stop == longest.stop]
        yield self._with_samples(result, converted, longest.provenance, repeats, altered=False)

    def _with_samples(
        self, row: RowResult, converted: Converted, provenance: Provenance, repeats: list[str], altered: bool
    ) -> RowResult:
        origin = self._sessions.find(provenance.clues)
        origin = replace(origin, row_digest=provenance.row_digest, day=provenance.day, repeated_in=repeats)
        return RowResult(
            row.file,
            row.line,
            converted.samples,
            origin,
            provenance.sampling,
            rejection=row.rejection,
            losses=sorted({*converted.losses, *row.losses}),
            fitting_length=converted.fitting_length,
            altered=altered,
        )

    def _new_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def _is_new(self, table: str, key: int | bytes) -> bool:
        """Add a key to a table of keys. Returns whether it was not there yet."""
        return bool(self._run(f"INSERT OR IGNORE INTO {table} VALUES (?)", key).rowcount)

    def _run(self, query: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(query, values)

    def _one(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()
