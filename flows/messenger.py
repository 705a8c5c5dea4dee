"""The process that sends a run's notifications: `python -m flows.messenger`, as `notify.py` starts it.

It reads JSON lines: the arguments of `Messenger`, and then messages. If they end before a last one, the run
was killed, and it says so itself. It prints a warning for each thing that failed, and never an address.
"""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal

_LAST_SECONDS = 120  # for the last notification, after which SIGALRM ends this process


def unreported_marker(run_dir: Path) -> Path:
    """The file that exists while the end of a run is yet to be reported."""
    return run_dir / "untold"


def _warn(text: str) -> None:
    with suppress(OSError):  # the run may be gone
        os.write(1, f"{text}\n".encode())


class Messenger:
    def __init__(self, urls: list[str], model: str, run_dir: str) -> None:
        import apprise

        self._model = model
        self._run_dir = Path(run_dir)
        self._services = {}  # by the number of their address, which stands for it in warnings
        for number, url in enumerate(urls, 1):
            service = apprise.Apprise()
            if service.add(url):
                self._services[number] = service
            else:
                _warn(
                    f"Apprise cannot read address {number} of notify.urls, so it will hear nothing. "
                    "Try it with: apprise -vv -b test ADDRESS"
                )

    def send(self, kind: str, event: str, text: str) -> None:
        title = f"eagle3pipe: {self._model} {event}"
        body = f"{text}\nRun folder: {self._run_dir} on {socket.gethostname()}"

        def send_to(number: int) -> None:
            with suppress(Exception):  # whatever a service's plugin raises may quote the address
                if self._services[number].notify(body, title, kind, body_format="text"):
                    return
            _warn(f"Address {number} of notify.urls did not take the notification '{title}'.")

        with ThreadPoolExecutor() as pool:
            list(pool.map(send_to, self._services))

    def report_kill(self) -> None:
        unreported_marker(self._run_dir).unlink(missing_ok=True)
        during = ""
        with suppress(Refusal, OSError):
            stages = RunRecord.load(self._run_dir).stages
            during = next((f" during {name}" for name, stage in stages.items() if stage.status != "done"), "")
        text = f"Its process was killed{during}, by hand or for lack of memory. Repeat the command to resume."
        self.send("failure", "was killed", text)


def main() -> None:
    if os.fork():  # leave the pipeline's process tree, which may be killed as a whole
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a shutdown ends the run too, and that is to be reported
    messenger = Messenger(**json.loads(sys.stdin.readline()))
    for message in (json.loads(line) for line in sys.stdin if line.endswith("\n")):
        if message.pop("last"):
            signal.alarm(_LAST_SECONDS)
            return messenger.send(**message)
        messenger.send(**message)
    signal.alarm(_LAST_SECONDS)
    messenger.report_kill()


if __name__ == "__main__":
    main()
