"""Start an engine that outlives the pipeline, or attach to the one that is already there."""

import fcntl
import json
import logging
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eagle3pipe.engine.client import healthy
from eagle3pipe.engine.handover import sweep
from eagle3pipe.engine.installed import engine_path
from eagle3pipe.engine.launch import Launch, answering_launch, launch_for
from eagle3pipe.engine.registry import Resident, engines_folder, in_use, list_engines, registered
from eagle3pipe.engine.server_log import load_progress, relay_log, warm_up_step, why_it_died
from eagle3pipe.engine.stalls import await_answer, end_dying, watching_engine
from eagle3pipe.settings import Settings
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.files import atomic, fingerprint, locked, write_secret
from eagle3pipe.system.processes import Child, Mark, claimed_port
from eagle3pipe.system.progress import track
from eagle3pipe.system.units import show_duration
from eagle3pipe.system.watchdog import SLOW_SECONDS, USUAL_SECONDS, Watch
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import require_unchanged
from eagle3pipe.target.weights import download_weights

log = logging.getLogger(__name__)

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def find_engine(launch: Launch, target: Target) -> Resident | None:
    resident = Resident.read(_folder(launch, target))
    return resident if resident is not None and resident.server.alive else None


@contextmanager
def use_engine(
    launch: Launch, target: Target, engine: EngineSettings, run_dir: Path | None = None
) -> Iterator[Resident]:
    """Yield the engine once it answers. It stays up afterwards. A load is counted in `run_dir`."""
    folder = _folder(launch, target)
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    for dead in registered():
        if not dead.server.alive:
            dead.stop()  # its workers may still hold GPU memory
    alone = not in_use(folder)
    with locked(folder / "users.lock", fcntl.LOCK_SH):
        with locked(engines_folder() / "start.lock") as lock:
            resident = find_engine(launch, target)
            idle_timeout = max(engine.idle_timeout, resident.idle_timeout if resident else 0)
            with atomic(folder / "idle_timeout") as temporary:
                temporary.write_text(str(idle_timeout))
            if resident is None:
                _start(launch, target, folder, lock, run_dir)
            else:
                log.info(
                    "Attached to the resident engine (pid %d); the model is not loaded again.", resident.pid
                )
        resident = resident or _started(folder)
        if alone and launch.handover:
            sweep(launch.handover, age=0)
        with relay_log(resident.log):
            _wait_until_healthy(resident, engine)
            yield resident


@contextmanager
def use_own_server(
    settings: Settings, target: Target, answering: bool, counted: bool = True
) -> Iterator[Resident]:
    """Yield the run's engine, or the plain vLLM that is `answering` before it, after stopping the other.

    A `counted` load is noted in the run folder.
    """
    extracting = launch_for(settings, target)
    plain = answering_launch(settings, target) if settings.engine.backend == "vllm" else None
    launch, other = (plain, extracting) if answering else (extracting, plain)
    assert launch is not None
    if find_engine(launch, target) is None:
        download_weights(target)  # only a moved run folder has anything left to fetch here
        require_unchanged(target)
        running = find_engine(other, target) if other else None
        if running:
            release(running)
    with use_engine(launch, target, settings.engine, settings.run_dir if counted else None) as server:
        yield server


def release(resident: Resident) -> None:
    """Stop an engine that this run is done with, unless another run is using it."""
    if in_use(resident.folder):
        log.info("The engine (pid %d) stays up: another run is using it.", resident.pid)
    else:
        resident.stop()
        log.info("Stopped the engine (pid %d).", resident.pid)


def _folder(launch: Launch, target: Target) -> Path:
    return engines_folder() / fingerprint([target.identity, launch.command, launch.env])


def _gpus(env: dict[str, str]) -> list[str] | None:
    """Return the GPUs that a process with this environment sees. None is all of them."""
    if shutil.which("nvidia-smi") is None:
        return []
    visible = env.get("CUDA_VISIBLE_DEVICES")
    return None if visible is None else [gpu for gpu in visible.split(",") if gpu]


def _start(launch: Launch, target: Target, folder: Path, lock: int, run_dir: Path | None) -> None:
    env = {**os.environ, **_QUIET, "PYTHONUNBUFFERED": "1", **launch.env}
    env["PATH"] = engine_path(launch.command[0], env)
    gpus = _gpus(env)
    for other in list_engines():
        if other.occupies(gpus):
            raise other.in_the_way()
    if launch.handover:
        launch.handover.mkdir(parents=True, exist_ok=True, mode=0o700)
        if launch.handover.stat().st_uid != os.getuid():
            raise Refusal(f"{launch.handover} belongs to another user.", "Set engine.handover_dir.")
    if run_dir:
        (run_dir / "loads").mkdir(parents=True, exist_ok=True)
    env["EAGLE3PIPE_SECRETS"] = json.dumps(launch.secrets)  # for the keeper
    env["VLLM_API_KEY"] = secrets.token_urlsafe(32)
    write_secret(folder / "key", env["VLLM_API_KEY"])
    (folder / "answered").unlink(missing_ok=True)
    if (folder / "engine.log").exists():
        (folder / "engine.log").replace(folder / "engine.before.log")
    with claimed_port() as (port, claim), (folder / "engine.log").open("ab") as output:
        record = {
            "id": secrets.token_hex(8),
            "url": f"http://127.0.0.1:{port}",
            "model": target.path,
            "gpus": gpus,
            "handover": launch.handover and str(launch.handover),
        }
        orders = {
            "folder": str(folder),
            "record": record,
            "lock": lock,
            "loads": run_dir and str(run_dir / "loads"),
        }
        keeper = [sys.executable, "-m", "eagle3pipe.engine.keeper", json.dumps(orders)]
        command = [*keeper, *launch.command, "--host", "127.0.0.1", "--port", str(port)]
        Child(command, Mark("keeper"), env, output, "stays", pass_fds=[lock, claim]).wait()


def _started(folder: Path) -> Resident:
    with locked(engines_folder() / "start.lock"):  # the keeper holds it until the engine is on record
        resident = Resident.read(folder)
    if resident is None:
        raise why_it_died(folder / "engine.log", "The engine did not start")
    log.info("Started the engine (pid %d). Its log: %s", resident.pid, resident.log)
    return resident


def _wait_until_healthy(resident: Resident, engine: EngineSettings) -> None:
    answered = resident.folder / "answered"
    if answered.exists():
        await_answer(resident, "The engine died")
        return
    # A load that spins for a whole engine.load_timeout without reading a file is ended, not left running.
    longest = max(engine.load_timeout, SLOW_SECONDS) - 30
    with watching_engine(resident, "loading the model", "slow", USUAL_SECONDS, longest) as watch:
        if not healthy(resident.url):
            _await_load(resident, engine.load_timeout, watch)
    answered.touch()


def _await_load(resident: Resident, timeout: float, watch: Watch) -> None:
    deadline = time.monotonic() + timeout
    with track("load", None, "files") as progress:
        last_file = 0.0  # seconds into the load
        while not healthy(resident.url):
            if not resident.server.alive:
                raise end_dying(resident, "The engine died while loading")
            if time.monotonic() > deadline:
                raise StageFailure(
                    f"The engine is still loading after engine.load_timeout ({show_duration(timeout)}). It "
                    "was left running: repeat the command to wait longer, or run `eagle3pipe engine stop`.",
                    log=resident.log,
                )
            text = resident.log.read_text(errors="replace")
            done, total = load_progress(text) or (0, None)
            if done != progress.done:
                watch.moved()
                last_file = progress.seconds
            warming_up = _describe_warm_up(progress.seconds - last_file, text) if done == total else ""
            progress.update(done, total, warming_up)
            time.sleep(0.5)
        progress.counts["loads"] = 1
        progress.note = f"ready after {show_duration(progress.seconds)}"


def _describe_warm_up(seconds: float, log_text: str) -> str:
    step = warm_up_step(log_text)
    text = f"vLLM has been warming up for {show_duration(seconds)}"
    return f"{text}, now {step}" if step else text
