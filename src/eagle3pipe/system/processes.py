"""Processes that we started, told apart from strangers that inherited their pid."""

import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Process:
    """A pid with its start time, which no later process shares. Safe to store and to read back."""

    pid: int
    birth: str

    @staticmethod
    def of(pid: int) -> "Process":
        return Process(pid, _birth(pid) or "")

    @property
    def alive(self) -> bool:
        return _birth(self.pid) == self.birth

    @property
    def suspended(self) -> bool:
        """Whether SIGSTOP or a debugger has stopped it."""
        return _status(self.pid)[0] in ("T", "t")

    @property
    def working(self) -> bool:
        """Whether any of its threads, except the caller, is running or waiting for a core or a disk."""
        with suppress(OSError):
            threads = (int(each.name) for each in Path(f"/proc/{self.pid}/task").iterdir())
            return any(
                _status(f"{self.pid}/task/{each}")[0] in ("R", "D")
                for each in threads
                if each != threading.get_native_id()
            )
        return False

    def listens_on(self, port: int) -> bool:
        with suppress(psutil.Error):
            sockets = psutil.Process(self.pid).net_connections("tcp")
            return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets)
        return False

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _status(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the state on. A process that is gone counts as a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() or ["Z"]
    except OSError:
        return ["Z"]


def _birth(pid: int) -> str | None:
    """Boot id and start tick: unlike a wall-clock start time, they hold when the clock is set."""
    state, *fields = _status(pid)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{boot}:{fields[18]}"


def end(processes: list[Process], grace: float) -> None:
    """Ask the processes to exit, kill those still there after `grace` seconds, and wait for them."""
    for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, 60.0)):
        for process in processes:
            process.signal(number)
            process.signal(signal.SIGCONT)  # a suspended process acts on no request
        deadline = time.monotonic() + patience
        while any(process.alive for process in processes) and time.monotonic() < deadline:
            time.sleep(0.05)


def raise_open_file_limit() -> None:
    """Each request in flight takes a socket, and a server runs more of them than the usual 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def claimed_port(preferred: int | None = None) -> Iterator[tuple[int, int]]:
    """A free loopback port for a server that is yet to start, and a descriptor for that server to inherit.

    A server takes seconds to bind its port. While the descriptor is open anywhere, no other run on this
    machine chooses the same port, whatever its user or home folder.
    """
    for port in chain([preferred] if preferred else [], (free_port() for _ in range(100))):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0eagle3pipe-port-{port}")
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield port, claim.fileno()
            return
    raise OSError("no loopback port can be listened on")


def home() -> Path:
    """Where things that outlive a run are registered: engines and the local Prefect server."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("EAGLE3PIPE_HOME") or state / "eagle3pipe").absolute()
