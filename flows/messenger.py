"""The process that sends a run's notifications: `python -m flows.messenger`, as `notify.py` starts it.

It reads JSON lines: its orders, and then messages. If they end before a last one, the run was killed, and it
says so itself. It answers with a line for each thing that failed, and never repeats an address.
"""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal

_LAST_SECONDS = 120


def _complain(text: str) -> None:
    with suppress(OSError):  # the run may be gone
        os.write(1, f"{text}\n".encode())


class _Addresses:
    def __init__(self, urls: list[str]) -> None:
        import apprise

        self._each = {number: apprise.Apprise() for number in range(1, len(urls) + 1)}
        for number, url in enumerate(urls, 1):
            if not self._each[number].add(url):
                del self._each[number]
                _complain(
                    f"Apprise cannot read address {number} of notify.urls, so it will hear nothing. "
                    "Try it with: apprise -vv -b test ADDRESS"
                )

    def send(self, kind: str, title: str, body: str) -> None:
        def send_to(number: int) -> None:
            with suppress(Exception):  # whatever a service's plugin raises may quote the address
                if self._each[number].notify(body, title, kind, body_format="text"):
                    return
            _complain(f"Address {number} of notify.urls did not take the notification '{title}'.")

        with ThreadPoolExecutor() as pool:
            list(pool.map(send_to, self._each))


def _killed(orders: dict[str, Any]) -> dict[str, Any]:
    during = ""
    with suppress(Refusal, OSError):
        stages = RunRecord.load(Path(orders["run_dir"])).stages
        during = next((f" during {name}" for name, stage in stages.items() if stage.status != "done"), "")
    body = f"Its process was killed{during}, by hand or for lack of memory. Repeat the command to resume."
    return {"kind": "failure", "title": f"{orders['name']} was killed", "body": f"{body}\n{orders['where']}"}


def main() -> None:
    if os.fork():  # leave the pipeline's process tree, which may be killed as a whole
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a shutdown ends the run too, and that is to be told
    orders = json.loads(sys.stdin.readline())
    addresses = _Addresses(orders["urls"])
    messages = (json.loads(line) for line in sys.stdin if line.endswith("\n"))
    while (message := next(messages, None)) and not message.pop("last"):
        addresses.send(**message)
    signal.alarm(_LAST_SECONDS)
    if message is None:
        Path(orders["untold"]).unlink(missing_ok=True)
    addresses.send(**(message or _killed(orders)))


if __name__ == "__main__":
    main()
