"""`index/<store>.npz`: a split's ids and its ledger, kept so that a new process need not read every record.

The samples and the records stay the truth. The index is held against their sizes and times whenever it is
used, so one that is stale, damaged or missing costs only time.
"""

import time
from contextlib import suppress
from functools import cached_property

import numpy as np

from eagle3pipe.files import FORMAT, atomic
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.ledger import Ledger
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore

_CLOCK_TICK_NS = 2 * 10**9  # the coarsest of any file system


class Index:
    """Only `save` writes."""

    def __init__(self, samples: SampleSet, held_out: bool, store: ShardStore) -> None:
        self.samples, self.store = samples, store
        self._held_out = held_out
        self._path = store.folder.parent.parent / "index" / f"{store.folder.name}.npz"
        self._saved: Ledger | None = None
        self._ledger: Ledger | None = None
        self._folder_time: int | None = None  # when the ledger was made, if any later change must alter it

    @cached_property
    def ids(self) -> SampleIds:
        """The evaluation prompts in input order, or the training samples in the order of their ids.

        Ids are hashes, so in their order each round under a disk budget is a fair draw.
        """
        with suppress(Exception), np.load(self._path) as stored:  # a damaged archive raises almost anything
            if str(stored["key"]) == self._key:
                ids = SampleIds(stored["ids"])
                self._ledger = self._saved = Ledger(len(ids), stored["shards"], stored["sequences"])
                return ids
        return SampleIds.of(self.samples.ids(True)) if self._held_out else self.samples.training_ids()

    def ledger(self) -> Ledger:
        """As the records are now. They are written by renaming, which changes the time of their folder."""
        ids, folder = self.ids, self.store.folder
        changed = folder.stat().st_mtime_ns if folder.exists() else 0
        if self._ledger is None or changed != self._folder_time:
            settled = time.time_ns() - changed > _CLOCK_TICK_NS
            self._ledger = (self._ledger or Ledger.empty(len(ids))).updated(self.store, ids)
            self._folder_time = changed if settled else None
        return self._ledger

    def save(self) -> None:
        if (ledger := self.ledger()) is not self._saved and len(ledger.shards):
            arrays = {"ids": self.ids.keys, "shards": ledger.shards, "sequences": ledger.sequences}
            with suppress(OSError), atomic(self._path) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, key=self._key, **arrays)
            self._saved = ledger

    @cached_property
    def _key(self) -> str:
        return f"format {FORMAT}, {self.samples.folder.name} {self.samples.stamp}, held out {self._held_out}"
