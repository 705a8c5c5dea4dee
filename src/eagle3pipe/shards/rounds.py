"""Rounds: how extraction tells the trainer what to train on next.

A round is a set of samples whose shards are all on disk. The trainer shuffles within it and saves a
checkpoint at its end; only then may its shards be retired. Without a disk budget there is one round.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

from eagle3pipe.files import read_json, write_json


@dataclass(frozen=True)
class Round:
    index: int
    epoch: int  # of its first pass, from 0
    passes: int  # times to go over its samples: all epochs in a lone round, else 1
    sample_ids: list[str]  # sorted, so that the order of extraction decides nothing
    # The share of the whole training that is done before and after it. The schedule follows this,
    # since the number of steps is unknown while answers remain to be generated.
    start: float
    stop: float

    @property
    def last(self) -> bool:
        return self.stop >= 1


def _path(training: Path, index: int) -> Path:
    return training / "rounds" / f"round-{index:06d}.json"


def publish_round(training: Path, round_: Round) -> None:
    write_json(_path(training, round_.index), asdict(round_))


def read_round(training: Path, index: int) -> Round | None:
    """None until it is published."""
    path = _path(training, index)
    return Round(**read_json(path)) if path.exists() else None
