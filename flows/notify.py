"""Telling the owner how a run ended, and when it stalls.

A process of its own does the sending, so that no service can hold a run up or fail it. That process also
outlives a run that is killed, and reports that. Unlike an automation in Prefect, it needs no server to be
up, and stores no address.
"""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import STAGES
from eagle3pipe.system.children import Child, Mark
from eagle3pipe.system.errors import GpusTaken, Stalled
from flows.console import plain

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 3  # after which the messenger goes on alone


class Notifier:
    """Without notify.urls, it is told nothing."""

    def __init__(self, settings: Settings) -> None:
        self.result = "It has finished."
        self.stage = "its start"
        whole = settings.until == STAGES[-1]
        self._done = "has finished" if whole else f"has stopped after {settings.until}, as asked"
        self._name = f"eagle3pipe: {settings.model_name}"
        self._where = f"Run folder: {settings.run_dir} on {socket.gethostname()}"
        self._untold = settings.run_dir / "untold"  # there while the end of a run is yet to be reported
        self._messenger: Child | None = None
        self._lock = threading.Lock()
        if urls := [url.get_secret_value() for url in settings.notify.urls]:
            try:
                self._start({"urls": urls, "run_dir": str(settings.run_dir)})
            except OSError as error:
                log.warning("Notifications may not work: %s.", error)

    def _start(self, orders: dict[str, object]) -> None:
        command = [sys.executable, "-m", "flows.messenger"]
        self._messenger = Child(
            command,
            Mark("messenger"),
            os.environ,
            None,
            "is told",
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._listener = threading.Thread(target=self._listen, args=[self._messenger], daemon=True)
        self._listener.start()
        self._write(orders | {"name": self._name, "where": self._where, "untold": str(self._untold)})
        if self._untold.exists():
            self._tell("warning", "resumes", "The run before this one was cut off, as by a reboot.")
        self._untold.touch()

    def _listen(self, messenger: Child) -> None:
        messenger.wait()  # the part of it that stays our child
        for line in messenger.stdout or []:
            log.warning("%s", line.decode().strip())

    def stalled(self, stall: Stalled) -> None:
        self._tell("warning", "has stalled", f"{stall}\nIt is ended, and tried again if retries are left.")

    def ended(self, error: BaseException | None) -> None:
        if self._messenger is None:
            return
        with suppress(OSError):
            self._untold.unlink()
        if error is None:
            self._tell("success", self._done, self.result, last=True)
        elif isinstance(error, GpusTaken):
            self._tell("info", "needs the GPUs", str(error), last=True)
        elif isinstance(error, KeyboardInterrupt):
            self._tell(
                "info",
                "was stopped",
                f"{str(error) or 'A signal'} stopped it during {self.stage}.",
                last=True,
            )
        else:
            self._tell("failure", "has failed", f"It failed during {self.stage}: {error}", last=True)
        with suppress(OSError):
            self._messenger.release()
        self._listener.join(_CLOSING_SECONDS)

    def _tell(self, kind: str, what: str, body: str, last: bool = False) -> None:
        text = f"{plain(body)[:1500]}\n{self._where}"
        self._write({"kind": kind, "title": f"{self._name} {what}", "body": text, "last": last})

    def _write(self, content: dict[str, object]) -> None:
        if self._messenger and (pipe := self._messenger.stdin):
            with self._lock, suppress(OSError, ValueError):
                os.set_blocking(pipe.fileno(), False)  # a messenger that hangs must not hold the run up
                os.write(pipe.fileno(), json.dumps(content).encode() + b"\n")


@contextmanager
def notifying(settings: Settings) -> Iterator[Notifier]:
    """However the block ends."""
    owner = Notifier(settings)
    try:
        yield owner
    except BaseException as error:
        owner.ended(error)
        raise
    owner.ended(None)
