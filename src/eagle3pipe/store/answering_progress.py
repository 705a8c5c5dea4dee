"""`answering.json`: how far plain servers have come with the answers. It only serves `status`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eagle3pipe.system import progress
from eagle3pipe.system.files import read_if_whole, write_json

_FILE = "answering.json"
_SAVE_SECONDS = 5


def answering_progress(run_dir: Path) -> dict[str, int] | None:
    return read_if_whole(run_dir / _FILE)


@contextmanager
def noting_answers(run_dir: Path) -> Iterator[None]:
    due = 0.0

    def note(work: progress.Progress) -> None:
        nonlocal due
        if work.label == "answer" and (work.ended or time.monotonic() > due):
            due = time.monotonic() + min(work.seconds, _SAVE_SECONDS)
            with suppress(OSError):
                write_json(run_dir / _FILE, {"done": work.done, "total": work.total})

    progress.watchers.append(note)
    try:
        yield
    finally:
        progress.watchers.remove(note)
