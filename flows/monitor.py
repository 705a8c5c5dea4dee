"""What the Prefect UI shows beside the graph: log lines, progress and tables. It also watches for a cancel.

Every call to the server happens on one background thread and may fail, so an outage costs only the view.
"""

import logging
import os
import queue
import re
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import task_run
from prefect.states import Crashed, State

from eagle3pipe.preflight.findings import CheckResult, by_importance
from eagle3pipe.system.progress import Progress, on_progress
from flows.console import describe, logging_to, plain

log = logging.getLogger(__name__)

_TICK_SECONDS = 3


class Monitor(logging.Handler):
    """Shows one flow run's log lines, progress and tables in the Prefect UI."""

    def __init__(self, flow_run: UUID) -> None:
        super().__init__(logging.INFO)
        self._flow_run = flow_run
        self._task_run: str | None = None
        self._logger = get_run_logger()
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._moved: dict[str, tuple[Progress, str | None]] = {}  # by label, with the task it belongs to
        self._bars: dict[str, UUID] = {}
        self._cancelled = False

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._serve, daemon=True)
        thread.start()
        try:
            with on_progress(self._note), logging_to(self):
                yield
        finally:
            self._calls.put(None)
            thread.join(10)

    @contextmanager
    def in_task(self) -> Iterator[None]:
        """Lines and progress, from whichever thread, then belong to the current task."""
        outer = self._logger
        self._logger = get_run_logger()
        self._task_run = task_run.id
        try:
            yield
        finally:
            self._logger = outer
            self._task_run = None

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.log(record.levelno, "%s", plain(record.getMessage())[:10_000])

    def tag(self, name: str) -> None:
        """Tag the flow run alone: a tagged task asks the server for a slot, and fails if that is busy."""
        self._calls.put(lambda client: client.update_flow_run(self._flow_run, tags=[name]))

    def rename(self, name: str) -> None:
        self._calls.put(lambda client: client.update_flow_run(self._flow_run, name=name))

    def mark_crashed(self, flow_run: str) -> None:
        """Mark an earlier flow run as crashed, since a run that was killed could not say so itself."""

        def mark(client: Any) -> None:
            if not client.read_flow_run(flow_run).state.is_final():
                state: State = Crashed(message="Its process was killed; a later run resumed the folder.")
                client.set_flow_run_state(flow_run, state, force=True)

        self._calls.put(mark)

    def show_checks(self, checks: list[CheckResult]) -> None:
        rows = [[check.id, check.status, check.message, check.fix] for check in by_importance(checks)]
        counts = ", ".join(f"{count} {status}" for status, count in Counter(row[1] for row in rows).items())
        self._publish("preflight", _table(["check", "status", "found", "fix"], rows), counts)

    def show_summary(self, lines: list[tuple[str, str]]) -> None:
        length = dict(lines).get("Acceptance length")
        headline = f"Acceptance length {length.split()[0]}" if length else "Done as far as asked"
        self._publish("summary", _table(["result", " "], [list(line) for line in lines]), headline)

    def _publish(self, key: str, markdown: str, description: str) -> None:
        task = self._task_run
        self._calls.put(lambda client: self._create(client, key, "markdown", markdown, description, task))

    def _create(self, client: Any, key: str, kind: str, data: Any, description: str, task: Any) -> Any:
        artifact = ArtifactCreate(
            key=key,
            type=kind,
            data=data,
            description=description,
            flow_run_id=self._flow_run,
            task_run_id=task,
        )
        return client.create_artifact(artifact)

    def _note(self, work: Progress) -> None:
        self._moved[work.label] = work, self._task_run

    def _serve(self) -> None:
        with get_client(sync_client=True) as client:
            while True:
                try:
                    call = self._calls.get(timeout=_TICK_SECONDS)
                except queue.Empty:
                    call = self._watch_for_cancel
                for each in filter(None, [call, self._update_bars]):
                    try:
                        each(client)
                    except Exception as error:
                        log.debug("The Prefect server was not reached: %r", error)
                if call is None:
                    return

    def _watch_for_cancel(self, client: Any) -> None:
        """Prefect enforces a cancel only on deployed runs."""
        state = client.read_flow_run(self._flow_run).state
        if (state.is_cancelling() or state.is_cancelled()) and not self._cancelled:
            self._cancelled = True
            log.warning("The run was cancelled in the Prefect UI.")
            os.kill(os.getpid(), signal.SIGTERM)

    def _update_bars(self, client: Any) -> None:
        for label in list(self._moved):
            work, task = self._moved.pop(label)
            percent = _percent(work)
            text = _text(describe(work))
            if label in self._bars:
                client.update_artifact(self._bars[label], ArtifactUpdate(data=percent, description=text))
            else:
                key = re.sub(r"[^a-z0-9]+", "-", label.lower())
                self._bars[label] = self._create(client, key, "progress", percent, text, task).id


def _percent(work: Progress) -> float:
    if work.total:
        return min(100 * work.position / work.total, 100.0)
    return 100.0 if work.ended else 0.0


def _text(text: str) -> str:
    """Markdown that shows as exactly this text."""
    return re.sub(r"[!-/:-@\[-`{-~]", lambda match: f"&#{ord(match[0])};", plain(text)).replace("\n", "<br>")


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
