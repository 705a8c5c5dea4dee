"""Take over the file in which an engine left one request's states, and check every sample."""

import asyncio
import fcntl
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from eagle3pipe.states import Layout, States
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.weights import read_header

_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I32": "<i4", "I64": "<i8"}


class BadStates(Exception):
    """The states of one sample are absent or cannot be right."""


class BadValues(BadStates):
    """They are of the right tokens and shape, but not finite or all alike."""


def take_states(path: Path, token_ids: list[int], layout: Layout, timeout: float) -> States:
    """Wait for the engine to finish the file, read it, and delete it with its lock."""
    lock = path.with_name(path.name + ".lock")
    try:
        wait_for_writer(lock, timeout)
        return read_states(path, token_ids, layout)
    finally:
        for leftover in (path, lock):
            with suppress(OSError):
                leftover.unlink()


def sweep(folder: Path, age: float) -> None:
    """Delete the files of requests that nobody waits for any more."""
    for stray in folder.glob("cmpl-*.safetensors*"):
        with suppress(OSError):
            if time.time() - stray.stat().st_mtime >= age:
                stray.unlink()


async def keep_swept(folder: Path, age: float) -> None:
    while True:
        sweep(folder, age)
        await asyncio.sleep(60)


def wait_for_writer(lock: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    with suppress(FileNotFoundError), lock.open() as file:
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise BadStates(f"the engine still holds {lock} after {timeout:.0f} s") from None
                time.sleep(0.005)


def read_states(path: Path, token_ids: list[int], layout: Layout, prefix: bool = False) -> States:
    """The checked states of these tokens, mapped and not copied. With `prefix`, the file may hold more."""
    found, states = _map(path, "token_ids", "hidden_states")
    if prefix and found.ndim == 1 and states.ndim == 3:
        found, states = found[: len(token_ids)], states[: len(token_ids)]
    if not np.array_equal(found, token_ids):
        raise BadStates(
            f"the file holds the states of other tokens ({found.size} of them; {len(token_ids)} were sent)"
        )
    expected = (len(token_ids), *layout.shape)
    if states.shape != expected:
        raise BadStates(f"the states have shape {list(states.shape)} instead of {list(expected)}")
    if states.dtype != np.uint16:
        states = _to_bfloat16(states)
    _check_values(states)
    return states


def _map(path: Path, *names: str) -> list[np.ndarray]:
    try:
        header = read_header(path)
        raw = np.asarray(np.memmap(path, mode="r"))
        start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
        tensors = []
        for entry in (header[name] for name in names):
            begin, end = entry["data_offsets"]
            data = raw[start + begin : start + end]
            tensors.append(data.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"]))
        return tensors
    except (Refusal, KeyError, ValueError) as error:
        if not path.exists():
            raise BadStates(f"{path} is not there (is its folder full, or not shared?)") from error
        raise BadStates(f"{path} is cut short or is not a file of hidden states") from error


def _to_bfloat16(values: np.ndarray) -> States:
    if not np.isfinite(values).all():
        raise BadValues("the states hold NaN or infinity")
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)  # to nearest, ties to even


def _check_values(states: States) -> None:
    """Refuses NaN, infinity and constant vectors. Integer maxima of the bits show them without a cast."""
    negative = states.max(-1)  # the bits of the lowest value, if any is below zero
    positive = states.view(np.int16).max(-1)  # the bits of the highest, if any is above
    if (negative >= 0xFF80).any() or (positive >= 0x7F80).any():
        raise BadValues("the states hold NaN or infinity")
    one_sided = states[(negative <= 0x8000) | (positive <= 0)] & 0x7FFF
    if (one_sided.min(-1) == one_sided.max(-1)).any():
        raise BadValues("the states of some tokens are all zero or constant")
