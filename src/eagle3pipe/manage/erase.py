"""Erasing the samples of deleted logs from all that a run folder holds, and keeping the others' work.

Shards go first, since they free the room for the rest, and since none may outlive its answers. The sample
sets go last: only they tell whose an id is, so after a kill the next `clean` finds the same samples.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from eagle3pipe.manage.deleted_logs import Deleted
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.store import migrate
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.evaluations import StoredEvaluation, evaluation_id_inputs
from eagle3pipe.store.lost_answers import loss_mark
from eagle3pipe.store.shards import SHARD_FILE, Shard, ShardStore, read_about
from eagle3pipe.system.errors import Damaged, Refusal
from eagle3pipe.system.files import read_if_whole, size_of, write_json
from eagle3pipe.system.progress import track


def bytes_of_states(stores: list[Path], dead: set[str]) -> int:
    """Return the room that these samples take in the shards. All else of theirs is small beside that."""
    total = 0
    for store in _opened(stores if dead else []):
        with suppress(Damaged):  # `erase` mends such a record
            for shard in store.shards():
                dead_share = 1 - _surviving_tokens(shard, dead) / max(sum(shard.lengths), 1)
                total += round(size_of(store.path(shard.name)) * dead_share)
    return total


def erase(folder: RunFolder, deleted: Deleted) -> None:
    dead = deleted.sample_ids
    if dead:
        _erase_states(list(_opened(folder.results("shards"))), dead)
        _erase_answers(folder.root / "answers", dead)
        _erase_measured_answers(folder, dead)
    for samples in deleted.sets:
        samples.erase(dead)


def _opened(stores: list[Path]) -> Iterator[ShardStore]:
    for path in stores:
        if read_about(path):
            yield ShardStore.open(path)
        elif any(path.glob(f"*{SHARD_FILE}")):
            raise Refusal(
                f"{path} has lost its store.json, so its shards cannot be rid of deleted logs.",
                f"Repeat the run's command, or remove it: eagle3pipe clean {path.parents[1]} {path}",
            )


def _surviving_tokens(shard: Shard, dead: set[str]) -> int:
    return sum(length for id, length in zip(shard.sample_ids, shard.lengths, strict=False) if id not in dead)


def _erase_states(stores: list[ShardStore], dead: set[str]) -> None:
    affected = [
        (store, shard)
        for store in stores
        for shard in _all_shards(store)
        if not dead.isdisjoint(shard.sample_ids)
    ]
    affected.sort(key=lambda each: _surviving_tokens(each[1], dead))  # each copy frees room for a larger one
    with track("erase", len(affected), "shards") as progress:
        for store, shard in affected:
            store.erase(shard, dead)
            progress.advance()
    for store in stores:
        if stored := read_if_whole(store.set_aside_path):  # an engine's error may quote the sample
            reasons = {id: reason for id, reason in stored["samples"].items() if id not in dead}
            write_json(store.set_aside_path, {"samples": reasons})


def _all_shards(store: ShardStore) -> list[Shard]:
    """Return its records, once each file that a kill has left has got a record or is gone."""
    store.drop_damaged_records()
    shards = store.shards()
    for shard in store.unrecorded():
        if all(set(shard.sample_ids).isdisjoint(other.sample_ids) for other in shards):
            shards.append(store.record(shard))
    store.sweep(shard.number for shard in shards if shard.state == "retired")
    return shards


def _erase_answers(folder: Path, dead: set[str]) -> None:
    for path in sorted({file.with_suffix(".sqlite") for file in folder.glob("[0-9a-f]" * 16 + ".*")}):
        Answers(path).erase(dead)
        if loss_mark(path).exists():  # it may be the damaged file itself
            loss_mark(path).write_bytes(b"")


def _erase_measured_answers(folder: RunFolder, dead: set[str]) -> None:
    """Remove what vLLM answered and what examples show. The scores hold no tokens, and stay."""
    untouched = set()
    for score in folder.scores:
        if score.prompts and score.prompts.isdisjoint(dead):
            without_draft = evaluation_id_inputs(None, score.about["answers"], None)
            untouched |= {score.evaluation.folder, StoredEvaluation.of(folder.root, without_draft).folder}
    for evaluation in set(folder.results("evaluations")) - untouched:
        for trial in list(evaluation.glob("trial-*")):
            trial.unlink()
        replayed = StoredEvaluation(evaluation).replayed
        figures = read_if_whole(replayed)
        if figures and figures.get("examples"):
            written = replayed.stat()
            write_json(replayed, figures | {"examples": []})
            os.utime(replayed, ns=(written.st_atime_ns, written.st_mtime_ns))  # which orders the scores
    if shown := read_if_whole(folder.root / "evaluation.json"):  # its labels come from the data
        write_json(folder.root / "evaluation.json", shown | {"by_source": {}})
    for page in [folder.root / "examples.html", *migrate.quoting_reports(folder.root)]:
        page.unlink(missing_ok=True)
