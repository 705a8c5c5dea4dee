"""Carrying out the scheduler's decisions. All of its state is in files, so it goes on after any kill."""

import logging
from pathlib import Path

import numpy as np

from eagle3pipe.extraction.packer import Work, room_for
from eagle3pipe.extraction.session import Engines
from eagle3pipe.scheduler import NoRoom, Purpose, Retire, Rules, Schedule, State, Stock, Visit
from eagle3pipe.store.checkpoints import Cursor, read_position, restore_round
from eagle3pipe.store.ids import Places
from eagle3pipe.store.rounds import (
    Round,
    count_published,
    publish_round,
    read_round,
    round_is_whole,
    round_path,
)
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import Damaged, Refusal
from eagle3pipe.system.files import damaged_file, size_of
from eagle3pipe.system.units import counted, show_bytes

log = logging.getLogger(__name__)


class OverBudget(Refusal):
    """shards.disk_budget is used up."""

    @staticmethod
    def of(budget: int, shards: Path, what: str) -> "OverBudget":
        return OverBudget(
            f"shards.disk_budget={show_bytes(budget)} leaves no room for {what}; "
            f"{shards} already holds {show_bytes(size_of(shards))}.",
            "Raise the budget, or lower evaluate.max_samples.",
        )


class Rounds:
    """Of one training. Only `advance` changes the run folder."""

    def __init__(self, training: Split, evaluation: Split, folder: Path, rules: Rules) -> None:
        self.training, self.evaluation, self.folder, self.rules = training, evaluation, folder, rules
        self._root = training.store.folder.parent
        self._read: dict[tuple[int, int], Round[Places]] = {}  # by index and time of writing

    def schedule(self, engines: Engines) -> Schedule:
        """For the folder as it is now."""
        position = read_position(self.folder)
        limited = self.rules.budget is not None
        training = _stock(self.training, 1 if limited else 0)
        return Schedule(
            State(
                self.rules,
                training,
                _stock(self.evaluation, None if limited else 0),
                position,
                self.latest(position),
                training.ledger.record_bytes + self.training.store.bytes_besides_records() if limited else 0,
                limited and not position.finished and engines.warm,
            )
        )

    def advance(self, engines: Engines) -> bool:
        """Extract and retire until the next round is published. Returns whether another call may do more."""
        training, evaluation, set_aside = self.training, self.evaluation, len(self.training.set_aside())
        visited: list[Purpose] = []
        while True:
            match self.schedule(engines).decide(visited):
                case Retire(shards):
                    training.store.retire_all(np.flatnonzero(shards).tolist())
                    visited = [each for each in visited if each != "next round"]  # which has more room now
                case Visit(purpose) as visit:
                    orders = (evaluation, visit.evaluation), (training, visit.training)
                    engines.extract([Work.of(split, **vars(order)) for split, order in orders if order])
                    visited.append(purpose)
                case Round() as round_:
                    self._publish(round_)
                    return True
                case _ if len(training.set_aside()) > set_aside:  # they have left their room to others
                    return True
                case NoRoom(what):
                    raise OverBudget.of(self.rules.budget or 0, self._root, what)
                case None:
                    return False

    @property
    def has_live_round(self) -> bool:
        return count_published(self.folder) > read_position(self.folder).round

    def free(self, engines: Engines) -> None:
        """Stop the engine, unless it is to extract beside the trainer."""
        if not (self.rules.together and self.schedule(engines).may_need_engine):
            engines.finish()

    def _publish(self, round_: Round[Places]) -> None:
        publish_round(self.folder, round_.of(self.training.ids[round_.samples]))
        for split in (self.training, self.evaluation):
            split.index.save()
        if self.rules.budget is not None:
            log.info(
                "Round %d is ready: %s of epoch %d.",
                round_.index + 1,
                counted(len(round_.samples), "sample"),
                round_.epoch + 1,
            )

    def latest(self, position: Cursor) -> list[Round[Places]]:
        """Back to the start of the newest epoch, or to the trainer's round if that is earlier."""
        latest: dict[tuple[int, int], Round[Places]] = {}
        epoch = None
        for index in reversed(range(0 if position.finished else self.count(position))):
            if not (path := round_path(self.folder, index)).exists():
                raise damaged_file(path, "it is missing")
            key = index, path.stat().st_mtime_ns
            latest[key] = round_ = self._read.get(key) or self.placed(index)
            epoch = round_.epoch if epoch is None else epoch
            if round_.epoch != epoch and index <= position.round:
                break
        self._read = latest
        return list(reversed(latest.values()))

    def count(self, position: Cursor) -> int:
        """The trainer's checkpoint tells of rounds whose records may be gone."""
        return max(count_published(self.folder), position.rounds_begun)

    def placed(self, index: int) -> Round[Places]:
        if (round_ := read_round(self.folder, index)) is None:
            raise damaged_file(round_path(self.folder, index), "it is missing")
        places = self.training.ids.places(round_.samples)
        return round_.of(places[places >= 0])


def _stock(split: Split, sized: int | None) -> Stock:
    """`sized` is how many of the samples still to extract get their size worked out; None is all."""
    ledger, usable = split.index.ledger(), split.usable()
    if sized != 0:
        ledger = ledger.as_rebuilt_in(split.store.layout)
    coming = map(split.samples.get, split.ids[np.flatnonzero(ledger.unrecorded(usable))[:sized]])
    return Stock(ledger, usable, [room_for(split, sample, split.known_tokens(sample)) for sample in coming])


def recover_rounds(rounds: Rounds) -> None:
    """Restore lost records of rounds, or refuse. Planning a begun round anew could train on samples twice."""
    folder = rounds.folder
    cursor = read_position(folder)
    if _can_schedule(rounds, cursor):
        return
    count = rounds.count(cursor)
    lost = [index for index in range(count) if not round_is_whole(folder, index)]
    for index in lost:
        if index >= cursor.rounds_begun:  # nothing has come of it, so the scheduler plans it anew
            for later in reversed(range(index, count)):
                round_path(folder, later).unlink(missing_ok=True)
        elif restore_round(folder, index):
            log.warning("%s was lost, and is restored from the checkpoint.", round_path(folder, index))
    if not _can_schedule(rounds, cursor):
        newest = max(index for index in range(cursor.rounds_begun) if not round_is_whole(folder, index))
        raise Refusal(
            f"{round_path(folder, newest)} is lost, and the checkpoint has no copy of it. Going on could "
            "train on some samples twice, and on others never.",
            "Restore that file, or add redo=train to train anew on the same answers.",
        )


def _can_schedule(rounds: Rounds, cursor: Cursor) -> bool:
    try:
        rounds.latest(cursor)
    except Damaged:
        return False
    return True
