"""The engines that are up on this machine, each in a folder named by its fingerprint."""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import locked, read_if_whole
from eagle3pipe.system.processes import Mark, Process, end, home

RECORD = "engine.json"
_DYING_SECONDS = 15


@dataclass(frozen=True)
class Resident:
    """The record of an engine, which outlives the run that started it."""

    folder: Path
    id: str  # of this start
    server: Process
    url: str
    model: str
    gpus: list[str] | None  # None: all of them
    handover: str | None

    @staticmethod
    def read(folder: Path) -> "Resident | None":
        record = read_if_whole(folder / RECORD)
        if record is None:
            return None
        return Resident(folder, **{**record, "server": Process(**record["server"])})

    @property
    def pid(self) -> int:
        return self.server.pid

    @property
    def mark(self) -> Mark:
        return Mark("engine", self.id)

    def occupies(self, gpus: list[str] | None) -> bool:
        """Whether it is on any of these GPUs, each named by its index or its UUID. None is all of them."""
        if gpus is None or self.gpus is None:
            return gpus != [] and self.gpus != []
        return any(
            name == own or (own.startswith("GPU-") and name.startswith(own))
            for name in gpus
            for own in self.gpus
        )

    def in_the_way(self) -> Refusal:
        """The refusal for a run that needs this engine's GPUs for one with other settings."""
        fix = "Repeat the settings that started it, or stop it with `eagle3pipe engine stop`."
        if in_use(self.folder):
            fix = (
                "Another run is using it: wait for that, or choose other GPUs with engine.devices. "
                "`eagle3pipe engine stop` would end it, and that run's extraction with it."
            )
        return Refusal(f"An engine with other settings holds the GPUs (pid {self.pid}, {self.model}).", fix)

    @property
    def key(self) -> str:
        return (self.folder / "key").read_text()

    @property
    def log(self) -> Path:
        return self.folder / "engine.log"

    @property
    def idle_timeout(self) -> float:
        """The longest that any of its runs has asked for."""
        return float((self.folder / "idle_timeout").read_text() or 0)

    def note_answer(self) -> None:
        """Record that it works, so that another run whose requests hang does not end it."""
        with suppress(OSError):
            (self.folder / "answered").write_text(str(os.getpid()))

    def answered_another_within(self, seconds: float) -> bool:
        with suppress(OSError):
            path = self.folder / "answered"
            return (
                path.read_text() not in ("", str(os.getpid()))
                and time.time() - path.stat().st_mtime < seconds
            )
        return False

    def await_last_words(self) -> None:
        """Give a dying engine a moment to finish its log, to which its keeper adds the exit status."""
        deadline = time.monotonic() + _DYING_SECONDS
        while Resident.read(self.folder) == self and time.monotonic() < deadline:
            time.sleep(0.05)

    def stop(self) -> None:
        """End the server and all its workers. A process has freed its GPU memory once it is gone."""
        if self.server.alive:
            end([self.server], grace=30)
        if not self.mark.end(grace=5):
            return  # the record stays, so that stopping can be tried again
        with locked(engines_folder() / "start.lock"):
            current = Resident.read(self.folder)
            if current is not None and current.id == self.id:
                if self.handover:
                    shutil.rmtree(self.handover, ignore_errors=True)
                (self.folder / RECORD).unlink()


def in_use(folder: Path) -> bool:
    """Whether any run is attached to the engine in this folder."""
    try:
        with locked(folder / "users.lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


def engines_folder() -> Path:
    return home() / "engines"


def registered() -> list[Resident]:
    """All engines on record, also those whose server has died: their workers may still be there."""
    found = (Resident.read(path.parent) for path in sorted(engines_folder().glob(f"*/{RECORD}")))
    return [resident for resident in found if resident is not None]


def list_engines() -> list[Resident]:
    return [resident for resident in registered() if resident.server.alive]
