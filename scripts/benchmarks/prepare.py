"""How the prepare stage's time and memory grow with the number of conversations.

    python -m scripts.benchmarks.prepare [--model PATH] [--sizes 20000 200000]

Each size runs in a new process, on all cores. The time leaves out imports and loading the tokenizer,
which would flatter the ratio. Memory is the peak proportional set size of the process and its workers.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.data.prepare import prepare_samples
from eagle3pipe.data.readers.files import BUNDLED
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.target.resolve import resolve_target


def write_conversations(path: Path, count: int) -> None:
    """Distinct conversations of one or two turns, made of the bundled prompts' sentences."""
    sentences = [json.loads(line)["prompt"] for line in BUNDLED.read_text().splitlines()]
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            messages = []
            for _ in range(rng.randint(1, 2)):
                answer = " ".join(rng.choices(sentences, k=rng.randint(2, 12)))
                messages.append({"role": "user", "content": f"{number}. {rng.choice(sentences)}"})
                messages.append({"role": "assistant", "content": answer})
            file.write(json.dumps({"messages": messages}) + "\n")


def prepare(model: ModelSettings, path: Path) -> tuple[float, float, Path]:
    """Wall seconds, CPU seconds with the workers', and the samples' folder."""
    run_dir = path.with_suffix("")
    target = resolve_target(model, run_dir)
    load_chat(model, target)
    data = DataSettings(path=str(path), responses="keep", max_rejected=0, max_length=32_768)
    before = os.times()
    started = time.perf_counter()
    samples = prepare_samples(data, model, target, run_dir / "samples" / "all")
    return time.perf_counter() - started, sum(os.times()[:4]) - sum(before[:4]), samples.folder


def memory_of_children() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(model: ModelSettings, path: Path) -> tuple[float, float, Path, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result, peak = process.submit(prepare, model, path), 0
        while not wait([result], timeout=0.5).done:
            peak = max(peak, memory_of_children())
        return *result.result(), peak


def print_growth(times: list[tuple[float, float]]) -> None:
    (small_wall, small_cpu), (wall, cpu) = times
    print(f"\nWall time grew {wall / small_wall:.1f} times, CPU time {cpu / small_cpu:.1f} times.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--sizes", type=int, nargs=2, default=[20_000, 200_000])
    arguments = parser.parse_args()
    model = ModelSettings(path=arguments.model, trust_remote_code=arguments.trust_remote_code)

    print(f"{len(os.sched_getaffinity(0))} cores, the tokenizer of {model.path}\n")
    print("| conversations | tokens | wall time | CPU time | peak memory |\n| --- | --- | --- | --- | --- |")
    times = []
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "conversations.jsonl"
            write_conversations(path, size)
            wall, cpu, samples, peak = measure(model, path)
            tokens = SampleSet(samples).summary["tokens"]
        print(f"| {size:,} | {tokens:,} | {wall:.1f} s | {cpu:.1f} s | {peak / 1e9:.2f} GB |", flush=True)
        times.append((wall, cpu))
    print_growth(times)


if __name__ == "__main__":
    main()
