"""What `+recipe=finetune` gains on new prompts and forgets on old ones, and how its variants compare.

    python -m scripts.benchmarks.finetune WORK_DIR --model FOLDER --alpaca alpaca.json \\
        --gsm8k-train train.jsonl --gsm8k-test test.jsonl --jobs 8

For each seed, a start is trained on Alpaca prompts. It is fine-tuned on GSM8K prompts, and another draft is
trained from nothing on them. All are the pipeline's own trainings with SmolLM2's preset, without preflight
and Prefect. Their drafts have the whole vocabulary, as a fine-tune keeps that of its start.

The trainings choose their checkpoints on held-out rows of their own data. Choose among variants by the same
prompts, in the "choice" columns: the "test" prompts decide nothing. Repeat the command to resume it.
"""

import argparse
import json
import os
import random
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from statistics import mean
from typing import Any

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.system.files import read_if_whole, write_json
from flows.config import load_settings
from scripts.benchmarks.smollm2_runs import (
    copy_run,
    log_to,
    measure,
    overrides_for,
    parser_for,
    run_pipeline,
    say,
    seconds_so_far,
    stop_engines,
    train,
    warm_up,
    worker_pool,
)

START, RECIPE, NOTHING = "start", "recipe", "from nothing"
SETS = ("GSM8K test", "Alpaca test", "GSM8K choice", "Alpaca choice")
GAIN, LOSS = 0.25, 0.05  # the least on GSM8K and the most on Alpaca, as shares of the start's figure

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


def train_and_measure(folder: Path, overrides: list[str], work: Path) -> dict[str, float]:
    train(folder, overrides)
    return measure(folder, work, SETS)


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, options.work
        self.out = options.out or self.work / "results.json"
        self.results: Results = (read_if_whole(self.out) or {}).get("accepted", {})
        answers = f"data.max_new_tokens={options.new_tokens}"
        common = overrides_for(options, answers, "draft.vocab_size=null", "engine.concurrency=192")
        self.alpaca = [*common, f"data.path={self.work / 'data/alpaca.jsonl'}"]
        self.gsm8k = [*common, f"data.path={self.work / 'data/gsm8k.jsonl'}"]
        self.recipe = [*self.gsm8k, "+recipe=finetune", *options.recipe_set]
        width = json.loads((options.model / "config.json").read_text())["hidden_size"]
        usual = usual_variants(load_settings(self.recipe).train.peak_lr(width)) * options.usual_variants
        self.variants = {" ".join(each): each for each in [*options.variant, *usual]}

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
        say(f"{what}: {len(at.training_split.ids)} training samples, {len(at.evaluation_split.ids)} held out")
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
        tests = self.extract("With the test prompts", [*mixed, *final]).evaluation_split
        prompts: dict[str, Any] = {
            "store": tests.store.folder.name,
            "Alpaca choice": list(alpaca.evaluation_split.usable_ids()),
            "GSM8K choice": list(gsm8k.evaluation_split.usable_ids()),
        }
        for each in tests.usable_ids():
            prompts.setdefault(f"{Path(tests.samples.get(each).source).stem} test", []).append(each)
        write_json(self.work / "prompts.json", prompts)

    def run(self) -> None:
        options, seeds = self.options, self.options.seeds
        self.write_data()
        log_to(self.work / "benchmark.log")
        os.environ["EAGLE3PIPE_HOME"] = str(self.work / "home")
        with worker_pool(options.jobs) as workers:
            warm_up(workers, options.jobs)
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
            return workers.submit(measure, folder, self.work, SETS).result()
        if name in self.variants and seconds_so_far() > self.options.deadline:
            raise TimeoutError("it was not begun before --deadline")
        copy_run(self.work / "states", folder)
        overrides = [*overrides, f"train.seed={seed}"]
        return workers.submit(train_and_measure, folder, overrides, self.work).result()

    def note(self, name: str, seed: int, done: Future[dict[str, float]]) -> None:
        if error := done.exception():
            say(f"{name}, seed {seed}, has no result: {type(error).__name__}: {error}")
            return
        self.results.setdefault(name, {})[str(seed)] = accepted = done.result()
        write_json(self.out, {"accepted": self.results})
        say(f"{name}, seed {seed}: " + ", ".join(f"{key} {accepted[key]:.3f}" for key in SETS))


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
    parser = parser_for(__doc__, test_prompts=150)
    parser.add_argument("--alpaca-prompts", type=int, default=850, help="of which a tenth is held out")
    parser.add_argument("--gsm8k-prompts", type=int, default=600, help="the same")
    parser.add_argument("--new-tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument(
        "--deadline", type=float, default=float("inf"), help="seconds; no variant begins later"
    )
    parser.add_argument("--out", type=Path, help="the results as JSON; default: results.json in WORK_DIR")
    parser.add_argument("--usual-variants", action="store_true", help="of rate, optimizer, positions and mix")
    settings: dict[str, Any] = {"nargs": "+", "default": [], "metavar": "NAME=VALUE"}
    parser.add_argument("--variant", action="append", help="of the recipe; may be repeated", **settings)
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
