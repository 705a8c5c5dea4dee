"""The round scheduler: what to retire, extract and train on next, as a pure function of the store's state.

One rule serves all cases. Without a disk budget a round holds everything. Taking turns with the trainer, a
round fills the budget. Beside the trainer it fills half, so that the next is extracted while this one is
trained on. `pipeline/rounds.py` carries the decisions out, and `plan/estimate.py` plays them through.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from eagle3pipe.store.checkpoints import Cursor
from eagle3pipe.store.ids import Mask, Places
from eagle3pipe.store.ledger import PENDING, READY, Ledger
from eagle3pipe.store.rounds import Round

Purpose = Literal["evaluation", "repair", "next round"]


@dataclass(frozen=True)
class Rules:
    epochs: int
    budget: int | None
    together: bool


@dataclass(frozen=True)
class Order:
    """What the engine is to do for one split."""

    rebuild: Mask  # shards
    new: Mask  # samples
    room: float = math.inf  # bytes for the new ones; those that do not fit are left
    vital: bool = False  # the trainer has been given these samples
    tight: bool = False  # a shard has only the room that it had before

    def __bool__(self) -> bool:
        return bool(self.rebuild.any() or self.new.any())


@dataclass(frozen=True)
class Stock:
    """What there is of one split."""

    ledger: Ledger
    usable: Mask  # the samples that are not set aside
    next_sizes: list[int]  # under a budget, the room that the first unrecorded samples need

    def lacking(self, samples: Mask, vital: bool = False) -> Order:
        """What it takes to have these samples on disk."""
        return Order(self.ledger.lost(samples), self.ledger.unrecorded(samples), vital=vital)


@dataclass(frozen=True)
class State:
    rules: Rules
    training: Stock
    evaluation: Stock
    position: Cursor
    rounds: list[Round[Places]]  # the latest: all of the newest epoch, and all that the trainer has before it
    used: int  # under a budget, the bytes that count towards it
    warm: bool  # under a budget, whether the engine can work without a model load


@dataclass(frozen=True)
class Retire:
    shards: Mask


@dataclass(frozen=True)
class Visit:
    purpose: Purpose
    evaluation: Order | None = None
    training: Order | None = None


@dataclass(frozen=True)
class NoRoom:
    what: str


Decision = Retire | Visit | Round[Places] | NoRoom | None


class Schedule:
    """Answers questions about one state, and changes nothing."""

    def __init__(self, state: State) -> None:
        self._state, self._rules, self._ledger = state, state.rules, state.training.ledger
        self._newest = newest = state.rounds[-1] if state.rounds else None
        window, over = 2 if state.rules.together else 1, state.position.finished
        ahead = [] if over else [each for each in state.rounds if each.index >= state.position.round]
        self.live = ahead[:window]  # the rounds that the trainer is at or about to reach
        self._taken = self._samples_of(self.live)
        self._epoch = newest.epoch if newest else 0  # of the next round
        if over or (newest and newest.last):
            self._remaining, self._due = self._samples_of([]), False
            return
        seen = self._samples_of([each for each in state.rounds if each.epoch == self._epoch])
        self._remaining = state.training.usable & ~seen  # what the next round may hold
        if not self._remaining.any() and self._epoch + 1 < state.rules.epochs:
            self._epoch, self._remaining = self._epoch + 1, state.training.usable
        self._due = len(ahead) < window  # whether to make it now

    def decide(self, visited: Collection[Purpose] = ()) -> Decision:
        """What to do next; None is to wait for the trainer. `visited` was done for this round already."""
        state = self._state
        evaluation = state.evaluation.lacking(state.evaluation.usable)
        if state.rules.budget is None:  # nothing limits the training samples, so both splits share a visit
            training = self._next_order() or self._repairs()
            if not visited and (evaluation or training):
                return Visit("next round", evaluation, training)
        else:
            if (useless := self._useless()).any():
                return Retire(useless)
            if evaluation:
                return self._for_evaluation(evaluation, "evaluation" in visited)
            if "repair" not in visited and (repairs := self._repairs()):
                return Visit("repair", training=repairs)
            if "next round" not in visited and (order := self._next_order()):
                return Visit("next round", training=order)
        if self._due and (round_ := self._next_round()):
            return round_
        starved = self._due and not self.live
        return NoRoom("a training sample, or for a shard that was made earlier") if starved else None

    @property
    def waits_for_engine(self) -> bool:
        """Before training can begin or go on. Later rounds do not count."""
        evaluation = self._state.evaluation
        first = self._newest is None and self._next_order()
        return bool(evaluation.lacking(evaluation.usable) or first or self._repairs())

    @property
    def engine_later(self) -> bool:
        """Whether a later round will need the engine, even if no shard is damaged."""
        return bool(self._remaining.any() and self._state.training.lacking(self._state.training.usable))

    @property
    def may_need_engine(self) -> bool:
        """Under a budget, a shard that is on disk now may be retired before a later round wants it."""
        return self.engine_later or (self._rules.budget is not None and bool(self._remaining.any()))

    @property
    def needs_engine(self) -> bool:
        return self.waits_for_engine or self.engine_later

    def _samples_of(self, rounds: list[Round[Places]]) -> Mask:
        samples = np.zeros(self._ledger.samples, np.bool_)
        for each in rounds:
            samples[each.samples] = True
        return samples

    def _useless(self) -> Mask:
        """A checkpoint covers every round before the live ones, so only those and the next keep shards."""
        fell_back = self.live and self.live[-1] is not self._newest  # to an older checkpoint
        needed = self._taken if fell_back else self._taken | self._remaining
        on_disk = self._ledger.where(PENDING, READY) if needed.any() else self._ledger.where(PENDING)
        return on_disk & ~self._ledger.holding(needed)

    def _repairs(self) -> Order:
        """What the live rounds lack. Once training is finished, what was found damaged."""
        training = self._state.training
        if self._rules.budget is None and not self.live and not self._due:
            return Order(self._ledger.where(PENDING) & self._ledger.holding(training.usable), self._taken)
        return replace(training.lacking(self._taken, vital=True), tight=self._rules.budget is not None)

    def _spare(self) -> Mask:
        """The shards on disk that no live round needs."""
        return self._ledger.where(READY) & ~self._ledger.holding(self._taken)

    def _next_order(self) -> Order | None:
        """Towards the next round: recorded shards first, then new samples."""
        state, ledger, budget = self._state, self._ledger, self._rules.budget
        if not self._due:
            return None
        if budget is None:
            return state.training.lacking(state.training.usable)
        on_disk = ledger.bytes_of(self._spare() & ledger.holding(self._remaining))
        others = state.used - ledger.bytes_of(ledger.where(READY))
        share = (budget - others) / (2 if self._rules.together else 1)
        if on_disk >= share / 2 and not state.warm:
            return None  # not worth a model load
        room = min(share - on_disk, budget - state.used) - _slack(budget)
        order = state.training.lacking(self._remaining)
        for number in np.flatnonzero(order.rebuild):
            size = int(ledger.shards["size"][number])
            order.rebuild[number] = size <= room
            room -= size if size <= room else 0
        fits = any(size <= room for size in state.training.next_sizes[:1])
        return Order(order.rebuild, order.new & fits, room)

    def _for_evaluation(self, order: Order, visited: bool) -> Decision:
        """Its shards stay for good, so training shards that no live round needs make room for them."""
        state, spare, sizes = self._state, self._spare(), self._state.evaluation.next_sizes
        budget = self._rules.budget or 0
        room = budget - state.used - state.evaluation.ledger.bytes_of(order.rebuild) - _slack(budget)
        if visited or room + self._ledger.bytes_of(spare) < max(sizes, default=0):
            return NoRoom("the evaluation prompts")
        if room < sum(sizes) and spare.any():
            spare_bytes = self._ledger.shards["size"] * spare
            newer = spare_bytes.sum() - spare_bytes.cumsum()  # the newest go first
            return Retire(spare & (room + newer < sum(sizes)))
        return Visit("evaluation", evaluation=replace(order, room=room))

    def _next_round(self) -> Round[Places] | None:
        samples = np.flatnonzero(self._ledger.held_by(self._spare()) & self._remaining)
        total, left = int(self._state.training.usable.sum()), int(self._remaining.sum()) - len(samples)
        if left and not len(samples):  # with none left, an empty round ends the training
            return None
        return round_after(self._newest, self._epoch, self._rules.epochs, samples, left, total)


def round_after(
    before: Round[object] | None, epoch: int, epochs: int, samples: Places, left: int, total: int
) -> Round[Places]:
    """`left` of the `total` usable samples remain for the later rounds of its epoch."""
    passes = epochs - epoch if len(samples) == total else 1
    index, start = (before.index + 1, before.stop) if before else (0, 0.0)
    return Round(index, epoch, passes, samples, start, max((epoch + passes - left / total) / epochs, start))


def _slack(budget: int) -> int:
    """Kept free for small records, such as that of the samples set aside."""
    return min(budget // 100, 2**26)
