"""The two ways a run can end badly: refused, or failed. The user is shown their messages as they are."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eagle3pipe.stage_names import StageName

log = logging.getLogger(__name__)


class Explained(Exception):
    """`cause` says what was found and where, and `fix` what to do about it."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}".rstrip()


class Refusal(Explained):
    """The input is wrong, so trying again cannot help. Exit status 2, never retried."""


class GpusTaken(Refusal):
    """Nothing is wrong, but the run cannot go on until the user frees the GPUs."""


class StatesInDoubt(Refusal):
    """The canary failed in a way that states which are already stored may be wrong too."""


class StageFailure(Explained):
    """Work failed for a cause that we can name. Exit status 1, after the stage's retries."""

    def __init__(self, cause: str, fix: str = "", log: Path | None = None) -> None:
        super().__init__(cause, fix)
        self.log = log


class Stalled(StageFailure):
    """Work made no progress for too long, and whatever did it was ended."""


class Damaged(Refusal):
    """A stored file cannot be read. Each attempt at a stage first repairs what it can, so this is retried."""


class UpstreamDamaged(StageFailure):
    """A stage found an earlier one's result damaged. The pipeline has that stage make up for it."""

    def __init__(self, stage: StageName, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.stage = stage


def is_lasting(error: BaseException) -> bool:
    """Whether trying again cannot help."""
    return isinstance(error, Refusal) and not isinstance(error, Damaged)


def one_line(text: object, most: int = 400) -> str:
    """A library's or a child's words, made to fit into a sentence of ours."""
    return " ".join(str(text).split())[:most].rstrip(".")


def explained(error: Exception, run_dir: Path) -> Explained:
    """The traceback goes to the run's log. Not a refusal's, where a library may quote the refused data."""
    log.debug("The cause: %s", error, exc_info=None if is_lasting(error) else error)
    if isinstance(error, Explained):
        return error
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if not full and not any(words in str(error) for words in ("No space left", "disk is full")):
        return StageFailure(f"{type(error).__name__}: {error}")
    where = getattr(error, "filename", None) or run_dir
    return StageFailure(
        f"The disk is full: no space is left for {where}. Finished work is intact.",
        "Free some space (`eagle3pipe clean` lists superseded artifacts), or set shards.disk_budget.",
    )


@contextmanager
def explaining(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except Explained:
        raise
    except Exception as error:
        raise explained(error, run_dir) from error
