"""Child processes: how they are started, found again, watched and ended."""

import secrets
import select
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, Literal

import psutil

from eagle3pipe.system.cores import without_our_spin
from eagle3pipe.system.processes import Process, end

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # for ranks that share a machine

# PR_SET_PDEATHSIG survives exec, so it also works for a program that knows nothing of us.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)


def on_devices(devices: list[int] | None) -> dict[str, str]:
    """What a child's environment needs so that it sees only these GPUs. None is all."""
    return {} if devices is None else {"CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}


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
        output: IO[Any] | None,
        orphaned: Literal["stays", "dies", "is told"],
        **options: Any,
    ) -> None:
        self.mark = mark
        super().__init__(
            [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, *command] if orphaned == "dies" else command,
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
