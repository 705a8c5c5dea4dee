"""Looking after a run folder: its samples as they are trained on, and damaged shards."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from eagle3pipe.data.chat import Chat, load_chat
from eagle3pipe.samples import Sample
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.record import RunRecord, hold
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json
from eagle3pipe.system.progress import track
from eagle3pipe.target.resolve import stored_target


def _prepared(record: RunRecord, role: str) -> Path:
    if record.artifact("samples") is None or (path := record.artifact(role)) is None:
        raise Refusal(
            f"{record.folder} has no prepared samples of a training yet.",
            "Run `eagle3pipe train` with until=prepare first.",
        )
    return path


def chat_of(record: RunRecord) -> Chat:
    target = stored_target(_prepared(record, "target"))
    return load_chat(ModelSettings(**read_json(record.folder / "settings.json")["model"]), target)


def answered_samples(record: RunRecord) -> Iterator[Sample]:
    """The prepared samples in input order, with the target's answers where it has given them."""
    paths = {False: record.artifact("answers"), True: record.artifact("evaluation_answers")}
    for sample in SampleSet(_prepared(record, "samples")):
        path = paths[sample.held_out]
        answer = Answers(path).get(sample.id) if path and sample.generate else None
        if answer is None:
            yield sample
            continue
        for number, tokens in enumerate(answer.sequences):
            piece_id = f"{sample.id}.{number}" if number else sample.id
            yield replace(
                sample, id=piece_id, input_ids=tokens.input_ids, loss_mask=tokens.loss_mask, generate=False
            )


def verify_shards(folder: Path) -> tuple[int, dict[Path, str]]:
    """Read every shard. Returns how many there are, and what is wrong with each damaged one.

    Damage is recorded for the next run to repair, unless the folder is in use or read-only.
    """
    RunRecord.load(folder)
    damaged: dict[Path, str] = {}
    with ExitStack() as stack:
        try:
            recording = bool(stack.enter_context(hold(folder, patience=0)))
        except (Refusal, OSError):
            recording = False
        stores = [ShardStore.open(path.parent) for path in sorted(folder.glob("shards/*/store.json"))]
        shards = [(store, shard) for store in stores for shard in store.shards() if shard.state != "retired"]
        with track("verify", len(shards), "shards") as progress:
            for store, shard in shards:
                damage = store.check(shard).damage if recording else store.damage(shard)
                if damage and store.shard(shard.name).state != "retired":  # a running pipeline retires shards
                    damaged[store.path(shard.name)] = damage
                progress.advance()
    return len(shards), damaged
