"""How near the steps come to train.batch_tokens, and how evenly they load the ranks, on mixes of lengths.

python -m scripts.benchmarks.packing [--batch-tokens 65536 262144] [--ranks 8] [--fixed-rows]
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass

from eagle3pipe.store.shards import Location, Shard
from eagle3pipe.training.packing import pack_steps, row_tokens, share_of

_LONGEST = 32768
MIXES: dict[str, Callable[[random.Random], float]] = {
    "uniform, 1k to 32k": lambda draw: draw.uniform(1024, _LONGEST),
    "log-uniform, 1k to 32k": lambda draw: 2 ** draw.uniform(10, 15),
    "log-normal around 8k, cut at 32k": lambda draw: min(8192 * draw.lognormvariate(0, 1), _LONGEST),
    "1k to 4k, and one in 20 of 32k": lambda draw: (
        _LONGEST if draw.random() < 0.05 else draw.uniform(1024, 4096)
    ),
    "uniform, 16k to 32k": lambda draw: draw.uniform(16384, _LONGEST),
    "all 24k": lambda _: 24576,
    "uniform, 4k to 6k": lambda draw: draw.uniform(4200, 6144),
    "uniform, 300 to 4k": lambda draw: draw.uniform(300, 4096),
}


def draw_lengths(mix: str, count: int, seed: int = 0) -> list[int]:
    draw = random.Random(seed)
    return [round(MIXES[mix](draw)) for _ in range(count)]


@dataclass(frozen=True)
class StepSizes:
    """How well one pass fills its steps. The last step, which takes whatever is left, does not count."""

    tokens: float  # in the mean step
    load: float  # the mean rank's tokens over the busiest rank's

    @staticmethod
    def of(lengths: list[int], batch_tokens: int, ranks: int, fixed_rows: bool = False) -> "StepSizes":
        shard = Shard("", "pending", [], lengths, "", 0, 0)
        sequences = [Location(shard, index) for index in range(len(lengths))]
        steps = list(pack_steps(sequences, batch_tokens, fixed_rows))
        loads = [
            [sum(map(row_tokens, share_of(rows, rank, ranks))) for rank in range(ranks)]
            for rows in steps[:-1] or steps
        ]
        tokens = sum(map(sum, loads))
        return StepSizes(tokens / len(loads), tokens / max(ranks * sum(map(max, loads)), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-tokens", type=int, nargs="+", default=[65536, 262144])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--samples", type=int, default=20000)
    parser.add_argument(
        "--fixed-rows", action="store_true", help="rows of 8,192 tokens, whatever the lengths"
    )
    options = parser.parse_args()
    print("| lengths |", *(f"mean step at {batch:,} | load |" for batch in options.batch_tokens))
    print("| --- |" + " --- | --- |" * len(options.batch_tokens))
    for mix in MIXES:
        lengths = draw_lengths(mix, options.samples)
        found = (
            StepSizes.of(lengths, each, options.ranks, options.fixed_rows) for each in options.batch_tokens
        )
        print(f"| {mix} |", *(f"{each.tokens:,.0f} | {each.load:.0%} |" for each in found))


if __name__ == "__main__":
    main()
