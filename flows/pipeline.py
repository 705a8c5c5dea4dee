"""The Prefect flow: one retryable task for each stage."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run, task_run
from prefect.states import Cancelled, Completed, Failed, State

from eagle3pipe.errors import Refusal, StageFailure
from eagle3pipe.hub import retry_delay
from eagle3pipe.pipeline.report.page import write_report
from eagle3pipe.pipeline.report.summary import summary_lines
from eagle3pipe.pipeline.run import Run, explained
from eagle3pipe.redaction import hide
from eagle3pipe.stage_names import StageName
from eagle3pipe.units import show_duration
from flows.console import plain
from flows.monitor import Monitor
from flows.server import Server
from flows.stopping import stop_on_signals

log = logging.getLogger(__name__)

FLOW_NAME = "eagle3pipe"


@dataclass
class Outcome:
    """Kept apart from Prefect's state, which is lost when its server is."""

    started: bool = False
    finished: bool = False  # every stage that was asked for is done
    stage: StageName = "preflight"
    error: BaseException | None = None


def run_as_flow(run: Run, overrides: list[str], server: Server) -> Outcome:
    outcome, name = Outcome(), run.settings.model_name

    @flow(name=FLOW_NAME, flow_run_name=run_name(name), persist_result=False)
    def train(overrides: list[str]) -> State:
        log.info("Watch it at %s", server.address(f"/runs/flow-run/{flow_run.id}"))
        return run_stages(run, outcome)

    try:
        state = train([hide(override) for override in overrides], return_state=True)
        ending = f"{state.name}: {state.message}"
    except Exception as error:
        ending = repr(error)
        if outcome.started:
            log.warning("The Prefect server was not told how the run ended: %s", ending)
    if not outcome.finished and outcome.error is None:
        what = f"broke off during {outcome.stage}" if outcome.started else "did not start"
        raise StageFailure(
            f"The flow {what} on the Prefect server at {server.api} ({ending}). Check that server, or unset "
            "PREFECT_API_URL to use a local one."
        )
    return outcome


def run_name(model: str) -> str:
    return f"{model} {time.strftime('%b %d %H:%M:%S')}".replace("{", "(").replace("}", ")")


def run_stages(run: Run, outcome: Outcome) -> State:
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
            previous: list[Any] = []
            for name in run.stage_names:
                outcome.stage = name
                state = _stage_task(name, run, monitor, outcome)(wait_for=previous, return_state=True)
                if not state.is_completed():
                    outcome.error = outcome.error or StageFailure(str(state.message))
                    return Failed(message=plain(f"{name}: {outcome.error}"))
                previous = [state]
            monitor.show_summary(summary_lines(run))
            outcome.finished = True
        except KeyboardInterrupt as stopped:
            log.info("Stopped by %s during %s.", stopped, outcome.stage)
            outcome.error = stopped
            return Cancelled(message="Stopped. Repeating the command resumes it.")
        except Exception as error:
            outcome.error = explained(error, run.settings)
            return Failed(message=plain(str(outcome.error)))
    return Completed()


def _stage_task(name: StageName, run: Run, monitor: Monitor, outcome: Outcome) -> Callable[..., State]:
    settings = run.settings
    retries, timeout = settings.retries.get(name, 0), settings.timeouts.get(name) or None
    delays = [retry_delay(settings.retry_delay, attempt) for attempt in range(min(retries, 50))]

    def worth_retrying(_task: Any, attempt: Any, state: State) -> bool:
        if not isinstance(outcome.error, Exception):  # Prefect's timeout is none, and has unwound the stage
            outcome.error = StageFailure(
                f"It took longer than timeouts.{name} ({show_duration(timeout or 0)})."
            )
        if isinstance(outcome.error, Refusal):
            return False
        if attempt.run_count <= retries:
            with monitor.in_task():
                log.warning(
                    "%s failed: %s Retry %d of %d follows.", name, outcome.error, attempt.run_count, retries
                )
        return True

    @task(
        name=name,
        task_run_name=name,
        retries=retries,
        retry_delay_seconds=delays or None,
        retry_condition_fn=worth_retrying,
        timeout_seconds=timeout,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    def stage() -> State:
        outcome.error = None
        with monitor.in_task():
            if name == "preflight" and run.checks and task_run.run_count == 1:
                monitor.show_checks(run.checks)
            try:
                worked = run.run_stage(name)
                if name == "evaluate":
                    write_report(run)
            except Exception as error:
                outcome.error = explained(error, settings)
                raise StageFailure(plain(str(outcome.error))) from None
            took = show_duration(run.record.stages[name].seconds)
            log.info("%s: %s", name, f"done, after {took} of work" if worked else "reused")
        return Completed() if worked else Completed(name="Reused")

    return stage
