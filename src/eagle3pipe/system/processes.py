"""Processes that we start: how they are found again and ended, and the ports and limits that they need."""

import os
import resource
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import psutil

from eagle3pipe.system.cores import without_our_spin
from eagle3pipe.system.files import make_private

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # for ranks that share a machine

# PR_SET_PDEATHSIG survives exec, so it also works for a program that knows nothing of us.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)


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
            threads = {int(each.name) for each in Path(f"/proc/{self.pid}/task").iterdir()}
            others = threads - {threading.get_native_id()}
            return any(_status(f"{self.pid}/task/{each}")[0] in ("R", "D") for each in others)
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


@dataclass(frozen=True)
class Mark:
    """An environment variable that a child and all that it starts inherit.

    It finds them from any process, also after their parents have died.
    """

    role: str
    value: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def env(self) -> dict[str, str]:
        return {f"EAGLE3PIPE_{self.role.upper()}": self.value}

    def processes(self) -> list[Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self.env.items() <= process.environ().items():
                    found.append(Process.of(process.pid))
        return [process for process in found if process.alive]

    def end(self, grace: float) -> bool:
        """End all marked processes. False if one outlives SIGKILL, as when it is stuck in a driver."""
        while processes := self.processes():
            end(processes, grace)
            if any(process.alive for process in processes):
                return False
        return True


class Child(subprocess.Popen[bytes]):
    """A marked process in a session of its own, so that Ctrl-C reaches it only through us.

    `orphaned` is what becomes of it if we are killed. It `stays`, it `dies` at once, or it `is told`
    through `released`, and can save its work.
    """

    def __init__(
        self,
        command: Sequence[str],
        mark: Mark,
        env: Mapping[str, str],
        output: IO[Any] | int | None,
        orphaned: Literal["stays", "dies", "is told"],
        **options: Any,
    ) -> None:
        self.mark = mark
        if orphaned == "dies":
            command = [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, *command]
        super().__init__(
            command,
            # Without SPT_NOENV, a process that renames itself would lose its mark.
            env={**without_our_spin(env), **mark.env, "SPT_NOENV": "1"},
            stdin=subprocess.PIPE if orphaned == "is told" else subprocess.DEVNULL,
            start_new_session=True,
            **{"stdout": output, "stderr": output, **options},
        )

    def ended_within(self, seconds: float | None) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode is not None

    def release(self) -> None:
        """Close its standard input, as our death would. A child that `is told` then finishes and exits."""
        if self.stdin is not None:
            self.stdin.close()

    def end(self, grace: float = 0) -> None:
        """End it, and every process that it has started."""
        try:
            self.mark.end(grace)
        finally:
            self.kill()  # its mark cannot be read during an exec
            self.ended_within(30)
            self.release()


def released(seconds: float | None) -> bool:
    """Called in a child that `is told`: wait up to `seconds` for the starter to release it or die."""
    return bool(select.select([0], [], [], seconds)[0])


def on_devices(devices: list[int] | None) -> dict[str, str]:
    """What a child's environment needs so that it sees only these GPUs. None is all."""
    return {} if devices is None else {"CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}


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
    for attempt in range(100):
        port = preferred if preferred and attempt == 0 else free_port()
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
    folder = Path(os.environ.get("EAGLE3PIPE_HOME") or state / "eagle3pipe").absolute()
    with suppress(OSError):  # whoever needs to write there says so
        make_private(folder)
    return folder
