"""A set of samples with the places where its answers and states go."""

from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.data.sample_set import SampleSet
from eagle3pipe.extraction.answers import Answers
from eagle3pipe.files import read_json, write_json
from eagle3pipe.shards.store import Shard, ShardStore


@dataclass(frozen=True)
class Sampling:
    max_length: int
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Split:
    """A run has two: the training samples and the evaluation prompts."""

    samples: SampleSet
    ids: list[str]
    sampling: Sampling
    answers: Answers
    store: ShardStore

    def set_aside(self) -> dict[str, str]:
        """The samples that the engine always failed on, each with the reason."""
        return read_json(self.set_aside_path)["samples"] if self.set_aside_path.exists() else {}

    def record_set_aside(self, samples: dict[str, str]) -> None:
        write_json(self.set_aside_path, {"samples": samples})

    @property
    def set_aside_path(self) -> Path:
        return self.store.folder / "set_aside.json"

    def usable_ids(self) -> list[str]:
        set_aside = self.set_aside()
        return [sample_id for sample_id in self.ids if sample_id not in set_aside]


@dataclass(frozen=True)
class Work:
    """What one visit to the engine is to do for a split."""

    split: Split
    rebuild: list[Shard]  # recorded shards to prefill again
    new: list[str]  # samples that no shard holds yet
    room: float = float("inf")  # bytes for the new ones; those that do not fit are left
    vital: bool = False  # the trainer has been given these samples, so none can be set aside

    def __len__(self) -> int:
        return len(self.new) + sum(len(set(shard.sample_ids)) for shard in self.rebuild)


def whole_split(split: Split) -> Work:
    """What it takes to have every sample on disk."""
    usable, shards = split.usable_ids(), split.store.shards()
    wanted, held = set(usable), {sample_id for shard in shards for sample_id in shard.sample_ids}
    rebuild = [
        shard for shard in shards if shard.state != "ready" and not wanted.isdisjoint(shard.sample_ids)
    ]
    return Work(split, rebuild, [sample_id for sample_id in usable if sample_id not in held])
