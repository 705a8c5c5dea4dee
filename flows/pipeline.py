"""The Prefect flow: one retryable task for each stage."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run, task_run
from prefect.states import Cancelled, Completed, Failed, State

from eagle3pipe.pipeline.run import Run
from eagle3pipe.report.page import write_report
from eagle3pipe.report.summary import EvaluationSummary, summary_lines
from eagle3pipe.stage_names import StageName
from eagle3pipe.system.errors import Explained, GpusTaken, StageFailure, explained
from eagle3pipe.system.interrupts import left_when, stop_on_signals
from eagle3pipe.system.retry import Retries
from eagle3pipe.system.units import show_duration
from flows.config import public_argument
from flows.console import plain
from flows.monitor import Monitor
from flows.server import Server

log = logging.getLogger(__name__)

FLOW_NAME = "eagle3pipe"


@dataclass
class Outcome:
    """Kept apart from Prefect's state, which is lost when its server is."""

    started: bool = False
    finished: bool = False  # every stage that was asked for is done
    ended: float | None = None  # when the last stage did; only telling the server is left
    stage: StageName = "preflight"
    error: BaseException | None = None


def run_as_flow(run: Run, overrides: list[str], varied: str, server: Server) -> Outcome:
    """`varied` is what sets this run apart in a sweep."""
    outcome = Outcome()
    named = run.artifacts.named
    name = _title(run, plain(named[0]) if named else varied)

    @flow(name=FLOW_NAME, flow_run_name=run_name(name), persist_result=False)
    def train(overrides: list[str]) -> State:
        log.info("Watch it at %s%s", server.address(f"/runs/flow-run/{flow_run.id}"), server.login_hint)
        return run_stages(run, outcome, varied)

    state, ending = None, "it does not answer"
    with left_when(lambda: outcome.ended and server.is_given_up(outcome.ended), again=0.2):
        try:
            state = train(list(map(public_argument, [*named, *overrides])), return_state=True)
            ending = f"{state.name}: {state.message}"
        except Exception as error:
            ending = repr(error)
    if outcome.started and state is None:
        log.warning("The Prefect server was not told how the run ended: %s.", ending)
    if not outcome.finished and outcome.error is None:
        what = f"broke off during {outcome.stage}" if outcome.started else "did not start"
        raise StageFailure(
            f"The flow {what} on the Prefect server at {server.api} ({ending}). Check that server, or unset "
            "PREFECT_API_URL to use a local one."
        )
    return outcome


def run_name(model: str) -> str:
    return f"{model} {time.strftime('%b %d %H:%M:%S')}".replace("{", "(").replace("}", ")")


def _scored_name(run: Run, varied: str) -> str:
    """So that the list of runs is a table of results."""
    found = EvaluationSummary(run)
    draft = found.measured
    what = draft.origin.source or varied or found.ranking.overrides(draft)
    score = f"acceptance {draft.score.acceptance_length:.3f}" if draft.score else ""
    return _title(run, what, score)


def _title(run: Run, *details: str) -> str:
    command = "" if run.artifacts.trains else "evaluate"
    return " ".join(filter(None, [run.settings.model_name, command, *details]))


def run_stages(run: Run, outcome: Outcome, varied: str = "") -> State:
    """The body of the flow."""
    outcome.started = True
    stop_on_signals()  # Prefect has put its own handler in by now
    monitor = Monitor(flow_run.id)
    monitor.tag(run.settings.model_name)
    if run.record.flow_run:
        monitor.mark_crashed(run.record.flow_run)
    run.record.flow_run = str(flow_run.id)
    with monitor.running():
        try:
            for warning in run.abandoned_work:  # the terminal has had them
                get_run_logger().warning("%s", plain(warning))
            previous: list[Any] = []
            for name in run.stage_names:
                outcome.stage = name
                state = _stage_task(name, run, monitor, outcome)(wait_for=previous, return_state=True)
                if isinstance(outcome.error, GpusTaken):
                    return _needs_gpus(outcome.error)
                if not state.is_completed():
                    outcome.error = outcome.error or StageFailure(str(state.message))
                    return Failed(message=plain(f"{name}: {outcome.error}"))
                previous = [state]
            monitor.show_summary(summary_lines(run))
            if "evaluate" in run.stage_names:
                monitor.rename(plain(_scored_name(run, varied)))
            outcome.finished = True
        except KeyboardInterrupt as stopped:
            log.info("Stopped by %s during %s.", stopped, outcome.stage)
            outcome.error = stopped
            return Cancelled(message="Stopped. Repeating the command resumes it.")
        except Exception as error:
            outcome.error = explained(error, run.settings.run_dir)
            return Failed(message=plain(str(outcome.error)))
        finally:
            outcome.ended = time.monotonic()
    return Completed()


def _needs_gpus(taken: GpusTaken) -> State:
    return Cancelled(name="Needs GPUs", message=plain(str(taken)))


def _stage_task(name: StageName, run: Run, monitor: Monitor, outcome: Outcome) -> Callable[..., State]:
    settings = run.settings
    retries = Retries(settings.retries.get(name, 0), settings.retry_delay)
    timeout = None if name == "preflight" else settings.timeouts.get(name)  # preflight watches its own

    def failed(error: Explained) -> None:
        """Prefect counts all of a task's retries, so it is allowed one at a time."""
        outcome.error = error
        retries.note(run.progress_counters(name))
        if retries.grant(error):
            stage.retries, stage.retry_delay_seconds = task_run.run_count, [retries.delay]
            log.warning("%s failed: %s Retry %d of %d follows.", name, error, retries.used, retries.allowed)

    @task(
        name=name,
        task_run_name=name,
        retries=0,
        timeout_seconds=timeout or None,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    def stage() -> State:
        outcome.error, started = None, time.monotonic()
        with monitor.in_task():
            if name == "preflight" and run.checks and task_run.run_count == 1:
                monitor.show_checks(run.checks)
            try:
                worked = run.run_stage(name)
                if name == "evaluate":
                    write_report(run)
            except GpusTaken as taken:
                outcome.error = taken
                return _needs_gpus(taken)
            except Exception as error:
                failed(explained(error, settings.run_dir))
                raise StageFailure(plain(str(outcome.error))) from None
            except asyncio.CancelledError:  # how Prefect's timeout unwinds a task
                failed(StageFailure(f"It took longer than timeouts.{name} ({show_duration(timeout or 0)})."))
                raise
            # Preflight's checks run before the flow does.
            took = run.stage_records[name].seconds if name == "preflight" else time.monotonic() - started
            log.info("%s: %s", name, f"done in {show_duration(took)}" if worked else "reused")
        return Completed() if worked else Completed(name="Reused")

    return stage
