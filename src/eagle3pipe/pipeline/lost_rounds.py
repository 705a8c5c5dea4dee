"""Records of rounds that were emptied or deleted. Planning such a round anew would train on samples twice.

metrics.jsonl names the samples of every step up to the checkpoint, so a record is made again only if it
agrees with what was really trained on.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from eagle3pipe.pipeline.rounds import Rounds
from eagle3pipe.scheduler import round_after
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.checkpoints import Position, read_position
from eagle3pipe.store.ids import Mask, Places
from eagle3pipe.store.ledger import PENDING, READY
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.rounds import Round, publish_round, round_path
from eagle3pipe.system.errors import Damaged, Refusal
from eagle3pipe.system.progress import track
from eagle3pipe.training.packing import plan_steps

log = logging.getLogger(__name__)

Line = dict[str, Any]


def recover_rounds(rounds: Rounds, train: TrainSettings) -> None:
    folder, position = rounds.folder, read_position(rounds.folder)
    with suppress(Damaged):
        rounds.latest(position)
        return
    count, known = rounds.count(position), dict[int, Round[Places]]()
    for index in range(count):
        with suppress(Damaged):
            known[index] = rounds.placed(index)
    # Nothing has come of a round that the trainer has not begun, so the scheduler may plan it anew.
    first = next((index for index in range(position.rounds_begun, count) if index not in known), count)
    for index in reversed(range(first, count)):
        round_path(folder, index).unlink(missing_ok=True)
        known.pop(index, None)
    steps = [
        line for line in read_metrics(folder) if line["kind"] == "train" and line["step"] <= position.step
    ]
    for index in sorted(set(range(position.rounds_begun)) - known.keys()):
        lines = [line for line in steps if line["round"] == index] if len(steps) == position.step else []
        if (round_ := _made_again(rounds, index, known, lines, position, train)) is None:
            raise Refusal(
                f"{round_path(folder, index)} is lost, and metrics.jsonl does not show which samples that "
                "round held. Going on could train on some twice, and on others never.",
                "Restore that file, or add redo=train to train anew on the same answers.",
            )
        known[index] = round_
        publish_round(folder, round_.of(rounds.training.ids[round_.samples]))
        log.warning("%s was lost, and has been made again.", round_path(folder, index))


def _made_again(
    rounds: Rounds,
    index: int,
    known: dict[int, Round[Places]],
    lines: list[Line],
    position: Position,
    train: TrainSettings,
) -> Round[Places] | None:
    split, before, after = rounds.training, known.get(index - 1), known.get(index + 1)
    usable, epoch = split.usable(), min((line["epoch"] for line in lines), default=0)
    total, remaining, free = int(usable.sum()), usable.copy(), usable.copy()
    for other in known.values():
        if other.epoch == epoch:
            free[other.samples] = False
            remaining[other.samples] &= other.index > index

    def of(samples: Mask) -> Round[Places]:
        left = int((remaining & ~samples).sum())
        made = round_after(before, epoch, train.epochs, np.flatnonzero(samples), left, total)
        return replace(made, stop=after.start) if after else made

    if not lines:  # only a lone round is known without them
        ledger = split.index.ledger()
        lone = rounds.rules.budget is None and not known and position.round == 0
        return of(usable) if lone and ledger.held_by(ledger.where(READY))[usable].all() else None
    used = split.ids.among(each for line in lines for each in line["sample_ids"])
    if index < position.round:
        return of(used)
    # The trainer is in the midst of it. Its order is a function of its samples, so it can be tried out.
    trained, located = [set(line["sample_ids"]) for line in lines], None
    for round_ in map(of, _candidates(rounds, free, used)):
        ids = split.ids[round_.samples]
        located = located or split.store.locate(ids)
        steps = plan_steps(round_, {each: located[each] for each in ids}, train, position.fixed_rows)
        plan = islice(steps, len(trained))
        planned = [{at.shard.sample_ids[at.index] for row in step.rows for at in row} for step in plan]
        if planned == trained:
            return round_
    return None


def _candidates(rounds: Rounds, free: Mask, used: Mask) -> Iterator[Mask]:
    """All that is on disk; then without the newest shards, which may be the next round's."""
    ledger = rounds.training.index.ledger()
    shards = ledger.where(READY, PENDING) & ledger.holding(free)
    order = sorted(np.flatnonzero(shards), key=lambda each: -ledger.shards["checked_mtime"][each])
    with track("recover", None, "tries") as progress:
        for newest in order:
            if not (samples := ledger.held_by(shards) & free)[used].all():
                return
            yield samples
            shards[newest] = False
            progress.advance()
