"""Turn any exception into an error that can be shown to the user."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from eagle3pipe.settings import Settings
from eagle3pipe.system.errors import Explained, StageFailure

log = logging.getLogger(__name__)


def explained(error: Exception, settings: Settings) -> Explained:
    """The traceback goes to the run's log."""
    log.debug("The cause:", exc_info=error)
    if isinstance(error, Explained):
        return error
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if not full and not any(words in str(error) for words in ("No space left", "disk is full")):
        return StageFailure(f"{type(error).__name__}: {error}")
    where = getattr(error, "filename", None) or settings.run_dir
    return StageFailure(
        f"The disk is full: no space is left for {where}. Finished work is intact.",
        "Free some space (`eagle3pipe clean` lists superseded artifacts), or set shards.disk_budget.",
    )


@contextmanager
def explaining(settings: Settings) -> Iterator[None]:
    try:
        yield
    except Explained:
        raise
    except Exception as error:
        raise explained(error, settings) from error
