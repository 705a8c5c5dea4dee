"""`eagle3pipe status`: how far a run folder is. Quick, and safe beside a running pipeline."""

from pathlib import Path
from typing import Any

from eagle3pipe.store.answers import answering_progress
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.ledger import Index
from eagle3pipe.store.metrics import latest_step
from eagle3pipe.store.record import RunRecord, loads_of
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore


def run_status(folder: Path) -> dict[str, Any]:
    record = RunRecord.observe(folder)
    samples = tokens = step = 0
    for held_out, roles in ((False, ("samples", "shards")), (True, ("prompts", "evaluation_shards"))):
        sample_set, store = map(record.artifact, roles)
        if sample_set and store and (store / "store.json").exists():
            index = Index(SampleSet(sample_set), held_out, ShardStore.open(store))
            extracted, their_tokens = index.ledger().extracted()
            samples += int(extracted.sum())
            tokens += their_tokens
    if training := record.artifact("training"):
        step = read_position(training).step
        if record.stages["train"].status == "running":
            step = max(step, latest_step(training))
    return {
        "stages": {name: stage.status for name, stage in record.stages.items()},
        "engine_loads": len(loads_of(folder)),
        "samples": samples,
        "tokens": tokens,
        "step": step,
        "answers": answering_progress(folder),
    }
