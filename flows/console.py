"""The terminal and the run's log file: log lines, progress, preflight's findings and the list of drafts."""

import logging
import os
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from eagle3pipe.system import progress
from eagle3pipe.system.progress import Progress
from eagle3pipe.system.redaction import hide, printable, storable
from eagle3pipe.system.units import show_duration

if TYPE_CHECKING:
    from eagle3pipe.preflight.findings import CheckResult
    from eagle3pipe.report.ranking import Ranking

log = logging.getLogger(__name__)

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)

_LINE_SECONDS = 15  # between plain progress lines
_VERDICTS = {"fail": "Checks that failed", "pass": "Checks that passed", "skip": "Checks that were skipped"}


def plain(text: str) -> str:
    """Text that cannot steer a terminal, or give away a key or the user's data."""
    return printable(storable(text))


def say(text: str, style: str | None = None, to: Console = console) -> None:
    is_detached = "EAGLE3PIPE_RUN" in os.environ  # then the output is logs/console.log
    shown = plain(text) if is_detached else printable(hide(text))
    with suppress(OSError, SystemExit):  # a closed terminal or pipe is no reason to stop a run
        to.print(shown, style=style, soft_wrap=True)


def _say_with_time(text: str, style: str | None = None) -> None:
    say(f"{time.strftime('%H:%M:%S')} {text}", style)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say_with_time(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def describe(work: Progress) -> str:
    """The most telling part first, since the Prefect UI cuts it short."""
    if not work.done and not work.total:
        return show_duration(work.seconds) + ("" if work.ended else " so far")
    parts = [f"{work.done:,.0f}" + (f" of {work.total:,.0f}" if work.total else "") + f" {work.unit}"]
    if not work.ended and work.seconds_left is not None:
        parts.append(f"{show_duration(work.seconds_left)} left")
    if work.rate > 0:
        parts.append(f"{work.rate:,.{0 if work.rate >= 100 else 2}f} {work.unit}/s")
    return ", ".join([*parts, *filter(None, [work.note])])


def _deserves_a_last_line(work: Progress) -> bool:
    """Not if nothing was left to do, or if it was a quick step on the way, such as reading a small file."""
    return work.done > work.done_at_start and (work.total is not None or work.seconds >= _LINE_SECONDS)


class _Bars:
    def __init__(self) -> None:
        import rich.progress  # `status` is quicker without it

        self._display = rich.progress.Progress(
            rich.progress.TextColumn("{task.description:<8}", markup=False),
            rich.progress.BarColumn(24),
            rich.progress.TextColumn("{task.fields[state]}", markup=False),
            console=console,
            refresh_per_second=2,
            transient=True,
        )
        self._tasks: dict[int, rich.progress.TaskID] = {}
        self._lock = threading.Lock()

    def __call__(self, work: Progress) -> None:
        with self._lock, suppress(OSError):
            if id(work) not in self._tasks:
                self._tasks[id(work)] = self._display.add_task(work.label, total=work.total, state="")
                self._display.start()
            task = self._tasks[id(work)]
            self._display.update(task, completed=work.position, total=work.total, state=plain(describe(work)))
            if work.ended:
                self._display.remove_task(self._tasks.pop(id(work)))
                if not self._tasks:
                    self._display.stop()
                if _deserves_a_last_line(work):
                    _say_with_time(f"{work.label}: {describe(work)}")


class _Lines:
    def __init__(self) -> None:
        self._shown: dict[int, float] = {}

    def __call__(self, work: Progress) -> None:
        now = time.monotonic()
        due = now - self._shown.setdefault(id(work), now) >= _LINE_SECONDS
        if due or (work.ended and _deserves_a_last_line(work)):
            self._shown[id(work)] = now
            _say_with_time(f"{work.label}: {describe(work)}")
        if work.ended:
            self._shown.pop(id(work), None)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("eagle3pipe", "flows")]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


@contextmanager
def showing() -> Iterator[None]:
    """Show log lines and progress: bars on a terminal, plain lines elsewhere."""
    logging.raiseExceptions = False  # a full disk has a message of its own
    watcher = _Bars() if console.is_terminal else _Lines()
    with progress.on_progress(watcher), logging_to(_Terminal(logging.INFO)):
        yield


@contextmanager
def logging_to_file(path: Path) -> Iterator[None]:
    """Tracebacks go here, and never to the terminal."""
    path.parent.mkdir(exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    with logging_to(handler):
        yield


def show_checks(checks: "list[CheckResult]") -> None:
    """Warnings and the plan in full, and the others by name. The refusal that follows explains a failure."""
    from eagle3pipe.preflight.findings import worth_reading

    for check in checks:
        log.debug("preflight: %s: %s. %s %s", check.id, check.status, check.message, check.fix)
    shown = worth_reading(checks)
    for check in shown:
        warns = check.status == "warn"
        say(f"\nWarning ({check.id}):" if warns else f"\n{check.id.capitalize()}:", "bold")
        text = check.message + (f"\nFix: {check.fix}" if warns and check.fix else "")
        say(textwrap.indent(text, "  "), "yellow" if warns else None)
    say("")
    for status, heading in _VERDICTS.items():
        if ids := [check.id for check in checks if check.status == status and check not in shown]:
            say(f"{heading}: {', '.join(ids)}.", "bold red" if status == "fail" else "dim")
    say("preflight.json in the run folder says what each check found.\n", "dim")


def show_drafts(ranking: "Ranking") -> None:
    from eagle3pipe.report.verdict import caveats, describe_measurement, verdict

    if ranking.drafts:
        say(f"{'name':<18}{'date':<12}{'length':<8}{'95% interval':<15}its data, and what differs", "bold")
    for each in ranking.drafts:
        length = interval = ""
        if each.score:
            length = f"{each.score.acceptance_length:.3f}"
            interval = "{:.2f} to {:.2f}".format(*each.score.figures["confidence_interval"])
        marks = ranking.marks(each)
        what = [
            each.origin.data,
            each.origin.source or ranking.overrides(each),
            *(f"[{mark}]" for mark in marks),
        ]
        say(
            f"{each.name:<18}{each.date or '':<12}{length:<8}{interval:<15}{' '.join(filter(None, what))}",
            "green" if "best" in marks else None,
        )
    if ranking.latest:
        measurement = f"\nAcceptance lengths on {describe_measurement(ranking.latest.figures)}."
        say(" ".join([measurement, *caveats(ranking.ranked[0])]))
    say(verdict(ranking))
