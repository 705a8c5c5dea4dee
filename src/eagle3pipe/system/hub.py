"""The Hugging Face hub: downloads that leave nothing behind, and which of its errors are worth a retry."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock

from eagle3pipe.system.errors import Explained, Refusal, StageFailure, one_line
from eagle3pipe.system.retry import Retries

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
        kind, quoted = _diagnose(error)
        if kind is None and isinstance(error, OSError) and error.errno:
            raise  # this machine's own, such as a full disk
        cause = one_line(quoted) or type(error).__name__
        raise (kind or in_doubt)(f"{what} ({cause}).", fix) from error


def _diagnose(error: BaseException) -> tuple[type[Explained] | None, BaseException]:
    """Return the kind of error to raise (None if unknown), and the error to quote to the user.

    The first cause that says anything about the hub decides. An HTTP answer is quoted in place of the outer
    error, because the hub client blames the connection for some answers, such as a 403.
    """
    cause: BaseException | None = error
    while cause is not None:
        names = {kind.__name__ for kind in type(cause).__mro__}
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if names & _LASTING:
            return Refusal, cause if status else error
        if status == 403:  # also the answer to a download link that has expired
            return None, cause
        if status:
            is_busy = status >= 500 or status in _COME_BACK_LATER
            return HubTrouble if is_busy else Refusal, cause
        if names & _LOST_CONNECTION:
            return HubTrouble, error
        cause = cause.__cause__ or cause.__context__
    return None, error


def with_retries(ask: Callable[[], T], allowed: int, first_delay: float) -> T:
    """Retry while the hub is in trouble. For work before the flow, whose tasks have their own retries."""
    retries = Retries(allowed, first_delay)
    while True:
        try:
            return ask()
        except HubTrouble as trouble:
            if not retries.grant(trouble):
                raise
            log.warning("%s Retry %d of %d follows.", trouble, retries.used, allowed)
            time.sleep(retries.delay)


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
