"""The Hugging Face hub: downloads that leave nothing behind, and which of its errors are worth a retry."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock

from eagle3pipe.system.errors import Explained, Refusal, StageFailure, one_line

log = logging.getLogger(__name__)

T = TypeVar("T")

# By name, since the hub client's releases use different HTTP libraries.
_LOST_CONNECTION = {"ConnectionError", "TimeoutError", "TransportError"}
_LASTING = {"OfflineModeIsEnabled", "GatedRepoError"}
_COME_BACK_LATER = (408, 429)


class HubTrouble(StageFailure):
    """The hub is busy, down or out of reach, so the same request may succeed later."""


@contextmanager
def hub_errors(what: str, fix: str, in_doubt: type[Explained] = Refusal) -> Iterator[None]:
    """Turn an error of the block into HubTrouble if a retry may help, a Refusal if not, else `in_doubt`."""
    try:
        yield
    except Exception as error:  # the hub client lets its HTTP library's errors through
        passing, telling = _diagnose(error)
        if passing is None and isinstance(error, OSError) and error.errno:
            raise  # this machine's own, such as a full disk
        cause = one_line(telling) or type(error).__name__
        kind = in_doubt if passing is None else HubTrouble if passing else Refusal
        raise kind(f"{what} ({cause}).", fix) from error


def _diagnose(error: BaseException) -> tuple[bool | None, BaseException]:
    """Whether a retry may help (None if unknown), and the error to quote to the user.

    The first cause that says anything about the hub decides. An HTTP answer is quoted in place of the outer
    error, because the hub client blames the connection for some answers, such as a 403.
    """
    cause: BaseException | None = error
    while cause is not None:
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if kinds & _LASTING:
            return False, cause if status else error
        if status:  # 403 is also the answer to a download link that has expired
            return None if status == 403 else bool(status >= 500 or status in _COME_BACK_LATER), cause
        if kinds & _LOST_CONNECTION:
            return True, error
        cause = cause.__cause__ or cause.__context__
    return None, error


def retry_delay(first: float, attempt: int) -> float:
    return float(min(first * 2**attempt, 600))


def with_retries(ask: Callable[[], T], retries: int, delay: float) -> T:
    """Retry while the hub is in trouble. For work before the flow, whose tasks have their own retries."""
    for attempt in range(retries):
        try:
            return ask()
        except HubTrouble as trouble:
            log.warning("%s Retry %d of %d follows.", trouble, attempt + 1, retries)
            time.sleep(retry_delay(delay, attempt))
    return ask()


def cache_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def download(repository: str, name: str, revision: str | None) -> Path:
    """One file of a model, from the cache if it is there."""
    import huggingface_hub

    remove_broken_downloads(repository)
    what = f"The hub did not give {name} of {repository}"
    # The hub has listed the file, and a transfer can break in many ways.
    with hub_errors(what, "Check the network, and run `hf auth login` if the model is gated.", HubTrouble):
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))


def remove_broken_downloads(repository: str) -> None:
    """The hub client neither resumes nor deletes the part of a file that a killed download leaves."""
    folder = cache_folder(repository)
    for part in list(folder.glob("blobs/*.*.incomplete")):
        # Whoever is still downloading the file holds this lock.
        lock = folder.parent / ".locks" / folder.name / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), filelock.FileLock(lock, timeout=0):
            part.unlink()
