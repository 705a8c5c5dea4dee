"""Decide which shards must be on disk next, have them extracted, and hand them to the trainer as rounds.

One mechanism serves all cases. Without a disk budget a round holds everything. Taking turns with the
trainer, a round fills the budget. Beside the trainer, it fills half, so that the next one is extracted
while this one is trained on. All of its state is in files, so it goes on from wherever it was killed.
"""

import logging
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

from eagle3pipe.errors import Refusal
from eagle3pipe.extraction.feed import new_sizes
from eagle3pipe.extraction.session import Engines
from eagle3pipe.extraction.split import Split, Work, whole_split
from eagle3pipe.files import size_of
from eagle3pipe.progress import track
from eagle3pipe.shards.rounds import Round, publish_round, read_round
from eagle3pipe.shards.store import Shard
from eagle3pipe.training.job import read_position
from eagle3pipe.units import show_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Outlook:
    published: list[Round]
    live: list[Round]  # those that the trainer is at or about to reach
    epoch: int  # of the next round
    remaining: list[str]  # what the next round may hold
    due: bool  # whether to make it now


@dataclass(frozen=True)
class Supply:
    training: Split
    evaluation: Split
    folder: Path  # of the training
    epochs: int
    budget: int | None
    together: bool

    def check_shards(self, thorough: bool = False) -> None:
        """Notice shards that were changed or lost, and sweep up after a killed run.

        Only files of another size or time are read, such as those of a copied folder, unless `thorough`.
        """
        for store in (self.training.store, self.evaluation.store):
            ready = [shard for shard in store.shards() if shard.state == "ready"]
            if doubtful := [shard for shard in ready if thorough or not store.untouched(shard)]:
                with track("verify", len(doubtful), "shards") as progress:
                    for shard in doubtful:
                        store.check(shard)
                        progress.advance()
            store.sweep()

    def needs_engine(self, engines: Engines) -> bool:
        """Before training can begin or go on. Later rounds do not count."""
        outlook = self._outlook()
        first_round = not outlook.published and self._fill(outlook, engines)
        return any([whole_split(self.evaluation), self._repairs(outlook), first_round])

    @property
    def complete(self) -> bool:
        """Whether no later round will need the engine, unless a shard is damaged."""
        return not self._outlook().remaining or (self.budget is None and not whole_split(self.training))

    @property
    def has_live_round(self) -> bool:
        return bool(self._outlook().live)

    def advance(self, engines: Engines) -> bool:
        """Do what can be done now. Returns whether anything came of it, so that more may be possible."""
        outlook, set_aside = self._outlook(), len(self.training.set_aside())
        self._retire(outlook)
        evaluation, repairs = whole_split(self.evaluation), self._repairs(outlook)
        if self.budget is None:  # nothing limits the training samples, so both share the engine's batches
            engines.extract([evaluation, self._fill(outlook, engines) or repairs])
        else:
            self._extract_evaluation(engines, evaluation, outlook)
            engines.extract([repairs])
            engines.extract([self._fill(outlook, engines)])
        if not outlook.due:
            return False
        after = self._outlook()
        if self._publish(after) or len(self.training.set_aside()) > set_aside:
            return True
        if not outlook.live:
            raise self._too_small("a training sample, or for a shard that was made earlier")
        return False

    def _published(self) -> list[Round]:
        return [each for each in takewhile(bool, (read_round(self.folder, i) for i in count())) if each]

    def _outlook(self) -> _Outlook:
        published, position = self._published(), read_position(self.folder)
        if position.finished:
            return _Outlook(published, [], 0, [], False)
        ahead, window = published[position.round :], 2 if self.together else 1
        if published and published[-1].last:
            return _Outlook(published, ahead[:window], 0, [], False)
        usable = self.training.usable_ids()
        epoch = published[-1].epoch if published else 0
        seen = _ids([each for each in published if each.epoch == epoch])
        remaining = [sample_id for sample_id in usable if sample_id not in seen]
        if not remaining and epoch + 1 < self.epochs:
            epoch, remaining = epoch + 1, usable
        return _Outlook(published, ahead[:window], epoch, remaining, len(ahead) < window)

    def _retire(self, outlook: _Outlook) -> None:
        """A checkpoint covers every round before the live ones, so only those and the next keep shards."""
        if self.budget is None:
            return
        needed = _ids(outlook.live)
        if not outlook.live or outlook.live[-1] == outlook.published[-1]:  # else it fell back to a checkpoint
            needed.update(outlook.remaining)
        for shard in self.training.store.shards():
            useless = shard.state == "pending" or (needed and shard.state == "ready")
            if useless and needed.isdisjoint(shard.sample_ids):
                self.training.store.retire(shard)

    def _repairs(self, outlook: _Outlook) -> Work:
        """What the live rounds lack. Once training is finished, what was found damaged."""
        shards = self.training.store.shards()
        if self.budget is None and not outlook.live and not outlook.due:
            usable = set(self.training.usable_ids())
            damaged = [each for each in shards if each.state == "pending" and usable & set(each.sample_ids)]
            return Work(self.training, damaged, [])
        needed = _ids(outlook.live)
        rebuild = [
            each for each in shards if each.state != "ready" and not needed.isdisjoint(each.sample_ids)
        ]
        unrecorded = needed.difference(*(each.sample_ids for each in shards))
        return Work(self.training, rebuild, sorted(unrecorded), vital=True)

    def _fill(self, outlook: _Outlook, engines: Engines) -> Work:
        """Towards the next round: recorded shards first, then new samples."""
        if not outlook.due:
            return Work(self.training, [], [])
        work = whole_split(self.training)
        if self.budget is None:
            return work
        on_disk = sum(shard.size for shard in self._next_shards(outlook))
        others = size_of(self._root) - sum(
            each.size for each in self.training.store.shards() if each.state == "ready"
        )
        share = (self.budget - others) / (2 if self.together else 1)
        if on_disk >= share / 2 and not engines.warm:
            return Work(self.training, [], [])  # not worth a model load
        room = min(share - on_disk, self.budget - size_of(self._root)) - self._slack
        remaining, rebuild = set(outlook.remaining), []
        for shard in work.rebuild:
            if not remaining.isdisjoint(shard.sample_ids) and shard.size <= room:
                rebuild.append(shard)
                room -= shard.size
        fits = work.new and next(new_sizes(work)) <= room
        return Work(self.training, rebuild, work.new if fits else [], room)

    def _next_shards(self, outlook: _Outlook) -> list[Shard]:
        wanted, taken = set(outlook.remaining), _ids(outlook.live)
        return [
            shard
            for shard in self.training.store.shards()
            if shard.state == "ready"
            and not wanted.isdisjoint(shard.sample_ids)
            and taken.isdisjoint(shard.sample_ids)
        ]

    def _extract_evaluation(self, engines: Engines, work: Work, outlook: _Outlook) -> None:
        """Its shards stay for good, so training shards that no live round needs make room for them."""
        assert self.budget is not None
        if not work:
            return
        room = self.budget - size_of(self._root) - sum(shard.size for shard in work.rebuild) - self._slack
        live, sizes = _ids(outlook.live), list(new_sizes(work))
        shards = self.training.store.shards()
        spare = [each for each in shards if each.state == "ready" and live.isdisjoint(each.sample_ids)]
        if room + sum(shard.size for shard in spare) >= max(sizes, default=0):
            while spare and room < sum(sizes):
                room += self.training.store.retire(spare.pop()).size
            engines.extract([replace(work, room=room)])
        if whole_split(self.evaluation):
            raise self._too_small("the evaluation prompts")

    def _publish(self, outlook: _Outlook) -> bool:
        held = {sample_id for shard in self._next_shards(outlook) for sample_id in shard.sample_ids}
        ids = sorted(held.intersection(outlook.remaining))
        if outlook.remaining and not ids:  # with none remaining, an empty round ends the training
            return False
        total, left = len(self.training.usable_ids()), len(outlook.remaining) - len(ids)
        passes = self.epochs - outlook.epoch if len(ids) == total else 1
        start = outlook.published[-1].stop if outlook.published else 0.0
        stop = max((outlook.epoch + passes - left / total) / self.epochs, start)
        publish_round(self.folder, Round(len(outlook.published), outlook.epoch, passes, ids, start, stop))
        if self.budget is not None:
            log.info(
                "Round %d is ready: %d samples of epoch %d.",
                len(outlook.published) + 1,
                len(ids),
                outlook.epoch + 1,
            )
        return True

    @property
    def _root(self) -> Path:
        return self.training.store.folder.parent

    @property
    def _slack(self) -> int:
        """Kept free for small records, such as that of the samples set aside."""
        return min((self.budget or 0) // 100, 2**26)

    def _too_small(self, what: str) -> Refusal:
        return Refusal(
            f"shards.disk_budget={show_bytes(self.budget or 0)} leaves no room for {what}; {self._root} "
            f"already holds {show_bytes(size_of(self._root))}. Raise the budget, lower evaluate.max_samples, "
            "or remove superseded shards with `eagle3pipe clean`."
        )


def _ids(rounds: list[Round]) -> set[str]:
    return {sample_id for each in rounds for sample_id in each.sample_ids}
