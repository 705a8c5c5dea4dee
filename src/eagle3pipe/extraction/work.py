"""What one visit to the engine is to do for a split, and the room that it takes."""

import math
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.states import Layout
from eagle3pipe.store.ids import Mask, SampleIds
from eagle3pipe.store.shard_file import shard_bytes
from eagle3pipe.store.shards import Shard
from eagle3pipe.store.split import Split

# Upper bounds on a shard's record, which counts towards a disk budget, as does its copy while rewritten.
_RECORD_BYTES, _RECORD_BYTES_EACH = 600, 100


@dataclass(frozen=True)
class Work:
    split: Split
    rebuild: list[Shard]  # recorded shards to prefill again
    new: SampleIds  # samples that no shard holds yet
    room: float = math.inf  # bytes for the new ones; those that do not fit are left
    vital: bool = False  # the trainer has been given these samples, so none can be set aside
    tight: bool = False  # a recorded shard has only the room that it had before, so FP8 stays FP8

    @staticmethod
    def of(
        split: Split,
        rebuild: Mask,
        new: Mask,
        room: float = math.inf,
        vital: bool = False,
        tight: bool = False,
    ) -> "Work":
        """`rebuild` is a mask over the split's shards, and `new` one over its samples."""
        shards, usable = [], np.append(split.usable(), False)  # the last is for place -1
        for shard in map(split.store.shard, np.flatnonzero(rebuild).tolist()):
            # Samples that were set aside or have left the data are dropped: nothing reads them.
            kept = compress(shard.sample_ids, usable[split.ids.places(shard.sample_ids)])
            shards.append(replace(shard, sample_ids=list(kept)))
        return Work(split, shards, split.ids[new], room, vital, tight)

    def __len__(self) -> int:
        return len(self.new) + sum(len(set(shard.sample_ids)) for shard in self.rebuild)


def disk_bytes(lengths: list[int], layout: Layout, own_shard: bool = True) -> int:
    """The most disk that sequences of these lengths take, in a shard of their own or in one that is open."""
    size = shard_bytes(sum(lengths), len(lengths), layout) + _RECORD_BYTES_EACH * len(lengths)
    return size + _RECORD_BYTES if own_shard else size - shard_bytes(0, 0, layout)


def room_for(split: Split, sample: Sample, known: list[Tokens] | None, layout: Layout | None = None) -> int:
    """The bytes to reserve for a sample before it is sent. An unknown answer counts at its longest.

    That is in a shard; or, given the `layout` that the engine captures, in the hand-over folder.
    """
    script = sample.conversation or ""  # its JSON has more characters than the later prompts have tokens
    turns = max(script.count('"assistant"'), 1)
    most = len(sample.input_ids) + len(script) + turns * split.sampling.max_new_tokens
    most = min(most, split.sampling.max_length)
    lengths = [len(tokens.input_ids) for tokens in known] if known else [most]
    return disk_bytes(lengths, layout or split.store.layout)
