"""The trainings and stores of a run folder as they describe themselves, whatever the latest settings are."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3pipe.pipeline.artifacts import draft_folder_of
from eagle3pipe.pipeline.status import extracted
from eagle3pipe.store.answers import Answers, answers_path, are_generated
from eagle3pipe.store.checkpoints import Cursor, newest_checkpoint
from eagle3pipe.store.metrics import latest_rate
from eagle3pipe.store.rates import seconds_per_sample
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.rounds import count_published, read_round
from eagle3pipe.store.shards import Shard, ShardStore, read_about
from eagle3pipe.system.errors import Damaged, Refusal
from eagle3pipe.system.files import read_if_whole


@dataclass(frozen=True)
class StoredTraining:
    folder: Path
    started: dict[str, Any]  # this and the next are empty if their files are missing or damaged
    job: dict[str, Any]
    cursor: Cursor

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.started.get("inputs", {}))

    @property
    def draft(self) -> Path:
        return draft_folder_of(self.folder)

    @property
    def stores(self) -> set[str]:
        """By name. Empty if that is not known."""
        named = [self.inputs.get("the shards"), self.job.get("shards"), self.job.get("validation_shards")]
        return {Path(each).name for each in named if each}

    def has_used_any(self, sample_ids: list[str]) -> bool:
        if set(sample_ids) & set(self.job.get("validation_ids", [])):
            return True
        for index in reversed(range(count_published(self.folder))):
            with suppress(Damaged):
                if (round_ := read_round(self.folder, index)) and round_.samples.among(sample_ids).any():
                    return True
        return False

    @property
    def seconds(self) -> float:
        """Of its steps so far. 0 if unknown."""
        return self.cursor.tokens / rate if (rate := latest_rate(self.folder)) else 0


@dataclass(frozen=True)
class StoredStates:
    folder: Path
    about: dict[str, Any]

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.about.get("inputs", {}))

    @property
    def answers(self) -> Path | None:
        """None where they are the data's own."""
        return answers_path(self.folder.parents[1], self.inputs) if are_generated(self.inputs) else None

    @cached_property
    def some_shards(self) -> list[Shard]:
        return ShardStore.open(self.folder).some_shards() if self.about else []

    @cached_property
    def samples(self) -> int:
        """How many it has ever held, estimated from a few of its records."""
        if not (some := self.some_shards):
            return 0
        shards = len(ShardStore.open(self.folder).listing())
        return round(shards * sum(len(set(each.sample_ids)) for each in some) / len(some))


def count_answers(path: Path | None) -> int:
    with suppress(Damaged):
        return Answers(path).count() if path else 0
    return 0


class Inventory:
    def __init__(self, record: RunRecord) -> None:
        self.record, self.root = record, record.folder
        self.stores = [StoredStates(path, read_about(path) or {}) for path in self.of("shards")]
        trainings = map(stored_training, self.of("checkpoints"))
        # Extraction publishes the first round of a training that may never begin.
        self.trainings = [each for each in trainings if each.started or each.job or each.cursor.step]

    def of(self, kind: str) -> list[Path]:
        """Without temporary files, and whatever the user has put there."""
        found = sorted((self.root / kind).glob("[0-9a-f]" * 16 + "*"))
        return [path for path in found if path.suffix in ("", ".sqlite", ".npz")]

    def was_trained_on(self, store: StoredStates) -> bool:
        """Whether a finished training used its newest shard. A store may grow after a small trial run."""
        newest = [each for shard in store.some_shards[-1:] for each in shard.sample_ids]
        users = (each for each in self.trainings if each.cursor.finished and store.folder.name in each.stores)
        return any(not newest or each.has_used_any(newest) for each in users)

    @cached_property
    def seconds_per_sample(self) -> float:
        """Of the engine, as measured here. 0 if unknown."""
        if measured := seconds_per_sample(self.root):
            return measured
        with suppress(Refusal):  # a folder from before rates.json
            samples = sum(int(part.held.sum()) for part in extracted(self.record))
            return self.record.stages["extract"].seconds / samples if samples else 0
        return 0


def stored_training(folder: Path) -> StoredTraining:
    started, job = (read_if_whole(folder / name) or {} for name in ("started.json", "job.json"))
    checkpoint = newest_checkpoint(folder)
    return StoredTraining(folder, started, job, checkpoint.cursor if checkpoint else Cursor())
