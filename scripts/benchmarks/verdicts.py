"""How often the verdict names a winner, on simulated replays: python -m scripts.benchmarks.verdicts"""

import argparse
import tempfile
from pathlib import Path

from tests.pipeline.test_verdict_rates import winners

# The number of drafts, and whether the first is the baseline.
CONTESTS = {
    "a draft and its baseline": (2, True),
    "two drafts": (2, False),
    "a sweep of eight, and a baseline": (9, True),
    "a sweep of eight": (8, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--prompts", type=int, default=80, help="for the verdict; half as many choose")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, (drafts, has_baseline) in CONTESTS.items():
            choosing = options.prompts // 2
            named = winners(
                Path(scratch) / "run", [0] * drafts, has_baseline, choosing, options.seeds, options.prompts
            )
            print(f"| {name} | {len(named) / options.seeds:.1%} |", flush=True)


if __name__ == "__main__":
    main()
