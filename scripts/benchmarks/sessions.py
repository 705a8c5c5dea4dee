"""How merging the sessions of a request log scales, and whether it gives the last requests' samples.

    python -m scripts.benchmarks.sessions [--sizes 2000 20000] [--requests 30] [--template FILE]

A synthetic agent reads files. Each request holds all the calls, reasoning and results before it, and the
requests of all sessions are shuffled over four files. The tokenizer is the tests' small one of Kimi's kind,
with about a token for each byte. Time and memory are measured as in prepare.py.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import SampleSet
from scripts.benchmarks.prepare import measure, print_growth
from tests.data.tiktoken_tokenizer import IDS, TEMPLATE, VOCAB_SIZE, save_tiktoken_tokenizer

FILES = 4
TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": {"type": "object"}}}]


def logged_request(session: int, number: int) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": "You are a coding agent."},
        {"role": "user", "content": f"Find the cause of failure {session}."},
    ]
    for step in range(number + 1):
        path, identifier = f"src/part{session}/file{step}.py", f"functions.read_file:{step}"
        function = {"name": "read_file", "arguments": f'{{"path": "{path}"}}'}
        call = {"id": identifier, "type": "function", "function": function}
        messages += [
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": f"Look at {path}.",
                "tool_calls": [call],
            },
            {
                "role": "tool",
                "tool_call_id": identifier,
                "content": f"def f{step}(x):\n    return x + {session}",
            },
        ]
    choice = {"message": messages[-2], "finish_reason": "tool_calls"}
    return {
        "request": {"model": "kimi", "messages": messages[:-2], "tools": TOOLS},
        "response": {"choices": [choice]},
    }


def write_log(folder: Path, requests: Iterable[tuple[int, int]]) -> Path:
    folder.mkdir()
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"part{n}.jsonl").open("w")) for n in range(FILES)]
        for count, request in enumerate(requests):
            files[count % FILES].write(json.dumps(logged_request(*request)) + "\n")
    return folder.rename(folder.with_suffix(".log"))


def ids_of(samples: SampleSet) -> list[str]:
    """An id is a digest of a sample's tokens and mask."""
    return sorted(samples.ids(True) + samples.ids(False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=2, default=[2000, 20_000], help="sessions")
    parser.add_argument("--requests", type=int, default=30, help="of each session")
    parser.add_argument("--template", type=Path, help="Kimi's; by default one that imitates it")
    options = parser.parse_args()
    template, each = options.template.read_text() if options.template else TEMPLATE, options.requests

    print(f"{len(os.sched_getaffinity(0))} cores\n")
    print("| sessions | log | tokens | saved | as the last requests | wall time | CPU time | peak memory |")
    print("| --- " * 8 + "|")
    times = []
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            config = {"vocab_size": VOCAB_SIZE, "eos_token_id": IDS["[EOS]"]}
            (save_tiktoken_tokenizer(root / "model", template) / "config.json").write_text(json.dumps(config))
            model = ModelSettings(path=str(root / "model"), trust_remote_code=True)
            order = np.random.default_rng(0).permutation(size * each).tolist()
            log = write_log(root / "all", (divmod(number, each) for number in order))
            wall, cpu, folder, peak = measure(model, log)
            last = measure(model, write_log(root / "last", ((session, each - 1) for session in range(size))))[
                2
            ]
            merged, gigabytes = SampleSet(folder), sum(path.stat().st_size for path in log.iterdir()) / 1e9
            same = "yes" if ids_of(merged) == ids_of(SampleSet(last)) else "NO"
        tokens, saved = merged.summary["tokens"], merged.summary["saved_tokens"]
        print(f"| {size:,} | {gigabytes:.2f} GB | {tokens:,} | {saved:,} | {same} ", end="")
        print(f"| {wall:.0f} s | {cpu:.0f} s | {peak / 1e9:.2f} GB |", flush=True)
        times.append((wall, cpu))
    print_growth(times)


if __name__ == "__main__":
    main()
