"""`rates.json`: what the servers have done for this run folder, and in how many seconds.

It is written as the work goes, so a kill loses little of it. It only serves estimates.
"""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, astuple, dataclass
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from eagle3pipe.system import progress
from eagle3pipe.system.files import fingerprint, read_if_whole, write_json

if TYPE_CHECKING:
    from eagle3pipe.settings import Settings

# prefill, one_pass: the extraction server without and with answers to generate.
# plain: our own server that only answers. answer_urls: the user's servers. load: loading the model.
Activity = Literal["prefill", "one_pass", "plain", "answer_urls", "load"]

_SAVE_SECONDS = 60
_ENGINE_SPEED = {"backend", "tensor_parallel_size", "flags", "args", "urls", "concurrency"}
_SERVERS_SPEED = {"answer_urls", "answer_concurrency"}


@dataclass(frozen=True)
class Timing:
    samples: float = 0
    read: float = 0  # tokens that were prefilled
    written: float = 0  # tokens that were generated
    seconds: float = 0


def measured_timings(settings: Settings) -> dict[Activity, Timing]:
    """The timings that were measured with the same model and engine settings."""
    stored = _stored(settings.run_dir).get("timings", {})
    keys = {activity: _key(activity, settings) for activity in get_args(Activity)}
    return {activity: Timing(**stored[key]) for activity, key in keys.items() if key in stored}


def seconds_per_sample(run_dir: Path) -> float | None:
    """The mean time from a prompt to its shard, including any server that answered first."""
    stored = _stored(run_dir)
    timings = stored.get("timings", {})
    answering = [each for key, each in timings.items() if key.startswith(("plain", "answer_urls"))]
    answered = {name: sum(each[name] for each in answering) for name in ("samples", "seconds")}
    means = [each["seconds"] / each["samples"] for each in (stored, answered) if each.get("samples")]
    return sum(means) or None


def timing_servers(settings: Settings) -> AbstractContextManager[None]:
    """Within the block, the progress of loads, answers and extraction is added to the file."""
    path = settings.run_dir / "rates.json"
    finished = _stored(settings.run_dir)  # without the work in progress
    if not finished:  # it may be damaged
        path.unlink(missing_ok=True)
    next_save = 0.0

    def note(work: progress.Progress) -> None:
        nonlocal finished, next_save
        activity = _activity(work, settings)
        if activity is None or (not work.ended and time.monotonic() < next_save):
            return
        updated = _with_work(finished, work, _key(activity, settings))
        if work.ended:
            finished = updated
        next_save = 0.0 if work.ended else time.monotonic() + min(work.seconds, _SAVE_SECONDS)
        with suppress(OSError):
            write_json(path, updated)

    return progress.on_progress(note)


def _stored(run_dir: Path) -> dict[str, Any]:
    return read_if_whole(run_dir / "rates.json") or {}


def _key(activity: Activity, settings: Settings) -> str:
    names = _SERVERS_SPEED if activity == "answer_urls" else _ENGINE_SPEED
    engine = settings.engine.model_dump(mode="json", include=names)
    return f"{activity} {fingerprint([settings.model.path, engine])}"


def _activity(work: progress.Progress, settings: Settings) -> Activity | None:
    """What this progress is a timing of. None for other work, and while there is nothing to count."""
    if not any(work.counts.values()):
        return None
    if work.label == "extract":
        return "one_pass" if work.counts["written"] else "prefill"
    if work.label == "answer":
        return "answer_urls" if settings.engine.answer_urls else "plain"
    return "load" if work.label == "load" else None


def _with_work(stored: dict[str, Any], work: progress.Progress, key: str) -> dict[str, Any]:
    timings = stored.get("timings", {})
    earlier = Timing(**timings.get(key, {}))
    if work.label == "load":  # a run that attaches midway sees only a part of one
        timing = Timing(seconds=max(earlier.seconds, work.seconds))
    else:
        new = work.done - work.done_at_start, work.counts["read"], work.counts["written"], work.seconds
        timing = Timing(*map(add, astuple(earlier), new))
    if work.label == "extract":
        samples, seconds = stored.get("samples", 0), stored.get("seconds", 0)
        stored = stored | {"samples": samples + work.done, "seconds": seconds + work.seconds}
    return stored | {"timings": timings | {key: asdict(timing)}}
