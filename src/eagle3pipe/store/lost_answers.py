"""Answers whose file was emptied, damaged or deleted. The shards hold the same tokens.

Generating them again takes days and gives other answers, so that never happens unasked.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import compress, islice
from pathlib import Path

from eagle3pipe.samples import Sample
from eagle3pipe.store.answers import Answer, CutOff, answers_path, are_generated
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shard_file import DamagedShard
from eagle3pipe.store.shards import DISTRUSTED, Shard, ShardStore, read_about
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import Damaged, Refusal
from eagle3pipe.system.progress import track
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)


def loss_mark(answers: Path) -> Path:
    """The file that marks a loss until it is repaired or accepted: the damaged answers, or an empty file."""
    return answers.with_suffix(".damaged")


def recover_answers(split: Split, give_up: bool = False) -> Refusal | None:
    """Restore lost answers from the shards. Returns a Refusal if some are in none.

    With `give_up`, those are left to be generated again.
    """
    if not are_generated(split.store.about.get("inputs", {})):
        return None
    answers = split.answers
    stores = _stores_of(split)
    samples = _Samples(split)
    _notice_loss(split, stores, samples)
    if not loss_mark(answers.path).exists():
        return None
    unread = [(store, shard) for store in stores for shard in _recover(split, store, samples)]
    stored = answers.ids()  # one store may have made up for another
    lost, lost_ids = [], set()
    for store, shard in unread:
        if ids := set(samples.generated(_unanswered(shard, stored))):
            lost.append((store, shard))
            lost_ids |= ids
    if (lost or not answers.count()) and not give_up:
        which = f"no shard on disk holds {len(lost_ids):,} of them" if lost else "no shard holds them"
        return Refusal(
            f"{answers.path} has lost its answers, and {which}.",
            "Restore that file, or add redo=extract to have the target generate them again.",
        )
    for store, shard in lost:
        store.forget(shard)
    loss_mark(answers.path).unlink()
    return None


def _stores_of(split: Split) -> list[ShardStore]:
    """The stores whose shards hold this split's answers: its own, and those of other layers."""
    root = split.store.folder.parents[1]
    found = []
    for path in sorted(root.glob("shards/*/store.json")):
        about = read_about(path.parent)
        if about and answers_path(root, about.get("inputs", {})) == split.answers.path:
            found.append(split.store if path.parent == split.store.folder else ShardStore.open(path.parent))
    return found


class _Samples:
    """Finds a sample in any set that the run folder has prepared, since a shard may hold any of them."""

    def __init__(self, split: Split) -> None:
        own = split.samples.folder
        others = [path for path in sorted(own.parent.glob("[0-9a-f]" * 16)) if path != own]
        self._sets = [split.samples, *map(SampleSet, filter(SampleSet.is_readable, others))]

    def find(self, sample_id: str) -> Sample | None:
        for each in self._sets:
            with suppress(KeyError, Refusal):  # a damaged set is refused by the command that uses it
                return each.get(sample_id)
        return None

    def generated(self, sample_ids: Iterable[str]) -> Iterator[str]:
        """Those of the ids whose answers the target writes. Others, and unknown ones, have none to lose."""
        for sample in map(self.find, sample_ids):
            if sample and sample.generate:
                yield sample.id


def _unanswered(shard: Shard, stored: SampleIds) -> Iterator[str]:
    return compress(shard.sample_ids, stored.places(shard.sample_ids) < 0)


def _notice_loss(split: Split, stores: list[ShardStore], samples: _Samples) -> None:
    """Leave a `loss_mark` if a few shards hold samples without answers. Answers are always stored first."""
    path = split.answers.path
    shards = [shard for store in stores for shard in store.some_shards() if shard.damage != DISTRUSTED]
    last_ids = (each for shard in shards for each in islice(samples.generated(shard.sample_ids[::-1]), 1))
    try:
        split.answers.count()  # it finds damage even if there are no shards
        if not all(map(split.answers.get, last_ids)):
            path.parent.mkdir(exist_ok=True)
            loss_mark(path).touch()
    except Damaged:
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        path.replace(loss_mark(path))


def _recover(split: Split, store: ShardStore, samples: _Samples) -> list[Shard]:
    """Copy missing answers out of a store's shards. Returns the shards that were needed but unreadable."""
    answers = split.answers
    stored = answers.ids()
    store.drop_damaged_records()
    shards = [shard for shard in store.shards() if shard.damage != DISTRUSTED]
    unread = []
    count = 0
    with track(split.label("recover"), len(shards), "shards") as progress:
        for shard in shards:
            progress.advance()
            lacking = {each: samples.find(each) for each in _unanswered(shard, stored)}
            lacking = {each: sample for each, sample in lacking.items() if not sample or sample.generate}
            if not lacking:
                continue
            try:
                tokens = store.reader(shard).tokens()
            except DamagedShard:
                unread.append(shard)
                continue
            for sample_id in lacking.keys() & tokens.keys():
                sample = lacking[sample_id]
                sequences = tokens[sample_id]
                ended = CutOff.NO if sample and sample.conversation is None else CutOff.UNKNOWN
                answers.add(sample_id, Answer(sequences, split.limit_met_by(sequences[-1]) or ended))
                count += 1
            answers.flush()
    if count:
        log.warning(
            "%s had lost answers; %s recovered from the shards.", answers.path, counted(count, "was", "were")
        )
    return unread
