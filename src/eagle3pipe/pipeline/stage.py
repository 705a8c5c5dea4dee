"""What the pipeline asks of a stage."""

from abc import ABC, abstractmethod
from pathlib import Path

from eagle3pipe.pipeline.artifacts import Artifacts, Inputs


class Stage(ABC):
    def __init__(self, artifacts: Artifacts) -> None:
        self.at = artifacts
        self.settings = artifacts.settings

    @abstractmethod
    def inputs(self) -> Inputs:
        """By name, so that the log can say which of them changed."""

    @abstractmethod
    def outputs(self) -> dict[str, Path]: ...

    def tidy(self) -> None:  # noqa: B027
        """Put in order what a kill, a copy or the user has left, so that `done` can go by the records."""

    @abstractmethod
    def done(self) -> bool:
        """A question: it opens no shard or checkpoint, and makes and deletes no artifact."""

    @abstractmethod
    def work(self) -> None:
        """Goes on from wherever an earlier attempt ended."""

    def saved(self) -> tuple[int, ...]:
        """How far it has come for good. It grows whenever an attempt leaves less to do for the next."""
        return ()

    @abstractmethod
    def reset(self) -> None:
        """For `redo`."""

    def present(self) -> None:  # noqa: B027
        """Make the fixed names in the run folder show this result, whether it is new or reused."""
