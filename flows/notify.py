"""Notifications of how a run ended, and of its stalls.

A process of its own does the sending, so that no service can hold a run up or fail it. That process also
outlives a run that is killed, and reports that. Unlike an automation in Prefect, it needs no server to be
up, and stores no address.
"""

import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Self

from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import STAGES
from eagle3pipe.system.errors import GpusTaken, Stalled
from eagle3pipe.system.processes import Child, Mark
from flows.console import plain
from flows.messenger import unreported_marker

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 3  # after which the messenger goes on alone


class Notifier:
    """Sends a run's stalls and outcome to notify.urls, if any are set.

    The outcome is how its `with` block ends.
    """

    def __init__(self, settings: Settings) -> None:
        self.result = "It has finished."
        self.stage = "its start"
        self._settings = settings
        self._unreported = unreported_marker(settings.run_dir)
        self._messenger: Child | None = None
        self._lock = threading.Lock()
        if settings.notify.urls:
            try:
                self._start()
            except OSError as error:
                log.warning("Notifications may not work: %s.", error)

    def _start(self) -> None:
        command = [sys.executable, "-m", "flows.messenger"]
        self._messenger = Child(
            command, Mark("messenger"), os.environ, subprocess.DEVNULL, "is told", stdout=subprocess.PIPE
        )
        self._listener = threading.Thread(target=_log_warnings_of, args=[self._messenger], daemon=True)
        self._listener.start()
        urls = [url.get_secret_value() for url in self._settings.notify.urls]
        self._write(urls=urls, model=self._settings.model_name, run_dir=str(self._settings.run_dir))
        if self._unreported.exists():
            self._send("warning", "resumes", "The run before this one was cut off, as by a reboot.")
        self._unreported.touch()

    def stalled(self, stall: Stalled) -> None:
        self._send("warning", "has stalled", f"{stall}\nIt is ended, and tried again if retries are left.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._messenger is None:
            return
        with suppress(OSError):
            self._unreported.unlink()
        self._send(*self._outcome(error), last=True)
        with suppress(OSError):
            self._messenger.release()
        self._listener.join(_CLOSING_SECONDS)

    def _outcome(self, error: BaseException | None) -> tuple[str, str, str]:
        """Return the kind, event and text of the last notification."""
        if isinstance(error, GpusTaken):
            return "info", "needs the GPUs", str(error)
        if isinstance(error, KeyboardInterrupt):
            return "info", "was stopped", f"{str(error) or 'A signal'} stopped it during {self.stage}."
        if error is not None:
            return "failure", "has failed", f"It failed during {self.stage}: {error}"
        if self._settings.until != STAGES[-1]:
            return "success", f"has stopped after {self._settings.until}, as asked", self.result
        return "success", "has finished", self.result

    def _send(self, kind: str, event: str, text: str, last: bool = False) -> None:
        self._write(kind=kind, event=event, text=plain(text)[:1500], last=last)

    def _write(self, **fields: object) -> None:
        if self._messenger and self._messenger.stdin:
            with self._lock, suppress(OSError, ValueError):
                pipe = self._messenger.stdin.fileno()
                os.set_blocking(pipe, False)  # a messenger that hangs must not hold the run up
                os.write(pipe, json.dumps(fields).encode() + b"\n")


def _log_warnings_of(messenger: Child) -> None:
    messenger.wait()  # the part of it that stays our child
    for line in messenger.stdout or []:
        log.warning("%s", line.decode().strip())
