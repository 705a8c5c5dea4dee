"""A `train` or `evaluate` command from start to exit status: lock, preflight, flow and closing words."""

import logging
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from eagle3pipe.engine.registry import in_use, list_engines
from eagle3pipe.pipeline.run import Run
from eagle3pipe.report.ranking import Ranking
from eagle3pipe.report.summary import summary_lines
from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import StageName
from eagle3pipe.store.record import RunRecord, hold
from eagle3pipe.system.errors import GpusTaken, Refusal, StageFailure, explaining
from eagle3pipe.system.interrupts import Stopped, stop_on_signals
from eagle3pipe.system.processes import Child, Mark
from eagle3pipe.system.redaction import HIDDEN
from eagle3pipe.system.units import show_duration
from flows.config import public_argument
from flows.console import errors, logging_to_file, say, show_checks, show_drafts, showing
from flows.defaults import keep_defaults
from flows.notify import Notifier
from flows.server import Server, find_or_start

log = logging.getLogger(__name__)

_SHARED = ("fetch", "extract")  # trying these again for each run of a sweep could cost a model load each


def log_path(settings: Settings) -> Path:
    return settings.run_dir / "logs" / "run.log"


def _command_line(arguments: Sequence[str] = ()) -> str:
    """Without secrets. The default is this process's own."""
    program = "python -m flows.train" if sys.argv[0].endswith("train.py") else "eagle3pipe"
    return f"{program} {shlex.join(map(public_argument, arguments or sys.argv[1:]))}"


@cache  # once for all runs of a sweep
def _keep_command(run_dir: Path, line: str) -> None:
    with (run_dir / "commands.log").open("a", encoding="utf-8", errors="replace") as file:
        file.write(f"# {time.strftime('%Y-%m-%d %H:%M:%S')} in {Path.cwd()}\n{line}\n")


@contextmanager
def open_run(
    settings: Settings, named: Sequence[str] = (), arguments: Sequence[str] = (), sweep_goes_on: bool = False
) -> Iterator[tuple[Run, Notifier]]:
    """`arguments` are those of the same command, for a run that was not started from a shell."""
    with (
        explaining(settings.run_dir),
        hold(settings.run_dir) as record,
        logging_to_file(log_path(settings)),
        showing(),
        Notifier(settings) as notifier,
        explaining(settings.run_dir),  # again, while the log can take a traceback
    ):
        log.info("Run folder: %s", settings.run_dir)
        _keep_command(settings.run_dir, _command_line(arguments))
        keep_defaults(settings.run_dir)
        run = Run(settings, record, named, sweep_goes_on)
        run.on_stall = notifier.stalled
        for warning in run.abandoned_work:
            log.warning("%s", warning)
        try:
            yield run, notifier
        except Refusal as refusal:  # such as for a disk that the work left behind fills
            refusal.fix = "\n".join([refusal.fix, *run.abandoned_work])
            raise


def conclude(run: Run, notifier: Notifier, stage: StageName, error: BaseException | None) -> None:
    """After the flow. Raises its error."""
    notifier.stage = stage
    if error is not None:
        raise error
    notifier.result = "\n".join(f"{label + ':':<20}{value}" for label, value in summary_lines(run))


def run_all(variants: list[tuple[Settings, list[str]]], named: list[str]) -> int:
    """One after the other. A variant that fails, as by too high a learning rate, does not end a sweep."""
    is_sweep = len(variants) > 1
    if is_sweep and any(_loads_again(settings) for settings, _ in variants):
        say(
            "Shards beyond shards.disk_budget are made again for each run, which takes model loads.", "yellow"
        )
    shared = set.intersection(*(set(overrides) for _, overrides in variants))
    servers: list[Server] = []
    worst = 0
    failed: list[str] = []
    folders: list[Path] = []
    for number, (settings, overrides) in enumerate(variants, 1):
        varied = " ".join(public_argument(override) for override in overrides if override not in shared)
        if varied:
            say(f"\nRun {number} of {len(variants)}: {varied}", "bold")
        goes_on = bool(failed) or any(later.run_dir == settings.run_dir for later, _ in variants[number:])
        status, stage = _run_one(settings, overrides, named, varied, goes_on, servers)
        worst = max(worst, status)
        if status:
            failed.append(varied)
        elif settings.run_dir not in folders:
            folders.append(settings.run_dir)
        if status > 128:  # stopped
            break
        if status and stage in _SHARED and number < len(variants):
            say(f"The sweep ends here, since its other runs need the {stage} stage too.", "bold red", errors)
            break
    else:
        for folder in folders if is_sweep or len(named) > 1 else []:
            say(f"\nThe drafts of {folder}:")
            show_drafts(Ranking(RunRecord.load(folder)))
        if failed and is_sweep:
            say(f"{len(failed)} of {len(variants)} runs failed: {'; '.join(failed)}.", "bold red", errors)
    if servers:
        servers[-1].exit_even_if_gone(worst)
    return worst


def _loads_again(settings: Settings) -> bool:
    return bool(settings.shards.disk_budget) and not (settings.engine_stays or settings.engine.urls)


def _run_one(
    settings: Settings,
    overrides: list[str],
    named: list[str],
    varied: str,
    sweep_goes_on: bool,
    connected: list[Server],
) -> tuple[int, StageName | None]:
    """The exit status, and the stage in which the flow ended."""
    stop_on_signals()
    stage: StageName | None = None
    try:
        with open_run(settings, named, sweep_goes_on=sweep_goes_on) as (run, notifier):
            server = find_or_start()  # it starts while preflight works
            notifier.stage = "preflight"
            if run.checks:
                show_checks(run.checks)
            if any(check.status == "fail" for check in run.checks) and not server.answers():
                run.run_stage("preflight")  # refuses, without keeping the user waiting for the UI
            server.wait()
            server.connect()
            connected.append(server)
            from flows.pipeline import run_as_flow

            outcome = run_as_flow(run, overrides, varied, server)
            stage = outcome.stage
            conclude(run, notifier, outcome.stage, outcome.error)
            say(f"\n{notifier.result}")
            return 0, stage
    except KeyboardInterrupt as stopped:
        say("Stopped. Finished work is kept.", "bold", errors)
        _say_how_to_resume(settings)
        return 128 + (stopped.number if isinstance(stopped, Stopped) else signal.SIGINT), stage
    except StageFailure as failure:
        what = f"Stage {stage}" if stage else "The run"
        say(f"{what} failed: {failure}", "bold red", errors)
        say(f"Log: {log_path(settings)}" + (f" and {failure.log}" if failure.log else ""), to=errors)
        _say_how_to_resume(settings)
        return 1, stage
    except GpusTaken as taken:
        say(str(taken), "bold yellow", errors)
        _say_how_to_resume(settings)
        return 2, stage
    except Refusal as refusal:
        say(str(refusal), "bold red", errors)
        _say_what_is_running(settings)
        return 2, stage


def _say_how_to_resume(settings: Settings) -> None:
    _say_what_is_running(settings)
    line = _command_line()
    say(f"To resume, repeat the command: {line}", to=errors)
    if HIDDEN in line:
        say(f"Put your own values back in place of {HIDDEN}.", to=errors)


def _say_what_is_running(settings: Settings) -> None:
    names = settings.model.path, str(Path(settings.model.path).expanduser().resolve())
    for engine in list_engines():
        if engine.model in names and not in_use(engine.folder):
            say(
                f"The engine for {engine.model} is still up (pid {engine.pid}), so resuming within "
                f"{show_duration(engine.idle_timeout)} will not load the model again. "
                "To free it: eagle3pipe engine stop",
                to=errors,
            )


def detach(settings: Settings, arguments: list[str]) -> int:
    """Start the same command in a session of its own, which a dropped connection does not reach."""
    output = settings.run_dir / "logs" / "console.log"
    with explaining(settings.run_dir), hold(settings.run_dir):
        output.parent.mkdir(exist_ok=True)
    with output.open("ab") as file:
        command = [sys.executable, "-m", "flows.cli", *arguments]
        child = Child(command, Mark("run"), os.environ, file, "stays")
    folder = shlex.quote(str(settings.run_dir))
    say(f"Running detached, as pid {child.pid}.")
    say(f"  follow:  tail -f {shlex.quote(str(output))}")
    say(f"  look in: eagle3pipe ui, or eagle3pipe status {folder}")
    say(f"  stop:    kill {child.pid}")
    return 0
