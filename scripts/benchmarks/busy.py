"""Tokens a second of the embedded engine on a CPU, alone and beside processes that keep cores busy.

python -m scripts.benchmarks.busy [--model ID_OR_FOLDER] [--busy 0 1 2] [--also "GOMP_SPINCOUNT=0"]

Each way of using threads gets a process of its own. They take turns, so that all meet the same machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from timeit import timeit

import psutil

from eagle3pipe.system.processes import Child, Mark

CORES = len(os.sched_getaffinity(0))
THREADS = min(psutil.cpu_count(logical=False) or CORES, CORES)  # as torch chooses
ALL_THREADS = {"OMP_NUM_THREADS": str(THREADS)}
WAYS = {
    "torch's defaults": ALL_THREADS | {"GOMP_SPINCOUNT": "300000"},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "our short spin": ALL_THREADS,
}
PROMPT_TOKENS, ANSWER_TOKENS = 2, 62
SETTLING_SECONDS = 1  # for the prefill


def decode_on_demand(model: str, requests: int, seconds: float) -> None:
    """In a child. For each line on its input, it decodes for that long and prints the tokens a second."""
    from eagle3pipe.engine.embedded.batcher import Batcher, Generation, load_model

    batcher = Batcher(load_model(model), [0])
    print("ready", flush=True)
    for _ in sys.stdin:
        asked = [Generation([number] * PROMPT_TOKENS, ANSWER_TOKENS) for number in range(requests)]
        for each in asked:
            batcher.inbox.put(each)
        settled, step = time.monotonic() + SETTLING_SECONDS, 0.0
        while time.monotonic() < settled and len(asked[-1].answer) < ANSWER_TOKENS / 2:
            step = timeit(batcher.step, number=1)
        start, before = time.monotonic(), sum(len(each.answer) for each in asked)
        while not asked[-1].done.is_set():
            for each in asked:
                each.abandoned = time.monotonic() - start + step > seconds  # this step is then the last
            step = timeit(batcher.step, number=1)
        print((sum(len(each.answer) for each in asked) - before) / (time.monotonic() - start), flush=True)


@contextmanager
def running(command: list[str], variables: dict[str, str]) -> Iterator[Child]:
    """In a session of its own, as the engine is. None of our own thread variables reaches it."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "MKL_"))
    }
    env |= {"CUDA_VISIBLE_DEVICES": "", **variables}
    child = Child(command, Mark("benchmark"), env, None, "is told", stdout=subprocess.PIPE)
    try:
        yield child
    finally:
        child.end()


def reply_of(engine: Child) -> bytes:
    assert engine.stdout
    return engine.stdout.readline() or sys.exit("The engine has ended; its error is above.")


def measure(engine: Child) -> float:
    assert engine.stdin
    engine.stdin.write(b"\n")
    engine.stdin.flush()
    return float(reply_of(engine))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2], help="numbers of busy processes")
    parser.add_argument("--requests", type=int, default=64, help="that are decoded together")
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    parser.add_argument("--repeats", type=int, default=2, help="their median is shown")
    parser.add_argument("--also", nargs="+", default=[], metavar="NAME=VALUE", help="further ways to try")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return decode_on_demand(arguments.model, arguments.requests, arguments.seconds)

    ways = WAYS | {way: dict(each.split("=", 1) for each in way.split()) for way in arguments.also}
    command = [sys.executable, "-m", "scripts.benchmarks.busy", *sys.argv[1:], "--child"]
    spinner = [sys.executable, "-c", "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"]
    print(f"{CORES} cores, {arguments.model}, {arguments.requests} requests\n")
    print("| busy processes |", " | ".join(ways), "|\n" + "| --- " * (len(ways) + 1) + "|", flush=True)
    with ExitStack() as stack:
        engines = [stack.enter_context(running(command, variables)) for variables in ways.values()]
        for engine in engines:
            reply_of(engine)
        for count in arguments.busy:
            with ExitStack() as busy:
                for _ in range(count):
                    busy.enter_context(running(spinner, {}))
                turns = [list(map(measure, engines)) for _ in range(arguments.repeats)]
            medians = (f"{statistics.median(rates):,.0f}" for rates in zip(*turns, strict=True))
            print(f"| {count} |", " | ".join(medians), "|", flush=True)


if __name__ == "__main__":
    main()
