"""A set of samples with the places where its answers and states go."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle3pipe.files import read_json, write_json
from eagle3pipe.progress import track
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.ids import Mask, SampleIds
from eagle3pipe.store.index import Index
from eagle3pipe.store.ledger import READY, RETIRED
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import SHARD_FILE, ShardStore


@dataclass(frozen=True)
class Sampling:
    max_length: int
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


class Split:
    """A run has two: the training samples, and the evaluation prompts, which are held out."""

    def __init__(
        self, samples: SampleSet, held_out: bool, sampling: Sampling, answers: Answers, store: ShardStore
    ) -> None:
        self.samples, self.sampling, self.answers, self.store = samples, sampling, answers, store
        self.index = Index(samples, held_out, store)

    @property
    def ids(self) -> SampleIds:
        return self.index.ids

    def known_tokens(self, sample: Sample) -> list[Tokens] | None:
        """None while the answers remain to be generated."""
        if not sample.generate:
            return [Tokens(sample.input_ids, sample.loss_mask)]
        answer = self.answers.get(sample.id)
        return answer.sequences if answer else None

    def set_aside(self) -> dict[str, str]:
        """The samples that the engine always failed on, each with the reason."""
        return read_json(self.set_aside_path)["samples"] if self.set_aside_path.exists() else {}

    def record_set_aside(self, samples: dict[str, str]) -> None:
        self.store.create()
        write_json(self.set_aside_path, {"samples": samples})

    @property
    def set_aside_path(self) -> Path:
        return self.store.folder / "set_aside.json"

    def usable(self) -> Mask:
        return ~self.ids.among(self.set_aside())

    def usable_ids(self) -> SampleIds:
        return self.ids[self.usable()]

    def check_shards(self, thorough: bool = False) -> None:
        """Notice shards that were changed or lost, and sweep up after a killed run.

        Only files of another size or time are read, such as those of a copied folder, unless `thorough`.
        """
        ledger, store = self.index.ledger(careful=True), self.store
        ready = np.flatnonzero(ledger.where(READY)).tolist()
        whole = ledger.shards[["size", "checked_mtime"]][ready].tolist()
        stamps = zip(ready, store.stamps(ready, SHARD_FILE), whole, strict=True)
        if doubtful := [number for number, now, then in stamps if thorough or now != then]:
            with track("verify", len(doubtful), "shards") as progress:
                for number in doubtful:
                    store.check(store.shard(number))
                    progress.advance()
        store.sweep(np.flatnonzero(ledger.where(RETIRED)).tolist())
        self.index.save()
