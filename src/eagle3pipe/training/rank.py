"""One training rank: `python -m eagle3pipe.training.rank FOLDER`, as `launch` starts it.

Its standard error is the training's log. On standard output it sends events to whoever started it: a
pipe still works when the disk is full.
"""

import errno
import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle3pipe.store.training import load_job
from eagle3pipe.system.errors import Explained, StageFailure, is_lasting
from eagle3pipe.system.processes import Process, released

log = logging.getLogger("eagle3pipe")

EVENT = "eagle3pipe-event "
MEETING_FILE = "EAGLE3PIPE_MEETING_FILE"
GRACE = 600.0  # seconds for a last checkpoint, which takes 5 GB or more at Kimi's size


def _send(kind: str, **content: Any) -> None:
    with suppress(OSError):  # the owner may be dead, and the checkpoint is still to be written
        os.write(1, f"\n{EVENT}{json.dumps({'kind': kind, **content})}\n".encode())


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send("log", level=record.levelno, text=record.getMessage())


def _stop_with_parent() -> None:
    """Stop as on SIGTERM once the pipeline or torchrun is gone, however it went."""
    parent = Process.of(os.getppid())
    while parent.alive and not released(0.5):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.kill(os.getpid(), signal.SIGKILL)


def _run(folder: Path, first: bool) -> str:
    from eagle3pipe.training.group import join_group
    from eagle3pipe.training.loop import TrainingLoop

    ranks = join_group(os.environ.get(MEETING_FILE))
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):  # until here there was nothing to save
        signal.signal(number, lambda *_: stop.set())

    def on_step(done: int, total: int, note: str) -> None:
        if first:
            _send("progress", done=done, total=total, note=note)

    def on_phase(doing: str, pace: str) -> None:
        if first:
            _send("phase", doing=doing, pace=pace)

    return TrainingLoop(folder, load_job(folder), ranks, stop, on_step, on_phase).run()


def explain(error: Exception) -> Explained:
    """The cause in one line, with the fix where we know one."""
    if isinstance(error, Explained):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        fix = "Checkpoints are intact; free some space and repeat the command."
        return StageFailure(f"The disk is full ({error}).", fix)
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{type(error).__name__}: {first_line[:500]}"
    if isinstance(error, MemoryError) or "out of memory" in cause:
        return StageFailure(
            cause,
            "See that no engine holds the GPU. Then lower train.micro_batch_tokens, which resumes "
            "from the last checkpoint, or else draft.vocab_size, which trains anew from the same shards.",
        )
    return StageFailure(cause)


def main(folder: Path) -> int:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    rank = os.environ["RANK"]
    first = os.environ["LOCAL_RANK"] == "0"  # on its node
    logging.basicConfig(format=f"%(asctime)s rank {rank} %(levelname)s %(message)s")
    log.setLevel(logging.INFO if first else logging.ERROR)
    if first:
        log.addHandler(_Relay())
    try:
        ending = _run(folder, first)
    except Exception as error:
        explained = explain(error)
        kind = "refusal" if is_lasting(error) else "failure"
        _send(kind, text=explained.cause, fix=explained.fix, named=explained is error)
        logging.getLogger().error("%s", explained, exc_info=explained is not error)
        return 1
    _send("ending", ending=ending)
    return 0


if __name__ == "__main__":
    # Python's own exit would wait for collectives that a dead rank never joins.
    os._exit(main(Path(sys.argv[1])))
