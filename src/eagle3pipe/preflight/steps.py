"""For the plan: the steps that train.batch_tokens makes of the samples, and any better value."""

import math
import random
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean

from eagle3pipe.preflight.check import Finding
from eagle3pipe.preflight.volume import Part
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.system.units import counted
from eagle3pipe.training.packing import BATCH_TOLERANCE, StepSizes

_LEAST_LOAD = 0.85  # the share of a step's time in which the ranks should be busy
_FEW_STEPS = 200
_SMALL_BATCH = 8192  # tokens; with no more than this, few steps are due to little data
_MOST_PACKED = 5000  # sequences


@dataclass(frozen=True)
class _Steps:
    batch_tokens: int
    sizes: StepSizes
    count: int

    @property
    def swollen(self) -> bool:
        return self.sizes.tokens > (1 + BATCH_TOLERANCE) * self.batch_tokens

    @property
    def idle(self) -> bool:
        return self.sizes.load < _LEAST_LOAD

    @property
    def few(self) -> bool:
        return self.count < _FEW_STEPS and self.batch_tokens > _SMALL_BATCH


def foresee_steps(training: Part, train: TrainSettings) -> Finding:
    """Uses the trainer's own packing. Unknown answers count as half their limit, to warn early."""
    ranks, tokens = train.nproc * train.nnodes, training.tokens(training.samples, answered=0.5)
    sequences = min(max(round(tokens / fmean(training.lengths)), 1), _MOST_PACKED)
    drawn = random.Random(0).sample(training.lengths, len(training.lengths))
    lengths = list(islice(cycle(drawn), sequences))

    def steps_of(batch_tokens: int) -> _Steps:
        sizes = StepSizes.of(lengths, batch_tokens, ranks)
        return _Steps(batch_tokens, sizes, math.ceil(tokens / max(sizes.tokens, 1)) * train.epochs)

    own = steps_of(train.batch_tokens)
    count = min(own.count, train.max_steps or own.count)
    said = f"Training takes about {counted(count, 'step')} of {own.sizes.tokens:,.0f} tokens"
    if training.at_the_limit and count == own.count:
        said += ", if answers are half as long as they may be"
    said += f". They keep the {ranks} ranks {own.sizes.load:.0%} busy." if ranks > 1 else "."
    few = own.few and count == own.count
    faults = {
        f"Steps exceed train.batch_tokens={train.batch_tokens}, since sequences of up to {max(lengths):,} "
        "tokens are never split.": own.swollen,
        "Ranks will idle, since a step holds too few sequences to share out evenly.": own.idle,
        f"Those are few steps, since train.batch_tokens={train.batch_tokens} is large for this data.": few,
    }
    message = " ".join([said, *(text for text, found in faults.items() if found)])
    brief = count < _FEW_STEPS  # idle ranks then cost little
    if not (own.swollen or few or (own.idle and not brief)):
        return Finding("pass", message)
    largest = 2 * ranks * max(lengths)  # gives each rank two sequences or more
    batches = [
        2**power
        for power in range(min(train.batch_tokens, _SMALL_BATCH).bit_length() - 1, largest.bit_length() + 1)
    ]
    return Finding("warn", message, _fix(own, [own, *map(steps_of, batches)]))


def _fix(own: _Steps, others: list[_Steps]) -> str:
    """Prefers enough steps to busy ranks: few steps cost quality, and idle ranks only time."""
    enough = [each for each in others if not each.few and not each.swollen]
    enough.sort(key=lambda each: abs(math.log(each.batch_tokens / own.batch_tokens)))
    best = next((each for each in enough if not each.idle), None)
    best = best or max(enough, key=lambda each: each.sizes.load, default=own)
    if best.batch_tokens == own.batch_tokens:
        return "Add samples or raise train.epochs; with these, no other batch does better."
    idle = f", which keep the ranks {best.sizes.load:.0%} busy" * best.idle
    return f"Set train.batch_tokens={best.batch_tokens}, for about {counted(best.count, 'step')}{idle}."
