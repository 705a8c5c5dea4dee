"""Rounds: how the pipeline tells the trainer what to train on next.

A round is a set of samples whose shards are all on disk. The trainer shuffles within it and saves a
checkpoint at its end; only then may its shards be retired. Without a disk budget there is one round.
"""

import binascii
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from eagle3pipe.store.ids import SampleIds
from eagle3pipe.system.errors import Damaged
from eagle3pipe.system.files import FORMAT, atomic, damaged_file, parse_json

Samples = TypeVar("Samples", covariant=True)  # their ids; for the scheduler, their places in the split
Other = TypeVar("Other")


@dataclass(frozen=True)
class Round(Generic[Samples]):
    index: int
    epoch: int  # of its first pass, from 0
    passes: int  # times to go over its samples: all epochs in a lone round, else 1
    samples: Samples  # in the order of their ids, so that the order of extraction decides nothing
    # The share of the whole training that is done before and after it. The schedule follows this,
    # since the number of steps is unknown while answers remain to be generated.
    start: float
    stop: float

    @property
    def last(self) -> bool:
        return self.stop >= 1

    def of(self, samples: Other) -> "Round[Other]":
        return Round(self.index, self.epoch, self.passes, samples, self.start, self.stop)


def round_path(training: Path, index: int) -> Path:
    return training / "rounds" / f"round-{index:06d}.json"


def count_published(training: Path) -> int:
    """The number of rounds up to the last published one, even if earlier records are lost."""
    return 1 + max((int(path.stem[-6:]) for path in training.glob("rounds/round-??????.json")), default=-1)


def publish_round(training: Path, round_: Round[Iterable[str]]) -> None:
    """A lone round lists every sample, so the ids are written and read in pieces."""
    facts = {"format": FORMAT} | {name: value for name, value in vars(round_).items() if name != "samples"}
    with atomic(round_path(training, round_.index)) as temporary, temporary.open("w") as file:
        file.write(json.dumps(facts).removesuffix("}") + ', "sample_ids": ')
        file.writelines(piece + "\n" for piece in SampleIds.of(round_.samples).as_json())
        file.write("}\n")


def read_round(training: Path, index: int) -> Round[SampleIds] | None:
    """None until it is published."""
    path = round_path(training, index)
    if not path.exists():
        return None
    ids = bytearray()
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(2**22) + file.readline(), b"")
        before, _, first = next(blocks, b"").partition(b"[")  # the ids are the only list
        for block in itertools.chain([first], blocks):
            listed, end, after = block.partition(b"]")
            try:
                ids += SampleIds.of_bytes(binascii.unhexlify(listed.translate(None, b'", \n'))).keys.data
            except ValueError as error:
                raise damaged_file(path, "it lists something that is no sample's id") from error
            if end:
                break
        facts = parse_json(before + b"[" + end + after + file.read(), path)
    del facts["sample_ids"]
    return Round(samples=SampleIds.of_bytes(ids), **facts)


def round_is_whole(training: Path, index: int) -> bool:
    try:
        return read_round(training, index) is not None
    except Damaged:
        return False
