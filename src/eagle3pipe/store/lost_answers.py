"""Answers whose file was emptied, damaged or deleted. The shards hold the same tokens.

Generating them again takes days and gives other answers, so that never happens unasked.
"""

import logging
from contextlib import suppress
from pathlib import Path

from eagle3pipe.errors import Damaged, Refusal
from eagle3pipe.files import read_if_whole
from eagle3pipe.progress import track
from eagle3pipe.store.answers import Answer, CutOff, answers_path, are_generated
from eagle3pipe.store.shard_file import DamagedShard
from eagle3pipe.store.shards import DISTRUSTED, Shard, ShardStore
from eagle3pipe.store.split import Split

log = logging.getLogger(__name__)


def loss_mark(answers: Path) -> Path:
    """The damaged file, or an empty one. It is there until the loss is made up for or accepted."""
    return answers.with_suffix(".damaged")


def recover_answers(split: Split, give_up: bool = False) -> Refusal | None:
    """Returns what to say if some are lost for good. With `give_up`, those will be generated again."""
    if not are_generated(split.store.about.get("inputs", {})):
        return None
    answers, mark, stores = split.answers, loss_mark(split.answers.path), _stores_of(split)
    _notice_loss(split, stores)
    if not mark.exists():
        return None
    unread = [(store, shard) for store in stores for shard in _recover(split, store)]
    stored = answers.ids()  # one store may have made up for another
    lost = [(store, shard) for store, shard in unread if (stored.places(shard.sample_ids) < 0).any()]
    if (lost or not answers.count()) and not give_up:
        count = len({sample_id for _, shard in lost for sample_id in shard.sample_ids})
        which = f"{count:,} of them are in no shard that is on disk" if lost else "no shard holds them"
        return Refusal(
            f"{answers.path} has lost its answers, and {which}.",
            "Restore that file, or add redo=extract to have the target generate them again.",
        )
    for store, shard in lost:
        store.forget(shard)
    mark.unlink()
    return None


def _stores_of(split: Split) -> list[ShardStore]:
    root, found = split.store.folder.parents[1], []
    for path in sorted(root.glob("shards/*/store.json")):
        if (about := read_if_whole(path)) and answers_path(
            root, about.get("inputs", {})
        ) == split.answers.path:
            found.append(split.store if path.parent == split.store.folder else ShardStore.open(path.parent))
    return found


def _notice_loss(split: Split, stores: list[ShardStore]) -> None:
    """Answers are stored before their shard is, so a look at a few shards shows it."""
    path = split.answers.path
    shards = [shard for store in stores for shard in store.some_shards() if shard.damage != DISTRUSTED]
    try:
        split.answers.count()
        if not all(split.answers.get(each) for shard in shards for each in shard.sample_ids[-1:]):
            path.parent.mkdir(exist_ok=True)
            loss_mark(path).touch()
    except Damaged:
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        path.replace(loss_mark(path))


def _recover(split: Split, store: ShardStore) -> list[Shard]:
    """Returns the shards whose answers are neither stored nor in their files."""
    answers, stop, lost, count = split.answers, split.samples.stop_token_ids, [], 0
    stored = answers.ids()
    store.drop_damaged_records()
    shards = [shard for shard in store.shards() if shard.damage != DISTRUSTED]
    with track("recover", len(shards), "shards") as progress:
        for shard in shards:
            progress.advance()
            if (stored.places(shard.sample_ids) >= 0).all():
                continue
            lost.append(shard)
            with suppress(DamagedShard):
                for sample_id, sequences in store.reader(shard).tokens().items():
                    answers.add(sample_id, Answer(sequences, CutOff(sequences[-1].input_ids[-1] not in stop)))
                    count += 1
                answers.flush()
                lost.pop()
    if count:
        log.warning("%s had lost answers; %s were recovered from the shards.", answers.path, f"{count:,}")
    return lost
