"""The two ways a run can end badly. Their messages are shown to the user as they are."""

from pathlib import Path


class Refusal(Exception):
    """The input is wrong, so trying again cannot help. Exit status 2, never retried.

    The message says what was found, where, and what to do.
    """


class StageFailure(Exception):
    """Work failed for a cause that we can name. Exit status 1, after the stage's retries."""

    def __init__(self, message: str, log: Path | None = None) -> None:
        super().__init__(message)
        self.log = log
