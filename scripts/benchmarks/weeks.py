"""Three weeks of one unchanged command: python -m scripts.benchmarks.weeks WORK_DIR --draft DIR …

The log has Alpaca's prompts for two weeks and then GSM8K's. It is rotated each week, and written to
throughout. The second run is killed. Each verdict is held against fresh prompts of the same mix. Last, the
first week's log is deleted, and the run folder and the home folder are searched for its text and tokens.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import threading
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer

from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.pipeline.verdicts import history
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.files import read_json

MONDAY = 1_797_206_400  # 2026-12-14
WEEK = 7 * 86_400
_SECONDS_BETWEEN_ROWS = 8


def eagle3pipe(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "flows.cli", *map(str, arguments)]


def append(log: Path, prompts: list[str], week: int) -> None:
    with log.open("a") as file:
        for prompt in prompts:
            request = {"messages": [{"role": "user", "content": prompt}]}
            file.write(
                json.dumps({"ts": MONDAY + (week + random.random()) * WEEK, "request": request}) + "\n"
            )


def rotate(log: Path) -> None:
    """As logrotate does with delaycompress."""
    previous = log.with_name(f"{log.name}.1")
    if previous.exists():
        log.with_name(f"{log.name}.2.gz").write_bytes(gzip.compress(previous.read_bytes()))
    if log.exists():
        log.replace(previous)


@contextmanager
def writing(log: Path, prompts: list[str], week: int) -> Iterator[None]:
    done = threading.Event()

    def write() -> None:
        while prompts and not done.wait(_SECONDS_BETWEEN_ROWS):
            append(log, [prompts.pop()], week)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join()


def kill_in_training(command: list[str], run: Path) -> None:
    earlier = set(run.glob("checkpoints/*/"))
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            begun = set(run.glob("checkpoints/*/")) - earlier
            if any(any(each.glob("step-*")) for each in begun):
                print(f"=== Killed at step {run_status(run)['step']}", flush=True)
                process.kill()
            time.sleep(1)


def lead(figures: dict) -> str:
    low, high = figures["difference_interval"]
    return f"{figures['difference']:+.3f} ({low:+.3f} to {high:+.3f}) on {figures['samples']}"


def traces(prompts: list[str], others: str, tokenizer: Tokenizer, folders: list[Path]) -> int:
    """Return how many of the prompts have a stretch of their text or tokens in any file of the folders."""
    stretches = []
    for prompt in prompts:
        ids = tokenizer.encode(prompt).ids[1:9]
        text = tokenizer.decode(ids)
        if len(ids) == 8 and text not in others:
            as_json = (json.dumps(ids, separators=(comma, ":"))[1:-1].encode() for comma in (",", ", "))
            stretches.append([text.encode(), array("I", ids).tobytes(), *as_json])
    found = set()
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        content = file.read_bytes()
        found |= {number for number, forms in enumerate(stretches) if any(form in content for form in forms)}
    return len(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=lambda path: Path(path).absolute(), help="a new folder")
    parser.add_argument("--draft", required=True, help="the first week's start, such as the quick start's")
    parser.add_argument("--alpaca", type=Path, required=True, help="a JSON list")
    parser.add_argument("--gsm8k-train", type=Path, required=True, help="JSON lines")
    parser.add_argument("--rows", type=int, default=300, help="in each week")
    parser.add_argument("--test-prompts", type=int, default=90, help="fresh ones, for each week")
    options = parser.parse_args()
    run, home, log = options.work / "run", options.work / "home", options.work / "logs/requests.jsonl"
    log.parent.mkdir(parents=True)
    os.environ["EAGLE3PIPE_HOME"] = str(home)
    random.seed(0)

    alpaca = [
        f"{row['instruction']}\n\n{row['input']}".strip() for row in json.loads(options.alpaca.read_text())
    ]
    alpaca = [prompt for prompt in dict.fromkeys(alpaca) if len(prompt) < 600]
    random.shuffle(alpaca)
    maths = [json.loads(line)["question"] for line in options.gsm8k_train.read_text().splitlines()]
    count = options.test_prompts
    fresh_alpaca, fresh_maths = ([topic.pop() for _ in range(count)] for topic in (alpaca, maths))
    fresh = [fresh_alpaca, fresh_alpaca, fresh_alpaca[count // 3 :] + fresh_maths[: count // 3]]

    settings = "+model=smollm2_135m", "+recipe=finetune"
    command = eagle3pipe("train", *settings, f"run.dir={run}", f"data.path={log.parent}", "data.held_out=0.2")
    command += [f"train.init_from={options.draft}", "train.checkpoint_every=40"]
    table = []
    for week, topic in enumerate([alpaca, alpaca, maths]):
        rotate(log)
        append(log, [topic.pop() for _ in range(options.rows)], week)
        with writing(log, topic, week):
            if week == 1:
                kill_in_training(command, run)
            subprocess.run(command, check=True)
        ours = read_json(run / "evaluation.json")
        folder = RunFolder(RunRecord.load(run))
        old = history(folder)[-1].contest.start
        old = folder.origins[old].source or run / "drafts" / old

        prompts = options.work / f"fresh{week}.jsonl"
        append(prompts, fresh[week], week)
        apart = f"run.dir={options.work / 'fresh'}", f"evaluate.path={prompts}", f"evaluate.baseline={old}"
        subprocess.run(eagle3pipe("evaluate", (run / "draft").resolve(), *settings, *apart), check=True)
        theirs = read_json(options.work / "fresh/evaluation.json")
        for name, figures in (("verdict", ours), ("fresh", theirs)):
            lengths = f"{figures['baseline']['acceptance_length']:.3f} | {figures['acceptance_length']:.3f}"
            table.append(f"| {week + 1} | {name} | {lengths} | {lead(figures['baseline'])} |")
        print("\n".join(table), flush=True)

    first = log.with_name(f"{log.name}.2.gz")
    rows = map(json.loads, gzip.decompress(first.read_bytes()).splitlines())
    deleted = [row["request"]["messages"][0]["content"] for row in rows]
    first.unlink()
    subprocess.run(eagle3pipe("ui", "--stop"), check=True)
    others = "".join(file.read_text() for file in log.parent.iterdir())
    tokenizer = Tokenizer.from_file(str(next(run.glob("target/*/**/tokenizer.json"))))
    before = traces(deleted, others, tokenizer, [run, home])
    subprocess.run(eagle3pipe("clean", run, "--yes"), check=True)
    after = traces(deleted, others, tokenizer, [run, home])
    print("\n".join(table))
    print(
        f"Of the first week's {len(deleted)} prompts, {before} had traces before `clean`, and {after} after."
    )


if __name__ == "__main__":
    main()
