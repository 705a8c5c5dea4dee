"""How far a run folder is, from its files. Quick, and safe beside a running pipeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eagle3pipe.store.answering_progress import answering_progress
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.ids import Mask
from eagle3pipe.store.index import Index
from eagle3pipe.store.ledger import READY, RETIRED
from eagle3pipe.store.metrics import latest_step
from eagle3pipe.store.record import RunRecord, loads_of
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore


@dataclass(frozen=True)
class Extracted:
    """Of one split. Retired shards count."""

    held: Mask
    tokens: int


def run_status(folder: Path) -> dict[str, Any]:
    record = RunRecord.observe(folder)
    parts, step = extracted(record), 0
    if training := record.artifact("training"):
        step = read_position(training).step
        if record.stages["train"].status == "running":
            step = max(step, latest_step(training))
    return {
        "stages": {name: stage.status for name, stage in record.stages.items()},
        "engine_loads": len(loads_of(folder)),
        "samples": sum(int(part.held.sum()) for part in parts),
        "tokens": sum(part.tokens for part in parts),
        "step": step,
        "answers": answering_progress(folder),
    }


def extracted(record: RunRecord) -> list[Extracted]:
    """Of the current training samples, then of the evaluation prompts."""
    return [
        _extracted(record.artifact("samples"), record.artifact("shards"), held_out=False),
        _extracted(record.artifact("prompts"), record.artifact("evaluation_shards"), held_out=True),
    ]


def _extracted(samples: Path | None, shards: Path | None, held_out: bool) -> Extracted:
    if samples is None or shards is None or not (shards / "store.json").exists():
        return Extracted(np.zeros(0, np.bool_), 0)
    return extracted_in(Index(SampleSet(samples), held_out, ShardStore.open(shards)))


def extracted_in(index: Index) -> Extracted:
    ledger = index.ledger()
    whole = ledger.where(READY, RETIRED)
    return Extracted(ledger.held_by(whole), ledger.tokens_in(whole))
