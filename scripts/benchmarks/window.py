"""What a draft that was trained on short samples keeps behind a long context, for each `draft.window`.

    python -m scripts.benchmarks.window WORK_DIR --model FOLDER --alpaca alpaca.json \\
        --gsm8k-train train.jsonl --gsm8k-test test.jsonl --jobs 8

Drafts are trained with SmolLM2's preset on Alpaca and GSM8K prompts. Each is measured on other prompts of
both: alone, behind a long system prompt, and with that text at the start of the user's own turn. The text is
made of Alpaca's answers, which nothing trains on. The target answers each version anew.

Repeat the command to resume it.
"""

import argparse
import json
import os
import random
from concurrent.futures import as_completed
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

from eagle3pipe.drafts.eagle3.llama import window_in
from eagle3pipe.drafts.eagle3.window import share_beyond
from eagle3pipe.system.files import read_if_whole, read_json, write_json
from scripts.benchmarks.smollm2_runs import (
    copy_run,
    log_to,
    measure,
    overrides_for,
    parser_for,
    run_pipeline,
    say,
    stop_engines,
    train,
    warm_up,
    worker_pool,
)

SETS = ALONE, SYSTEM, USER = "alone", "system", "user"
ANSWER = 256  # tokens of a test answer, at most


def write_data(options: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    tokenizer, chance = AutoTokenizer.from_pretrained(options.model), random.Random(0)
    alpaca, tests = json.loads(options.alpaca.read_text()), options.test_prompts
    asked = list(dict.fromkeys(f"{row['instruction']}\n\n{row['input']}".strip() for row in alpaca))
    chance.shuffle(asked)
    gsm8k_train, gsm8k_test = (
        [json.loads(line)["question"] for line in path.read_text().splitlines()]
        for path in (options.gsm8k_train, options.gsm8k_test)
    )
    trained, tested = asked[tests:], [*asked[:tests], *gsm8k_test[:tests]]
    texts = [row["output"] for row in alpaca if not any(row["instruction"] in each for each in tested)]

    def context() -> str:
        ids: list[int] = []
        for text in chance.sample(texts, len(texts)):
            ids += tokenizer.encode(f"{text}\n\n")
            if len(ids) >= options.context:
                break
        return str(tokenizer.decode(ids[: options.context]))

    pairs = [(context(), prompt) for prompt in tested]
    files = {
        "train": [{"prompt": each} for each in [*trained, *gsm8k_train[: len(trained)]]],
        f"test/{ALONE}": [{"prompt": prompt} for prompt in tested],
        f"test/{SYSTEM}": [{"system": text, "prompt": prompt} for text, prompt in pairs],
        f"test/{USER}": [{"prompt": f"{text}\n\n{prompt}"} for text, prompt in pairs],
    }
    for name, rows in files.items():
        path = options.work / "data" / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def common(options: argparse.Namespace) -> list[str]:
    data = f"data.path={options.work / 'data/train.jsonl'}"
    return overrides_for(
        options, data, "draft.vocab_size=8192", "train.batch_tokens=2048", "engine.concurrency=256"
    )


def for_tests(options: argparse.Namespace, prompts: str, most: int) -> list[str]:
    lengths = [f"data.max_length={options.context + 768}", f"data.max_new_tokens={ANSWER}"]
    chosen = [f"evaluate.path={options.work / 'data' / prompts}", f"evaluate.max_samples={most}"]
    return [*common(options), "engine.concurrency=96", "data.max_samples=2", *lengths, *chosen]


def extract(folder: Path, overrides: list[str]) -> dict[str, Any]:
    """In a worker. The training samples' lengths, and the evaluation prompts by their file."""
    os.environ["EAGLE3PIPE_HOME"] = f"{folder}-home"
    log_to(folder.with_suffix(".log"))
    try:
        at = run_pipeline(folder, [*overrides, "until=extract"])
    finally:
        stop_engines()
    lengths, tests = at.training_split.index.ledger().sequences["length"].tolist(), at.evaluation_split
    found: dict[str, Any] = {"store": tests.store.folder.name, "lengths": lengths}
    for each in tests.usable_ids():
        found.setdefault(Path(tests.samples.get(each).source).stem, []).append(each)
    return found


def train_and_measure(folder: Path, overrides: list[str], work: Path) -> dict[str, float]:
    train(folder, overrides)
    window = window_in(json.loads((folder / "draft/config.json").read_text())["transformer_layer_config"])
    return measure(folder, work, SETS) | {"window": window or 0}


def run(options: argparse.Namespace) -> dict[str, Any]:
    work = options.work
    results = read_if_whole(work / "results.json") or {}

    with worker_pool(options.jobs) as workers:
        short = {new: [*common(options), f"data.max_new_tokens={new}"] for new in options.new_tokens}
        tests = workers.submit(extract, work / "states", for_tests(options, "test", 10**6))
        states = {new: workers.submit(extract, work / f"states-{new}", short[new]) for new in short}
        warm_up(workers, options.jobs)
        lengths = {new: each.result()["lengths"] for new, each in states.items()}
        for new, each in lengths.items():
            say(
                f"Answers of up to {new}: {len(each)} samples, median {median(each):.0f}, longest {max(each)}"
            )
        write_json(work / "prompts.json", tests.result())
        say("The test prompts are extracted.")
        running = {}
        for seed, new, window in product(options.seeds, short, options.windows):
            if (name := f"{new}-{window}-{seed}") not in results:
                copy_run(work / f"states-{new}", work / "runs" / name)
                overrides = [*short[new], f"draft.window={window}", f"train.seed={seed}"]
                running[workers.submit(train_and_measure, work / "runs" / name, overrides, work)] = name, new
        for done in as_completed(running):
            (name, new), found = running[done], done.result()
            beyond = found["window"] and share_beyond(lengths[new], int(found["window"]))
            results[name] = found | {"beyond": beyond}
            write_json(work / "results.json", results)
            say(f"{name}: " + ", ".join(f"{key} {found[key]:.3f}" for key in SETS))
    return results


def table(options: argparse.Namespace, results: dict[str, Any]) -> str:
    """Accepted tokens per draft for each seed, and the share of their mean that a context leaves.

    "beyond" is the share of the training tokens that lie beyond the window.
    """
    lines = [f"| answers of up to | window | beyond | {' | '.join(SETS)} |", "| --- " * (len(SETS) + 3) + "|"]
    for new, window in product(options.new_tokens, options.windows):
        seeds = [results[f"{new}-{window}-{seed}"] for seed in options.seeds]
        cells = [str(new), f"auto: {seeds[0]['window']}" if window == "auto" else window]
        cells.append(f"{seeds[0]['beyond']:.0%}")
        for key in SETS:
            kept = mean(each[key] for each in seeds) / (mean(each[ALONE] for each in seeds) or 1)
            cells.append(", ".join(f"{each[key]:.3f}" for each in seeds) + f" ({kept:.0%})" * (key != ALONE))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def serve(options: argparse.Namespace) -> str:
    """The first draft of the table, behind the system prompts."""
    work, name = options.work, f"{options.new_tokens[0]}-{options.windows[0]}-{options.seeds[0]}"
    os.environ["EAGLE3PIPE_HOME"] = str(work / "states-home")
    log_to(work / "states.log")
    overrides = [*for_tests(options, f"test/{SYSTEM}.jsonl", options.serve), "evaluate.serve=true"]
    try:
        run_pipeline(
            work / "states", [*overrides, "engine.concurrency=16"], [str(work / "runs" / name / "draft")]
        )
    finally:
        stop_engines()
    figures = read_json(work / "states/evaluation.json")
    served = figures["served"]
    return (
        f"{name} in vLLM: acceptance length {served['acceptance_length']:.3f}, replayed "
        f"{figures['acceptance_length']:.3f}; {served['agreement']}"
    )


def main() -> None:
    parser = parser_for(__doc__, test_prompts=100)
    parser.add_argument("--context", type=int, default=4000, help="tokens before a test prompt")
    parser.add_argument("--new-tokens", type=int, nargs="+", default=[384], help="most in a training answer")
    parser.add_argument("--windows", nargs="+", default=["auto", "null"], help="values of draft.window")
    parser.add_argument(
        "--serve", type=int, default=0, metavar="PROMPTS", help="check the first draft in vLLM"
    )
    options = parser.parse_args()
    write_data(options)
    print(f"\n{table(options, run(options))}\n", flush=True)
    if options.serve:
        print(serve(options))


if __name__ == "__main__":
    main()
