"""Starting the ranks, hearing from them, and making sure that none is left. Imports no torch."""

import json
import logging
import math
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from eagle3pipe.settings import Settings
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.peer_to_peer import with_peer_choice
from eagle3pipe.store.training import Ending, Job, save_job
from eagle3pipe.system.cores import usable_cores
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.files import write_json
from eagle3pipe.system.processes import LOOPBACK, Child, Mark, Process, end, on_devices
from eagle3pipe.system.progress import track
from eagle3pipe.system.watchdog import USUAL_SECONDS, Watch
from eagle3pipe.training import rank
from eagle3pipe.training.tracking import following_metrics

log = logging.getLogger(__name__)

ATTEMPT_FILE = "attempt.json"  # there while the first node wants the others to run
_MEETING_SECONDS = 3600  # for the user to start the other nodes
_KILLED_RANK = re.compile(rb"exitcode\s*: -(\d+)")  # in torchrun's words


class TrainerProcess:
    """The ranks of one node. In a rehearsal they show no progress and get no time for a last checkpoint."""

    def __init__(self, process: Child, log_path: Path, rehearsal: bool, watch: Watch) -> None:
        self._watch = watch
        self._rehearsal = rehearsal
        self.process = process
        self._started = Process.of(process.pid)
        self.log_path = log_path
        self._log_start = log_path.stat().st_size
        self._ending: Ending | None = None
        self._errors: list[dict[str, Any]] = []
        # The caller's context tells its log handlers which stage a line belongs to.
        self._listener = threading.Thread(target=copy_context().run, args=(self._listen,), daemon=True)
        self._listener.start()

    def wait(self, timeout: float | None) -> Ending | None:
        """None while it is still running. Raises the root cause if it failed."""
        if not self.process.ended_within(timeout):
            return None
        self.close()
        if self._watch.failure is not None:
            raise self._watch.failure
        if self._errors or self._ending is None:
            raise self._root_cause(self.process.returncode)
        if self._ending == "stopped":
            raise StageFailure(
                "The trainer was told to stop from outside, and saved its work.", log=self.log_path
            )
        return self._ending

    @property
    def has_exited(self) -> bool:
        """Safe to ask from another thread than the one that calls `wait`."""
        return not self._started.alive

    def _root_cause(self, status: int) -> Exception:
        """The error to show. When one rank fails or is killed, the others fail only for having lost it."""
        error = min(self._errors, key=lambda each: (not each["named"], _lost_a_rank(each)), default=None)
        if error and error["kind"] == "refusal":
            return Refusal(error["text"], error["fix"])
        unexplained = error is None or (not error["named"] and _lost_a_rank(error))
        killing = self._killing(status) if unexplained else None
        if killing:
            return StageFailure(killing, log=self.log_path)
        if error:
            return StageFailure(f"Training failed: {error['text']}", error["fix"], self.log_path)
        return StageFailure(f"The trainer exited with status {status}.", log=self.log_path)

    def _killing(self, status: int) -> str | None:
        """A sentence, if a signal killed the trainer or one of its ranks."""
        with self.log_path.open("rb") as file:
            file.seek(self._log_start)
            reported = [int(number) for number in _KILLED_RANK.findall(file.read())]
        if status >= 0 and not reported:
            return None
        who = "The trainer" if status < 0 else "A training rank"
        killer = signal.Signals(-status if status < 0 else min(reported))
        hint = " The system does that when memory runs out." if killer == signal.SIGKILL else ""
        return f"{who} was killed by {killer.name}.{hint}"

    def close(self) -> None:
        _end_training(self.process.mark, 0 if self._rehearsal else rank.GRACE)
        self.process.end()
        self._listener.join(30)

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines, ExitStack() as stack:
            progress = None
            for event in filter(None, map(_event, lines)):
                if self._rehearsal and event["kind"] in ("log", "progress"):
                    continue
                if event["kind"] == "phase":
                    self._watch.moved(event["doing"], event["pace"])
                elif event["kind"] == "log":
                    log.log(event["level"], "%s", event["text"])
                elif event["kind"] == "progress":
                    self._watch.moved(f"taking step {event['done'] + 1}", "steady")
                    if progress is None:  # the clock starts only now, so this step stays out of the rate
                        progress = stack.enter_context(track("train", event["total"], "steps", event["done"]))
                    progress.update(event["done"], event["total"], event["note"])
                elif event["kind"] == "ending":
                    self._watch.moved("exiting", "slow")
                    self._ending = event["ending"]
                else:
                    self._errors.append(event)


def _lost_a_rank(error: dict[str, Any]) -> bool:
    return re.search("gloo|NCCL|by peer", error["text"]) is not None


def _event(line: bytes) -> dict[str, Any] | None:
    """The event on a line of a rank's output. None for anything else that a library prints."""
    text = line.decode(errors="replace")
    if text.startswith(rank.EVENT):
        with suppress(ValueError):
            return json.loads(text.removeprefix(rank.EVENT))
    return None


@contextmanager
def running_trainer(folder: Path, job: Job) -> Iterator[TrainerProcess]:
    """Leaving the block for any reason makes the ranks checkpoint and exit."""
    folder = folder.resolve()
    _end_training(training_mark(folder, 0))  # ranks of a killed pipeline may still be saving
    save_job(folder, job)
    with following_metrics(folder, job), ExitStack() as stack:
        if job.train.nnodes > 1:
            write_json(folder / ATTEMPT_FILE, {"attempt": secrets.token_hex(8)})
            stack.callback((folder / ATTEMPT_FILE).unlink, missing_ok=True)
            command = shlex.join([sys.executable, "-m", "eagle3pipe.training.node", str(folder)])
            for node in range(1, job.train.nnodes):
                log.info(
                    "Unless it is running there already, run this on node %d: %s %d", node, command, node
                )
        yield stack.enter_context(running_node(folder, job, 0))


@contextmanager
def running_node(folder: Path, job: Job, node: int, rehearsal: bool = False) -> Iterator[TrainerProcess]:
    log_path = folder / (f"train-node{node}.log" if node else "train.log")
    mark = training_mark(folder, node)
    _end_training(mark)
    # A rehearsal has a time limit of its own, and the first node watches for all.
    patience = math.inf if rehearsal or node else USUAL_SECONDS
    first = _MEETING_SECONDS if job.train.nnodes > 1 else 0
    kill = partial(mark.end, 0)
    watch = Watch("The trainer", "starting", "slow", patience, mark.processes, kill, log_path, first=first)
    with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as scratch, log_path.open("ab") as log_file, watch:
        launcher, env = _launcher(job, node, Path(scratch))
        command = [sys.executable, *launcher, "-m", rank.__name__, str(folder)]
        process = Child(command, mark, env, log_file, "is told", stdout=subprocess.PIPE)
        trainer = TrainerProcess(process, log_path, rehearsal, watch)
        try:
            yield trainer
        finally:
            trainer.close()


def training_mark(folder: Path, node: int) -> Mark:
    return Mark("training", f"{node}:{folder}")


def given_to_ranks(settings: Settings) -> dict[str, str]:
    """hardware.env for the ranks. With several nodes `auto` is off, since preflight tries only this one."""
    return with_peer_choice(settings.hardware.env, settings.run_dir if settings.train.nnodes == 1 else None)


def training_environment(
    train: TrainSettings, given: dict[str, str], inherited: Mapping[str, str]
) -> dict[str, str]:
    """The environment of the ranks. `given` is from `given_to_ranks`."""
    defaults = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if train.nnodes == 1 else {}
    if train.nnodes == 1 or (train.rendezvous or "").startswith(("127.0.0.1:", "localhost:")):
        defaults |= LOOPBACK
    if train.nproc > 1:  # torchrun would give each rank one thread
        defaults["OMP_NUM_THREADS"] = str(max(usable_cores() // train.nproc, 1))
    return {**defaults, **inherited, **given, **on_devices(train.devices)}


def _launcher(job: Job, node: int, scratch: Path) -> tuple[list[str], dict[str, str]]:
    """What goes between `python` and the rank's module, and the environment."""
    train = job.train
    env = training_environment(train, job.env, os.environ)
    if train.nnodes == train.nproc == 1:  # torchrun would only add its own start-up time
        return [], env | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    torchrun = ["-m", "torch.distributed.run", f"--nnodes={train.nnodes}", f"--nproc-per-node={train.nproc}"]
    torchrun.append(f"--log-dir={scratch}")
    if train.nnodes > 1:
        host, _, port = (train.rendezvous or "").partition(":")
        meeting = [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
        return [*torchrun, *meeting, f"--rdzv-conf=timeout={_MEETING_SECONDS}"], env
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={scratch / 'agent'}"]
    return [*torchrun, *meeting, "--local-addr=127.0.0.1"], env | {rank.MEETING_FILE: str(scratch / "ranks")}


def abandon_training(folder: Path) -> None:
    """End the first node's ranks without a checkpoint."""
    _end_training(training_mark(folder, 0), 0)


def _end_training(mark: Mark, grace: float = rank.GRACE) -> None:
    """End the ranks first, so that they can save a checkpoint; then torchrun and the rest."""
    try:
        end([process for process in mark.processes() if _is_rank(process)], grace)
    finally:  # a second Ctrl-C gives up on the checkpoint
        mark.end(5)


def _is_rank(process: Process) -> bool:
    with suppress(psutil.Error):
        words = psutil.Process(process.pid).cmdline()
        return rank.__name__ in words and "torch.distributed.run" not in words
    return False
