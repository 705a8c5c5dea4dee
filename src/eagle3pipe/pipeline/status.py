"""How far a run folder is, from its files. Quick, and safe beside a running pipeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3pipe.data.sample_set import SampleSet
from eagle3pipe.engine.registry import loads_of
from eagle3pipe.pipeline.record import RunRecord, is_held
from eagle3pipe.shards.store import ShardStore
from eagle3pipe.training.job import read_metrics, read_position


@dataclass(frozen=True)
class Extracted:
    ids: set[str]
    tokens: int


def run_status(folder: Path) -> dict[str, Any]:
    record = RunRecord.load(folder)
    held = is_held(folder)
    record = record if held else RunRecord.load(folder)  # the run may have ended just now
    stages = {name: stage.status for name, stage in record.stages.items()}
    if not held and not is_held(folder):
        stages = {name: "failed" if status == "running" else status for name, status in stages.items()}
    parts, step = extracted(record), 0
    if training := record.artifact("training"):
        step = read_position(training).step
        if stages["train"] == "running":
            step = max([step, *(line["step"] for line in read_metrics(training))])
    return {
        "stages": stages,
        "engine_loads": len(loads_of(folder)),
        "samples": sum(len(part.ids) for part in parts),
        "tokens": sum(part.tokens for part in parts),
        "step": step,
    }


def extracted(record: RunRecord) -> list[Extracted]:
    """Of the current training samples, then of the evaluation prompts. Retired shards count."""
    parts = []
    for shards_role, samples_role, held_out in (
        ("shards", "samples", False),
        ("evaluation_shards", "prompts", True),
    ):
        shards, samples = record.artifact(shards_role), record.artifact(samples_role)
        current = set(SampleSet(samples).ids(held_out)) if shards and samples else set()
        sequences = [
            (sample_id, length)
            for shard in (ShardStore(shards).shards() if shards else [])
            if shard.state != "pending"
            for sample_id, length in zip(shard.sample_ids, shard.lengths, strict=True)
            if sample_id in current
        ]
        parts.append(
            Extracted({sample_id for sample_id, _ in sequences}, sum(length for _, length in sequences))
        )
    return parts
