"""What the pipeline asks of a stage."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from eagle3pipe.pipeline.artifacts import Artifacts, Inputs
from eagle3pipe.settings.fields import Affects
from eagle3pipe.store.record import RunRecord


class Stage(ABC):
    effects: ClassVar[tuple[Affects, ...]] = ()  # of the settings that make it run again

    def __init__(self, artifacts: Artifacts) -> None:
        self.at = artifacts
        self.settings = artifacts.settings

    @abstractmethod
    def inputs(self) -> Inputs:
        """What decides its result, by name."""

    @abstractmethod
    def outputs(self) -> dict[str, Path]:
        """Its results, by role."""

    def parents(self) -> dict[Path, list[Path]]:
        """Each of its results with those that it is made from, for their manifests."""
        return {result: [] for result in self.outputs().values()}

    def repair(self) -> None:  # noqa: B027
        """Repair what a kill, a copy or the user has left behind, so that `done` can trust the records."""

    @abstractmethod
    def done(self) -> bool:
        """Must open no shard or checkpoint, and make or delete no artifact."""

    @abstractmethod
    def work(self) -> None:
        """Goes on from wherever an earlier attempt ended."""

    def saved(self) -> tuple[int, ...]:
        """Counters of its saved work. When an attempt has raised them, the retries are counted anew."""
        return ()

    @abstractmethod
    def reset(self, record: RunRecord) -> None:
        """Discard its result, for `redo`."""

    def present(self) -> None:  # noqa: B027
        """Make the fixed names in the run folder show this result, whether it is new or reused."""
