"""What `+recipe=finetune` gains on new prompts and forgets on old ones, and how its variants compare.

    python -m scripts.benchmark_finetune WORK_DIR --model FOLDER --alpaca alpaca.json \\
        --gsm8k-train train.jsonl --gsm8k-test test.jsonl --jobs 8

For each seed, a start is trained on Alpaca prompts. It is fine-tuned on GSM8K prompts, and another draft is
trained from nothing on them. All are the pipeline's own trainings with SmolLM2's preset, without preflight
and Prefect. Their drafts have the whole vocabulary, as a fine-tune keeps that of its start.

The trainings choose their checkpoints on held-out rows of their own data. Choose among variants by the same
prompts, in the "choice" columns: the "test" prompts decide nothing. Repeat the command to resume it.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from statistics import mean
from typing import Any

from eagle3pipe.engine.registry import registered
from eagle3pipe.errors import StageFailure
from eagle3pipe.files import read_if_whole, read_json, write_json
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.run import Run
from eagle3pipe.store.record import hold
from eagle3pipe.store.shards import ShardStore
from flows.config import load_settings

START, RECIPE, NOTHING = "start", "recipe", "from nothing"
SETS = ("GSM8K test", "Alpaca test", "GSM8K choice", "Alpaca choice")
GAIN, LOSS = 0.25, 0.05  # the least on GSM8K and the most on Alpaca, as shares of the start's figure
DRAFT_TOKENS = 3

Results = dict[str, dict[str, dict[str, float]]]  # accepted tokens per draft, by draft, seed and set


def usual_variants(lr: float) -> list[list[str]]:
    """Around the recipe's learning rate. Those that a deadline should spare come first."""
    return [
        ["train.optimizer=adamw", f"train.lr={lr:.2g}"],
        ["train.optimizer=adamw", f"train.lr={lr / 3:.2g}"],
        ["data.general_share=0"],
        ["data.general_share=0.35"],
        [f"train.lr={lr * 2:.2g}"],
        [f"train.lr={lr / 2:.2g}"],
        ["train.ttt_steps=3"],
    ]


def run_pipeline(folder: Path, overrides: Sequence[str], named: Sequence[str] = ()) -> Artifacts:
    with hold(folder) as record:
        run = Run(load_settings([*overrides, f"run.dir={folder}"]), record, named)
        for name in run.stage_names[1:]:
            try:
                run.run_stage(name)
            except StageFailure as failure:  # the flow would retry it too
                print(f"{folder.name}: {name} is tried once more: {failure}", flush=True)
                run.run_stage(name)
        return run.artifacts


def log_to(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(filename=path, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("eagle3pipe").setLevel(logging.INFO)


def copy_run(source: Path, destination: Path) -> None:
    """Shards are linked, so every training has a run folder of its own and no prompt is extracted twice."""

    def copy(old: str, new: str) -> None:
        (os.link if old.endswith(".safetensors") else shutil.copy2)(old, new)

    if not destination.exists():
        partial = destination.with_name(f"{destination.name}.copying")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(source, partial, copy_function=copy)
        partial.rename(destination)


def import_libraries() -> None:
    """In each worker, while the states are extracted."""
    import speculators.models.eagle3  # noqa: F401


def train(folder: Path, overrides: list[str]) -> None:
    """In a worker."""
    os.environ["EAGLE3PIPE_HOME"] = str(folder / "home")
    log_to(folder / "benchmark.log")
    try:
        run_pipeline(folder, [*overrides, "until=export"])
    finally:
        stop_engines()  # there is one only if the overrides ask for other states


def measure(folder: Path, work: Path, sets: Sequence[str] = SETS) -> dict[str, float]:
    """In a worker: the evaluate stage's replay, without a new process for each set of prompts."""
    import torch

    from eagle3pipe.drafts.stored import Draft
    from eagle3pipe.evaluation.figures import summarise
    from eagle3pipe.evaluation.replay import replay_sequence

    prompts, draft = read_json(work / "prompts.json"), Draft.load(folder / "draft")
    draft.model.cuda() if torch.cuda.is_available() else draft.model.float()
    store, accepted = ShardStore.open(work / "states" / "shards" / prompts["store"]), {}
    for name in sets:
        sequences = store.sequences(prompts[name])
        answers = [answer for each in sequences for answer in replay_sequence(draft, each, DRAFT_TOKENS)]
        accepted[name] = summarise(answers, DRAFT_TOKENS)["acceptance_length"] - 1
    return accepted


def train_and_measure(folder: Path, overrides: list[str], work: Path) -> dict[str, float]:
    train(folder, overrides)
    return measure(folder, work)


def stop_engines() -> None:
    for engine in registered():
        engine.stop()


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work, self.began = options, options.work.absolute(), time.monotonic()
        self.out = options.out or self.work / "results.json"
        self.results: Results = (read_if_whole(self.out) or {}).get("accepted", {})
        self.common = [
            "+model=smollm2_135m",
            f"model.path={options.model}",
            f"data.max_new_tokens={options.new_tokens}",
            "draft.vocab_size=null",
            "engine.concurrency=192",
            f"engine.handover_dir={self.work / 'handover'}",
            "wandb.mode=disabled",
            *options.set,
        ]
        self.alpaca = [*self.common, f"data.path={self.work / 'data/alpaca.jsonl'}"]
        self.gsm8k = [*self.common, f"data.path={self.work / 'data/gsm8k.jsonl'}"]
        self.recipe = [*self.gsm8k, "+recipe=finetune", *options.recipe_set]
        width = json.loads((options.model / "config.json").read_text())["hidden_size"]
        usual = usual_variants(load_settings(self.recipe).train.peak_lr(width)) * options.usual_variants
        self.variants = {" ".join(each): each for each in [*options.variant, *usual]}

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.began:4.0f} s] {text}", flush=True)

    def folder(self, name: str, seed: int) -> Path:
        return self.work / "runs" / f"{name.replace(' ', '_').replace('/', '_')}-{seed}"

    def write_data(self) -> None:
        options, tests = self.options, self.options.test_prompts
        alpaca = json.loads(options.alpaca.read_text())
        alpaca = list({(row["instruction"], row["input"]): json.dumps(row) for row in alpaca}.values())
        random.Random(0).shuffle(alpaca)
        for name, rows in {
            "alpaca": alpaca[tests:][: options.alpaca_prompts],
            "gsm8k": options.gsm8k_train.read_text().splitlines()[: options.gsm8k_prompts],
            "final/Alpaca": alpaca[:tests],
            "final/GSM8K": options.gsm8k_test.read_text().splitlines()[:tests],
        }.items():
            path = self.work / "data" / f"{name}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{row}\n" for row in rows))

    def extract(self, what: str, overrides: list[str]) -> Artifacts:
        at = run_pipeline(self.work / "states", [*overrides, "engine.keep=true", "until=extract"])
        self.say(f"{what}: {len(at.training.ids)} training samples, {len(at.evaluation.ids)} held out")
        return at

    def extract_the_rest(self, alpaca: Artifacts) -> None:
        """A smaller share's general prompts are among a larger one's."""
        every = [[*self.recipe, *each] for each in [[], *self.variants.values()]]
        most = max(load_settings(each).data.general_share for each in every)
        data = load_settings(self.recipe).data
        mixed = [
            *self.gsm8k,
            f"data.general_share={most}",
            f"data.general_path={data.general_path or 'null'}",
        ]
        gsm8k = self.extract("GSM8K and general prompts", mixed)
        final = [f"evaluate.path={self.work / 'data/final'}", f"evaluate.max_samples={10**6}"]
        tests = self.extract("With the test prompts", [*mixed, *final]).evaluation
        prompts: dict[str, Any] = {
            "store": tests.store.folder.name,
            "Alpaca choice": list(alpaca.evaluation.usable_ids()),
            "GSM8K choice": list(gsm8k.evaluation.usable_ids()),
        }
        for each in tests.usable_ids():
            prompts.setdefault(f"{Path(tests.samples.get(each).source).stem} test", []).append(each)
        write_json(self.work / "prompts.json", prompts)

    def run(self) -> None:
        options, seeds = self.options, self.options.seeds
        self.write_data()
        log_to(self.work / "benchmark.log")
        os.environ["EAGLE3PIPE_HOME"] = str(self.work / "home")
        os.environ["OMP_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as workers:
            for _ in range(options.jobs):
                workers.submit(import_libraries)
            try:
                alpaca, starts = self.extract("Alpaca", self.alpaca), {}
                for seed in seeds:
                    copy_run(self.work / "states", self.folder(START, seed))
                    overrides = [*self.alpaca, *options.start_set, f"train.seed={seed}"]
                    starts[seed] = workers.submit(train, self.folder(START, seed), overrides)
                self.extract_the_rest(alpaca)
            finally:
                stop_engines()
            jobs = [(name, seed) for name in (NOTHING, RECIPE, START) for seed in seeds]
            jobs += [(name, seed) for name in self.variants for seed in seeds]
            with ThreadPoolExecutor(options.jobs) as turns:  # a job may wait for its start
                running = {
                    turns.submit(self.job, name, seed, starts[seed], workers): (name, seed)
                    for name, seed in jobs
                    if str(seed) not in self.results.get(name, {})
                }
                while running:
                    for done in wait(running, return_when=FIRST_COMPLETED).done:
                        self.note(*running.pop(done), done)

    def job(
        self, name: str, seed: int, start: Future[None], workers: ProcessPoolExecutor
    ) -> dict[str, float]:
        folder, overrides = self.folder(name, seed), self.gsm8k
        if name != NOTHING:
            start.result()
            origin = f"train.init_from={(self.folder(START, seed) / 'draft').resolve()}"
            overrides = [*self.recipe, origin, *self.variants.get(name, [])]
        if name == START:
            return workers.submit(measure, folder, self.work).result()
        if name in self.variants and time.monotonic() - self.began > self.options.deadline:
            raise TimeoutError("it was not begun before --deadline")
        copy_run(self.work / "states", folder)
        overrides = [*overrides, f"train.seed={seed}"]
        return workers.submit(train_and_measure, folder, overrides, self.work).result()

    def note(self, name: str, seed: int, done: Future[dict[str, float]]) -> None:
        if error := done.exception():
            self.say(f"{name}, seed {seed}, has no result: {type(error).__name__}: {error}")
            return
        self.results.setdefault(name, {})[str(seed)] = accepted = done.result()
        write_json(self.out, {"accepted": self.results})
        self.say(f"{name}, seed {seed}: " + ", ".join(f"{key} {accepted[key]:.3f}" for key in SETS))


def table(results: Results) -> str:
    """Accepted tokens per draft for each seed, and how far their mean is from the same seeds' starts'."""
    lines = [f"| draft | {' | '.join(SETS)} |", "| --- " * (len(SETS) + 1) + "|"]
    for name in dict.fromkeys([START, NOTHING, RECIPE, *sorted(results)]):
        seeds, cells = sorted(results.get(name, {}).keys() & results.get(START, {}).keys()), [name]
        for key in SETS if seeds else ():
            own, start = ([results[each][seed][key] for seed in seeds] for each in (name, START))
            change = f" ({mean(own) / mean(start) - 1:+.1%})" if name != START and mean(start) else ""
            cells.append(", ".join(f"{value:.3f}" for value in own) + change)
        lines += [f"| {' | '.join(cells)} |"] if seeds else []
    return "\n".join(lines)


def verdicts(results: Results, name: str) -> str:
    """On the test prompts. Each must hold for every seed."""
    seeds = sorted(set(results[name]).intersection(results.get(START, {}), results.get(NOTHING, {})))
    if not seeds:
        return f"{name}: there is nothing to compare it with."

    def holds(key: str, other: str, factor: float) -> str:
        found = all(results[name][seed][key] > factor * results[other][seed][key] for seed in seeds)
        return "yes" if found else "NO"

    return (
        f"{name} (seeds {', '.join(seeds)}): {GAIN:.0%} over the start: {holds(SETS[0], START, 1 + GAIN)}; "
        f"beats training from nothing: {holds(SETS[0], NOTHING, 1)}; "
        f"Alpaca falls at most {LOSS:.0%}: {holds(SETS[1], START, 1 - LOSS)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, help="for the run folders; other sizes or settings need another")
    parser.add_argument("--model", type=Path, required=True, help="SmolLM2-135M-Instruct's folder")
    parser.add_argument("--alpaca", type=Path, required=True, help="a JSON list")
    parser.add_argument("--gsm8k-train", type=Path, required=True, help="JSON lines")
    parser.add_argument("--gsm8k-test", type=Path, required=True, help="JSON lines")
    parser.add_argument("--alpaca-prompts", type=int, default=850, help="of which a tenth is held out")
    parser.add_argument("--gsm8k-prompts", type=int, default=600, help="the same")
    parser.add_argument("--test-prompts", type=int, default=150, help="of each dataset")
    parser.add_argument("--new-tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--jobs", type=int, default=1, help="trainings side by side")
    parser.add_argument(
        "--deadline", type=float, default=float("inf"), help="seconds; no variant begins later"
    )
    parser.add_argument("--out", type=Path, help="the results as JSON; default: results.json in WORK_DIR")
    parser.add_argument("--usual-variants", action="store_true", help="of rate, optimizer, positions and mix")
    settings: dict[str, Any] = {"nargs": "+", "default": [], "metavar": "NAME=VALUE"}
    parser.add_argument("--variant", action="append", help="of the recipe; may be repeated", **settings)
    parser.add_argument("--set", help="for every run", **settings)
    parser.add_argument("--recipe-set", help="for the recipe and its variants", **settings)
    parser.add_argument("--start-set", help="for the starts", **settings | {"default": ["train.epochs=6"]})
    benchmark = Benchmark(parser.parse_args())
    benchmark.run()
    results = benchmark.results
    print(f"\n{table(results)}\n")
    for name in filter(results.get, [RECIPE, *benchmark.variants]):
        print(verdicts(results, name))


if __name__ == "__main__":
    main()
