"""What `shards.dtype=fp8` saves in bytes, and what it costs in acceptance length.

    python -m scripts.benchmarks.fp8_shards WORK_DIR --model FOLDER --alpaca alpaca.json \\
        --gsm8k-train train.jsonl --gsm8k-test test.jsonl --jobs 8

The target answers Alpaca and GSM8K prompts once, into bfloat16 shards. `redo=extract` prefills the same
answers into FP8 shards. For each seed, a draft is trained on either with SmolLM2's preset. All are measured
on the same bfloat16 states of other prompts.

Repeat the command to resume it.
"""

import argparse
import os
from concurrent.futures import as_completed
from pathlib import Path
from statistics import mean

from eagle3pipe.system.files import read_if_whole, write_json
from scripts.benchmarks.smollm2_runs import (
    copy_run,
    log_to,
    measure,
    parser_for,
    run_pipeline,
    say,
    stop_engines,
    train,
    warm_up,
    worker_pool,
)
from scripts.benchmarks.window import ALONE, common, write_data

DTYPES = WIDE, NARROW = "bfloat16", "fp8"


def extract(work: Path, dtype: str, overrides: list[str]) -> tuple[Path, int]:
    """The run folder, and the bytes of its training shards."""
    folder = work / ("states" if dtype == WIDE else f"states-{dtype}")
    if dtype != WIDE:
        copy_run(work / "states", folder)
        overrides = [*overrides, "redo=extract"]
    at = run_pipeline(folder, [*overrides, "engine.keep=true", "until=extract"])
    shards, tests = at.training_split.store.shards(), at.evaluation_split
    assert {shard.dtype for shard in shards} == {dtype}
    write_json(work / "prompts.json", {"store": tests.store.folder.name, ALONE: list(tests.usable_ids())})
    tokens = sum(sum(shard.lengths) for shard in shards)
    print(f"{len(at.training_split.ids):,} samples of {tokens:,} tokens, and {len(tests.ids)} test prompts")
    return folder, sum(shard.size for shard in shards)


def acceptance_length(folder: Path, overrides: list[str], work: Path) -> float:
    """In a worker."""
    train(folder, overrides)
    return 1 + measure(folder, work, [ALONE])[ALONE]


def run(options: argparse.Namespace) -> dict[str, float]:
    work = options.work
    running = {}
    results = read_if_whole(work / "results.json") or {}
    tests = [f"evaluate.path={work / 'data/test' / ALONE}.jsonl", f"evaluate.max_samples={10**6}"]

    def note(name: str, value: float) -> None:
        results[name] = value
        write_json(work / "results.json", results)
        say(f"{name}: {value}")

    os.environ["EAGLE3PIPE_HOME"] = str(work / "home")
    log_to(work / "benchmark.log")
    with worker_pool(options.jobs) as workers:
        warm_up(workers, options.jobs)
        try:
            for dtype in DTYPES:
                own = [
                    *common(options),
                    *tests,
                    f"data.max_new_tokens={options.new_tokens}",
                    f"shards.dtype={dtype}",
                ]
                states, size = extract(work, dtype, own)
                note(f"{dtype} bytes", size)
                for seed in options.seeds:
                    name = f"{dtype}-{seed}"
                    if name not in results:
                        folder = work / "runs" / name
                        copy_run(states, folder)
                        future = workers.submit(acceptance_length, folder, [*own, f"train.seed={seed}"], work)
                        running[future] = name
        finally:
            stop_engines()
        for done in as_completed(running):
            note(running[done], done.result())
    return results


def table(seeds: list[int], results: dict[str, float]) -> str:
    lines = ["| `shards.dtype` | bytes | acceptance length, by seed | mean |", "| --- " * 4 + "|"]
    lengths = {dtype: [results[f"{dtype}-{seed}"] for seed in seeds] for dtype in DTYPES}
    for dtype, own in lengths.items():
        size, average = f"{results[f'{dtype} bytes'] / 1e6:,.0f} MB", f"{mean(own):.3f}"
        if dtype != WIDE:
            size += f" ({results[f'{dtype} bytes'] / results[f'{WIDE} bytes']:.1%})"
            average += f" ({mean(own) / mean(lengths[WIDE]) - 1:+.2%})"
        lines.append(f"| `{dtype}` | {size} | {', '.join(f'{each:.3f}' for each in own)} | {average} |")
    return "\n".join(lines)


def main() -> None:
    parser = parser_for(__doc__, test_prompts=200)
    parser.add_argument("--new-tokens", type=int, default=128, help="the most in an answer")
    parser.set_defaults(context=0)
    options = parser.parse_args()
    write_data(options)
    print(f"\n{table(options.seeds, run(options))}")


if __name__ == "__main__":
    main()
