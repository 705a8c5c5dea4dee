"""`run.json`: who runs a folder, what each stage last did, and which artifacts are current.

It is for people and commands. Whether a stage is done is decided by the artifacts, not by this.
"""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import filelock

from eagle3pipe.stage_names import STAGES
from eagle3pipe.store.manifest import Command
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import make_private, read_if_whole, read_json, write_json

log = logging.getLogger(__name__)

_FORMAT = 2  # so that the releases before manifests refuse the folder

StageStatus = Literal["pending", "running", "failed", "done"]


@dataclass
class StageRecord:
    status: StageStatus = "pending"
    inputs: dict[str, Any] = field(default_factory=dict)
    artifacts: dict[str, str] = field(default_factory=dict)  # by role, relative to the run folder
    seconds: float = 0.0  # of work on these inputs, over all attempts
    command: Command | None = None  # that last began it


@dataclass
class RunRecord:
    folder: Path
    stages: dict[str, StageRecord] = field(default_factory=lambda: {name: StageRecord() for name in STAGES})
    holder: str = ""
    flow_run: str | None = None  # Prefect's id for the latest invocation
    redoing: str | None = None  # the stage of a `redo` that has not succeeded yet
    distrusted: bool = False  # the canary has cast doubt on the stored states since the last redo=extract

    @staticmethod
    def load(folder: Path) -> "RunRecord":
        if not (folder / "run.json").exists():
            if (folder / "settings.json").exists() and (folder / "run.lock").exists():
                raise Refusal(
                    f"{folder} has lost its run.json.", "Repeat the run's command, which makes it again."
                )
            near = [str(path.parent) for each in (folder, Path("runs")) for path in each.glob("*/run.json")]
            hint = f", such as {' or '.join(sorted(set(near))[:3])}" if near else ""
            raise Refusal(
                f"{folder} is not a run folder: it has no run.json.", f"Give a run's run.dir{hint}."
            )
        content = read_json(folder / "run.json", _FORMAT)
        stages = {}
        for name, stage in content.pop("stages").items():
            command = stage.pop("command", None)
            stages[name] = StageRecord(**stage, command=Command(**command) if command else None)
        return RunRecord(folder, stages, **content)

    @staticmethod
    def observe(folder: Path) -> "RunRecord":
        """The record as another process should see it: no stage is running unless the folder is held."""
        record = RunRecord.load(folder)
        if is_held(folder):
            return record
        later = RunRecord.load(folder)  # the run may have ended just now, or another have begun
        return later.abandoned() if later.holder == record.holder else later

    def abandoned(self) -> "RunRecord":
        """Mark as failed whatever the last holder left running."""
        for stage in self.stages.values():
            if stage.status == "running":
                stage.status = "failed"
        return self

    def save(self) -> None:
        content = asdict(self) | {"format": _FORMAT}
        del content["folder"]
        write_json(self.folder / "run.json", content)

    @property
    def current(self) -> set[str]:
        """The results that the latest settings use, by their paths within the folder."""
        return {path for stage in self.stages.values() for path in stage.artifacts.values()}

    def artifact(self, role: str) -> Path | None:
        found = (stage.artifacts[role] for stage in self.stages.values() if role in stage.artifacts)
        return next((self.folder / path for path in found if (self.folder / path).exists()), None)


@contextmanager
def hold(folder: Path, patience: float = 2) -> Iterator[RunRecord]:
    """Take the run folder for this process alone. The lock dies with it."""
    try:
        if not make_private(folder):
            log.warning("Other users can read %s. To keep a run private, give it a folder inside.", folder)
        lock = filelock.FileLock(folder / "run.lock", thread_local=False)
        lock.acquire(patience)
    except filelock.Timeout:
        holder = (read_if_whole(folder / "run.json", _FORMAT) or {}).get(
            "holder", "a process that just started"
        )
        raise Refusal(
            f"{folder} is in use by {holder}.", "Wait for it, stop it, or choose another run.dir."
        ) from None
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise Refusal(f"Cannot write to run.dir={folder}: {error.strerror}.", "Choose another.") from error
    try:
        record = RunRecord(folder)
        if read_if_whole(folder / "run.json", _FORMAT):
            record = RunRecord.load(folder).abandoned()
        since = time.strftime("%Y-%m-%d %H:%M")
        record.holder = f"pid {os.getpid()} on {socket.gethostname()}, since {since}"
        with suppress(OSError):  # `clean` must work on a full disk
            record.save()
        yield record
    finally:
        lock.release()


def is_held(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / "run.lock", timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # a read-only copy
        return False


def loads_of(run_dir: Path) -> set[str]:
    """The ids of the engines that were started for a run folder."""
    return {path.name for path in (run_dir / "loads").glob("*")}
