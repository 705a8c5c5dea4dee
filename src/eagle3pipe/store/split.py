"""A set of samples with the places where its answers and states go."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle3pipe.errors import Damaged
from eagle3pipe.files import read_if_whole, write_json
from eagle3pipe.progress import track
from eagle3pipe.samples import Sample, Tokens, Turn, turns_of
from eagle3pipe.store.answers import Answers, CutOff
from eagle3pipe.store.ids import Mask, SampleIds
from eagle3pipe.store.index import Index
from eagle3pipe.store.ledger import READY, RETIRED
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import SHARD_FILE, Shard, ShardStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    max_length: int
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def room_after(self, prompt: list[int]) -> int:
        return min(self.max_new_tokens, self.max_length - len(prompt))

    def limit_met_by(self, answer: list[int]) -> CutOff:
        """For an answer that did not end by itself."""
        return CutOff.AT_MAX_NEW_TOKENS if len(answer) >= self.max_new_tokens else CutOff.AT_MAX_LENGTH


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

    def turns(self) -> Iterator[Turn]:
        """From the shards, in the order of the samples. No state is read."""
        located, tokens = self.store.locate(self.usable_ids()), dict[str, list[Tokens]]()
        for sample_id in filter(located.get, self.usable_ids()):
            if sample_id not in tokens:
                tokens = self.store.reader(located[sample_id][0].shard).tokens()
            for sequence in tokens[sample_id]:
                yield from turns_of(sequence)

    def set_aside(self) -> dict[str, str]:
        """The samples that the engine always failed on, each with the reason."""
        return dict((read_if_whole(self.set_aside_path) or {}).get("samples", {}))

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
        self._mend_records()
        ledger, store = self.index.ledger(), self.store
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

    def _mend_records(self) -> None:
        """A whole shard gets its record back, unless its samples have been extracted again meanwhile."""
        store = self.store
        if store.folder.exists():
            store.create()
        try:
            ledger = self.index.ledger(careful=True)
        except Damaged:
            store.drop_damaged_records()
            ledger = self.index.ledger(careful=True)
        free = None
        for shard in store.unrecorded():
            free = ledger.unrecorded(np.ones(len(self.ids), np.bool_)) if free is None else free
            places = self.ids.places(shard.sample_ids)
            places = places[places >= 0]
            if free[places].all() and self._has_the_known_tokens(shard):
                log.warning("%s had no whole record, and has been given a new one.", store.path(shard.name))
                store.adopt(shard)
                free[places] = False

    def _has_the_known_tokens(self, shard: Shard) -> bool:
        for sample_id, found in self.store.reader(shard).tokens().items():
            with suppress(KeyError, Damaged):  # it has left the data, or the answers are lost too
                if self.known_tokens(self.samples.get(sample_id)) not in (None, found):
                    return False
        return True
