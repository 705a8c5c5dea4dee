"""`index/<store>.npz`: a split's ids and its ledger, kept so that a new process need not read every record.

The samples and the records stay the truth. The index is held against them whenever it is
used, so one that is stale, damaged or missing costs only time.
"""

import time
from contextlib import suppress
from functools import cached_property

import numpy as np

from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.ledger import Ledger
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.files import FORMAT, atomic

_CLOCK_TICK_NS = 2 * 10**9  # the coarsest resolution of any file system's times


class Index:
    """A split's ids and ledger, from the index where that is current. Only `save` writes to the disk."""

    def __init__(self, samples: SampleSet, held_out: bool, store: ShardStore) -> None:
        self.samples, self.store = samples, store
        self._held_out = held_out
        self._path = store.folder.parent.parent / "index" / f"{store.folder.name}.npz"
        self._saved: Ledger | None = None
        self._ids_saved = True  # as far as is known
        self._ledger: Ledger | None = None
        self._folder_time: int | None = None  # at the last look; None if a write now might not change it

    @cached_property
    def ids(self) -> SampleIds:
        """The evaluation prompts in input order, or the training samples in the order of their ids.

        Ids are hashes, so in their order each round under a disk budget is a fair draw.
        """
        if stored := self._load("ids"):
            return SampleIds(*stored)
        self._ids_saved = False
        return SampleIds.of(self.samples.ids(True)) if self._held_out else self.samples.training_ids()

    def ledger(self, careful: bool = False) -> Ledger:
        """The current ledger. Records are looked at only if their folder has changed, or if `careful`."""
        if self._ledger is None and (stored := self._load("samples", "shards", "sequences")):
            self._ledger = self._saved = Ledger(int(stored[0]), *stored[1:])
        changed = self.store.folder.stat().st_mtime_ns if self.store.folder.exists() else 0
        if self._ledger is None or careful or self.store.written or changed != self._folder_time:
            settled = time.time_ns() - changed > _CLOCK_TICK_NS
            ledger = self._ledger or Ledger.empty(len(self.ids))
            self._ledger = ledger.updated(self.store, lambda: self.ids, careful)
            self._folder_time = changed if settled else None
        return self._ledger

    def save(self) -> None:
        ledger, keys = self.ledger(), self.ids.keys
        if len(ledger.shards) and not (ledger is self._saved and self._ids_saved):
            with suppress(OSError), atomic(self._path) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, key=self._key, ids=keys, **vars(ledger))
            self._saved, self._ids_saved = ledger, True

    def _load(self, *names: str) -> list[np.ndarray] | None:
        with suppress(Exception), np.load(self._path) as stored:  # a damaged archive raises almost anything
            if str(stored["key"]) == self._key:
                return [stored[name] for name in names]
        return None

    @cached_property
    def _key(self) -> str:
        return f"format {FORMAT}, {self.samples.folder.name} {self.samples.stamp}, held out {self._held_out}"
