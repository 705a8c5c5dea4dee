"""The requests of a session, merged. Each repeats the one before, so only the longest is tokenized.

Rows are first entered in a scratch database, under the digests of their answers. A row whose last answer
another row holds too has joined that one. The others are then converted in input order, and each answer is
supervised by the first that holds it as it was written. Rows with token ids are merged in token_sessions.py.
"""

import heapq
import pickle
import sqlite3
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from eagle3pipe.data.answer_keys import AnswerKey
from eagle3pipe.data.convert import Converted, Converter, Task, Trace
from eagle3pipe.data.rows import BadRow, Row
from eagle3pipe.data.served import ServedRequest
from eagle3pipe.data.tally import Fate, Patience
from eagle3pipe.data.token_sessions import TokenSessions
from eagle3pipe.data.workers import Workers
from eagle3pipe.system.progress import track

# An answer is `written` if a row ends with it, and `joined` if several rows hold it and part there.
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -131072;
CREATE TABLE waiting (number INTEGER PRIMARY KEY, place, entry);
CREATE TABLE rejected (number INTEGER PRIMARY KEY, rejection);
CREATE TABLE joined (exact, number, place, PRIMARY KEY (exact, number)) WITHOUT ROWID;
CREATE TABLE exact (key INTEGER PRIMARY KEY, batch, row, written, joined);
CREATE TABLE written_loosely (key, exact, PRIMARY KEY (key, exact)) WITHOUT ROWID;
CREATE TABLE supervised (key INTEGER PRIMARY KEY);
CREATE TABLE sides (key INTEGER PRIMARY KEY, prompt);
"""


def fates_of(
    converter: Converter,
    rows: Iterator[tuple[int, Row]],
    scratch: Path | None,
    lacking: Callable[[], float],
    max_rejected: float,
    label: str = "read",
) -> Generator[Fate, None, None]:
    """What becomes of each row. Close the generator to stop early.

    Rows are read in batches, each only until it promises the samples that are `lacking`. A later batch cannot
    change a sample that is made, so it only leaves out the answers that are supervised already.
    Without a `scratch` folder, rows wait in memory. `label` names the progress bar.
    """
    with closing(_Sessions(scratch, converter)) as sessions, closing(Workers(converter)) as workers:
        traced = workers.map(Converter.trace, (Task(source, row) for source, row in rows))
        patience, more = Patience(max_rejected), True
        while more:
            more = False
            with track(label, None, "rows", patience.rows) as progress:
                for task, trace in traced:
                    if isinstance(trace, BadRow) and not sessions.open:
                        yield Fate(task.row, rejection=trace)
                    else:
                        sessions.enter(task, trace)
                    patience.count(trace if isinstance(trace, BadRow) else None)
                    if patience.rows % 256 == 0:
                        progress.update(patience.rows)
                    if more := bool(sessions.open) and (sessions.open >= lacking() or patience.is_lost):
                        break
                progress.update(patience.rows)
            yield from sessions.drain(workers)


@dataclass(frozen=True)
class _Plan:
    """What is remembered of a row while a worker converts it."""

    number: int
    trace: Trace
    altered: bool  # its history differs from the earlier requests and their answers


class _Sessions:
    def __init__(self, scratch: Path | None, converter: Converter) -> None:
        if scratch is None:
            self._database = sqlite3.connect(":memory:")
        else:
            with tempfile.NamedTemporaryFile(dir=scratch) as file:  # without a name, no crash can leave it
                self._database = sqlite3.connect(file.name)
        self._database.executescript(_SCHEMA)
        self._run = self._database.execute
        self._by_tokens = TokenSessions(self._database, converter, self._side)
        self._batch = self._entered = 0
        self.open = 0  # rows that wait to be converted

    def close(self) -> None:
        self._database.close()

    def enter(self, task: Task, trace: Trace | list[ServedRequest] | BadRow) -> None:
        if isinstance(trace, list):
            for request in trace:
                self._entered += 1
                is_new = self._by_tokens.enter(self._entered, task.row, request)
                if is_new:
                    self.open += 1
            return
        self._entered += 1
        number, file, line = self._entered, task.row.file, task.row.number
        if isinstance(trace, BadRow):
            self._run("INSERT INTO rejected VALUES (?, ?)", (number, pickle.dumps((file, line, trace.args))))
            return
        place = pickle.dumps((file, line, trace.losses))
        if trace.answers and self._is_held(trace, number):
            self._run("INSERT INTO joined VALUES (?, ?, ?)", (trace.answers[-1].exact, number, place))
        else:
            self._run("INSERT INTO waiting VALUES (?, ?, ?)", (number, place, pickle.dumps((task, trace))))
            self.open += 1

    def _is_held(self, trace: Trace, number: int) -> bool:
        """Record the row's answers, and say whether another row of the batch holds all of them.

        It goes from the last answer back: once one is found in another row, all before it are there too.
        """
        for answer in reversed(trace.answers):
            last = answer is trace.answers[-1]
            written = last and trace.ends_with_answer
            if written:
                self._run("INSERT OR IGNORE INTO written_loosely VALUES (?, ?)", (answer.loose, answer.exact))
            found = self._one("SELECT batch, row, written FROM exact WHERE key = ?", answer.exact)
            batch, row, was_written = found or (None, None, False)
            if batch != self._batch:
                values = (answer.exact, self._batch, number if last else None, written or was_written)
                self._run("INSERT OR REPLACE INTO exact VALUES (?, ?, ?, ?, 0)", values)
                continue
            self._run(
                "UPDATE exact SET written = written OR ?, joined = 1 WHERE key = ?", (written, answer.exact)
            )
            if row is not None and not last:  # this row goes on from that one
                query = "INSERT INTO joined SELECT ?, number, place FROM waiting WHERE number = ?"
                self._run(query, (answer.exact, row))
                self._run("DELETE FROM waiting WHERE number = ?", (row,))
                self._run("UPDATE exact SET row = NULL WHERE key = ?", (answer.exact,))
                self.open -= 1
            return last
        return False

    def drain(self, workers: Workers) -> Iterator[Fate]:
        numbered = [self._converted(workers), self._by_tokens.drain(), self._rejected()]
        for _, fate in heapq.merge(*numbered, key=itemgetter(0)):
            yield fate
        self._database.executescript("DELETE FROM waiting; DELETE FROM joined; DELETE FROM rejected;")
        self._batch, self.open = self._batch + 1, 0

    def _converted(self, workers: Workers) -> Iterator[tuple[int, Fate]]:
        plans: deque[_Plan] = deque()
        for task, converted in workers.map(Converter.convert, self._tasks(plans)):
            plan = plans.popleft()
            for fate in self._fates(task, plan, converted):
                yield plan.number, fate

    def _rejected(self) -> Iterator[tuple[int, Fate]]:
        """They were held back only to keep the input order."""
        for number, rejection in self._run("SELECT number, rejection FROM rejected ORDER BY number"):
            file, line, arguments = pickle.loads(rejection)
            yield number, Fate(Row(file, line, {}), rejection=BadRow(*arguments))

    def _tasks(self, plans: deque[_Plan]) -> Iterator[Task]:
        for number, entry in self._run("SELECT number, entry FROM waiting ORDER BY number"):
            task, plan = self._planned(number, *pickle.loads(entry))
            plans.append(plan)
            yield task

    def _planned(self, row: int, task: Task, trace: Trace) -> tuple[Task, _Plan]:
        supervised, joined, altered = [], [], False
        elsewhere = "SELECT 1 FROM written_loosely WHERE key = ? AND exact != ?"  # an agent may repeat itself
        for number, answer in enumerate(trace.answers):
            written, has_joined = self._one("SELECT written, joined FROM exact WHERE key = ?", answer.exact)
            is_copy = not written and self._one(elsewhere, answer.loose, trace.answers[-1].exact)
            supervised.append(not is_copy and self._claims(answer, written))
            altered |= bool(is_copy)
            if has_joined:
                joined.append(number)
                self._run("UPDATE exact SET joined = 0 WHERE key = ?", (answer.exact,))
        return replace(task, supervised=supervised, joined=tuple(joined)), _Plan(row, trace, altered)

    def _claims(self, answer: AnswerKey, written: bool) -> bool:
        if not written and not answer.supervised:
            return False
        key = answer.exact if written else answer.in_history
        return bool(self._run("INSERT OR IGNORE INTO supervised VALUES (?)", (key,)).rowcount)

    def _fates(self, task: Task, plan: _Plan, converted: Converted) -> Iterator[Fate]:
        """The fates of a converted row and of the rows that were merged into it.

        The one with the samples comes last, since the caller may stop as soon as it has enough.
        """
        fault, samples = converted.fault, converted.samples
        held = converted.sound if fault else len(plan.trace.answers)
        own = Fate(task.row, rejection=fault, losses=[] if fault else plan.trace.losses)
        if fault and not samples:
            yield own
        for number in task.joined:
            query = "SELECT place FROM joined WHERE exact = ? ORDER BY number"
            for (place,) in self._run(query, (plan.trace.answers[number].exact,)):
                file, line, losses = pickle.loads(place)
                fate = Fate(Row(file, line, {}), losses=losses)
                if number >= held:
                    yield Fate(fate.row, rejection=fault)
                elif number < held - 1:
                    yield replace(fate, merged=True, saved_tokens=converted.tokens.get(number, 0))
                elif own.rejection:  # the samples are this row's
                    yield own
                    own = fate
                else:
                    yield replace(fate, duplicates=len(samples) or 1)
        if samples:
            side, losses = self._side(plan.trace.session, samples[0].prompt), {*converted.losses, *own.losses}
            yield replace(
                own,
                samples=samples,
                side=side,
                losses=sorted(losses),
                fits=converted.fits,
                altered=plan.altered,
            )
        elif not fault:
            yield replace(own, duplicates=1)

    def _side(self, links: list[int], prompt: str) -> str:
        """The digest that decides whether a session is held out: that of its first sample's prompt.

        Its other samples may differ in tools or system text, and must not land on the other side.
        """
        known = (self._one("SELECT prompt FROM sides WHERE key = ?", link) for link in links)
        (side,) = next(filter(None, known), [prompt])
        self._database.executemany(
            "INSERT OR IGNORE INTO sides VALUES (?, ?)", ((link, side) for link in links)
        )
        return str(side)

    def _one(self, query: str, *keys: int) -> Any:
        return self._run(query, keys).fetchone()
