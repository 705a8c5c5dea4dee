"""An engine that is up but does no work must be ended, or every retry would attach to it again."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from eagle3pipe.engine.client import RequestFailed, healthy
from eagle3pipe.engine.pool import EngineLost, EngineStuck
from eagle3pipe.engine.registry import Resident
from eagle3pipe.engine.server_log import has_crashed, why_it_died
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.system.errors import StageFailure, Stalled
from eagle3pipe.system.processes import Process
from eagle3pipe.system.watchdog import SLOW_SECONDS, USUAL_SECONDS, Pace, Watch, describe_suspended, raising

log = logging.getLogger(__name__)

_SILENT_SECONDS = 180  # for /health, of an engine that once answered


def answer_seconds(engine: EngineSettings) -> float:
    """The default limit on time without progress. It lets one hung request time out and be tried again."""
    return max(1.5 * engine.request_timeout, USUAL_SECONDS)


@contextmanager
def watching_engine(
    resident: Resident | None, doing: str, pace: Pace, seconds: float, longest: float = SLOW_SECONDS
) -> Iterator[Watch]:
    """Without a resident, the servers are those of engine.urls, which are not ours to end."""

    def end() -> None:
        if resident:
            give_up(resident, watch.seconds)

    def processes() -> list[Process]:  # this one too, which computes the canary's side
        engines = resident.mark.processes() if resident else []
        return [*engines, Process.of(os.getpid())]

    log_path = resident.log if resident else None
    watch = Watch("The engine", doing, pace, seconds, processes, end, log_path, longest)
    with raising(watch):
        yield watch


@contextmanager
def supervising(
    resident: Resident | None, engine: EngineSettings, when: str, task: str = "the canary"
) -> Iterator[Watch]:
    """Watch the engine during `task` and any work after it, and explain any way in which it fails."""
    log_path = resident.log if resident else None
    try:
        with watching_engine(resident, f"answering {task}", "slow", answer_seconds(engine)) as watch:
            yield watch
    except EngineStuck as error:
        raise stuck(resident, str(error), engine) from None
    except EngineLost:
        if resident is None:
            raise no_replica(engine) from None
        raise why_it_was_lost(resident, when) from None
    except RequestFailed as error:
        if resident and not healthy(resident.url):
            raise why_it_was_lost(resident, f"during {task}") from None
        if error.is_the_servers:
            raise stuck(resident, f"it answers /health, but not {task} ({error})", engine) from None
        raise StageFailure(f"The engine failed the requests of {task}: {error}.", log=log_path) from error
    except StageFailure as error:
        error.log = error.log or log_path
        raise


def no_replica(engine: EngineSettings) -> StageFailure:
    return StageFailure(
        f"None of the engines in engine.urls answers ({', '.join(engine.urls)}).", "Start one of them."
    )


def give_up(resident: Resident, silent_for: float) -> None:
    """End it, unless it has worked for another run while it was silent to this one."""
    if resident.answered_another_within(silent_for / 2) and not describe_suspended(resident.mark.processes()):
        log.info("The engine (pid %d) stays up: it answers another run.", resident.pid)
        return
    resident.stop()
    log.info("Ended the engine (pid %d).", resident.pid)


def stuck(resident: Resident | None, how: str, engine: EngineSettings) -> Stalled:
    """End a resident engine that does no work, and return the failure to raise."""
    if resident is None:
        return Stalled(f"The engine in engine.urls is stuck: {how}.", "Restart it.")
    give_up(resident, 2 * engine.request_timeout)
    return Stalled(f"The engine is stuck: {how}.", log=resident.log)


def await_answer(resident: Resident, what: str) -> None:
    """Wait for an engine that once answered /health. If it is dead, `what` begins the message."""
    with watching_engine(resident, "asked for its health", "steady", _SILENT_SECONDS):
        while True:
            if healthy(resident.url):
                return
            if not resident.server.alive or has_crashed(resident.log):
                break
            time.sleep(0.5)
    raise end_dying(resident, what)


def end_dying(resident: Resident, what: str) -> StageFailure:
    """End what is left of an engine, and return the failure that its log tells of."""
    resident.await_last_words()
    resident.stop()
    return why_it_died(resident.log, what)


def why_it_was_lost(resident: Resident, when: str) -> StageFailure:
    """The failure to raise after a request and /health have failed. Ends the engine unless it is back."""
    if suspended := describe_suspended(resident.mark.processes()):
        resident.stop()
        return Stalled(f"The engine stalled {when}: {suspended}.", log=resident.log)
    try:
        await_answer(resident, f"The engine was lost {when}")
    except StageFailure as failure:
        return failure
    return StageFailure(f"The engine fell silent {when}, and answers again.", log=resident.log)
