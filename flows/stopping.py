"""Ctrl-C, SIGTERM and a closed terminal all unwind the stage in the same way."""

import os
import signal
from contextlib import suppress
from types import FrameType

from eagle3pipe.system.interrupts import raise_from_handler


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def stop_on_signals() -> None:
    def stop(number: int, _frame: FrameType | None) -> None:
        with suppress(OSError):  # a plain write, since the signal may have interrupted one
            os.write(
                2,
                b"\nStopping. If it is training, it saves a checkpoint first; a second signal skips that.\n",
            )
        raise_from_handler(Stopped(number))

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to go on
        signal.signal(signal.SIGHUP, stop)
