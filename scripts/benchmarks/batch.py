"""Accepted tokens per draft after the same epochs in fewer, larger steps.

python -m flows.train +model=smollm2_135m data.path=... run.dir=RUN until=extract
python -m scripts.benchmarks.batch RUN --batches 192 384 768 [--set train.lr=0.002]
"""

import argparse
from pathlib import Path

from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.rounds import Round
from eagle3pipe.training.loader import Loader
from eagle3pipe.training.packing import plan_steps
from scripts.benchmarks.recipe import DEVICE, Data, Side, measure, ours, settings_of

SMALL_DRAFT = ["draft.vocab_size=2048", "draft.mlp_size=512"]  # the quick start's


def train_epochs(side: Side, data: Data, train: TrainSettings) -> int:
    loader, whole = Loader(data.store, pinned=False), Round(0, 0, train.epochs, sorted(data.located), 0, 1)
    steps = list(plan_steps(whole, data.located, train))
    for step in steps:
        side.step([loader.read(row)[0] for row in step.rows], (step.start + step.stop) / 2)
    return len(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="a run folder whose shards are extracted")
    parser.add_argument("--batches", type=int, nargs="+", required=True, help="values of train.batch_tokens")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="of train and draft")
    arguments = parser.parse_args()
    (train, draft), data = settings_of([*SMALL_DRAFT, *arguments.set]), Data(arguments.run)
    print(f"{len(data.located):,} samples, {data.tokens:,} tokens, {train.epochs} epochs on {DEVICE}\n")
    print("| train.batch_tokens | seed | steps | accepted per draft | 95% interval |\n" + "| --- " * 5 + "|")
    for seed in arguments.seeds:
        for batch_tokens in arguments.batches:
            chosen = train.model_copy(update={"seed": seed, "batch_tokens": batch_tokens})
            side = ours(data, chosen, draft)
            steps, figures = train_epochs(side, data, chosen), measure(side, data)
            interval = " to ".join(f"{end - 1:.2f}" for end in figures["confidence_interval"])
            cells = batch_tokens, seed, steps, f"{figures['acceptance_length'] - 1:.3f}", interval
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
