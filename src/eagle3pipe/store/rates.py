"""`rates.json`: how many samples the engine has given this run folder, and in how many seconds.

It is written as the work goes, so a kill loses little of it. It only serves estimates.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eagle3pipe import progress
from eagle3pipe.files import read_if_whole, write_json

_SAVE_SECONDS = 60


def _totals(run_dir: Path) -> tuple[float, float]:
    stored = read_if_whole(run_dir / "rates.json") or {}
    return stored.get("samples", 0), stored.get("seconds", 0)


def seconds_per_sample(run_dir: Path) -> float | None:
    samples, seconds = _totals(run_dir)
    return seconds / samples if samples else None


@contextmanager
def timing_extraction(run_dir: Path) -> Iterator[None]:
    samples, seconds = _totals(run_dir)
    due = 0.0
    if not samples:  # it may be damaged
        (run_dir / "rates.json").unlink(missing_ok=True)

    def note(work: progress.Progress) -> None:
        nonlocal samples, seconds, due
        if work.label != "extract" or not work.done:
            return
        if work.ended or time.monotonic() > due:
            due = time.monotonic() + min(work.seconds, _SAVE_SECONDS)
            with suppress(OSError):
                write_json(
                    run_dir / "rates.json",
                    {"samples": samples + work.done, "seconds": seconds + work.seconds},
                )
        if work.ended:
            samples, seconds = samples + work.done, seconds + work.seconds

    progress.watchers.append(note)
    try:
        yield
    finally:
        progress.watchers.remove(note)
