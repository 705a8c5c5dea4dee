"""What the benchmarks share that train many SmolLM2 drafts side by side, on Alpaca and GSM8K prompts."""

import argparse
import logging
import multiprocessing
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from eagle3pipe.engine.registry import registered
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.run import Run
from eagle3pipe.store.record import hold
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.errors import StageFailure
from eagle3pipe.system.files import read_json
from flows.config import load_settings

DRAFT_TOKENS = 3
_BEGAN = time.monotonic()


def parser_for(description: str | None, test_prompts: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "work",
        type=lambda path: Path(path).absolute(),
        help="for the run folders; other sizes or settings need another",
    )
    parser.add_argument("--model", type=Path, required=True, help="SmolLM2-135M-Instruct's folder")
    parser.add_argument("--alpaca", type=Path, required=True, help="a JSON list")
    parser.add_argument("--gsm8k-train", type=Path, required=True, help="JSON lines")
    parser.add_argument("--gsm8k-test", type=Path, required=True, help="JSON lines")
    parser.add_argument("--test-prompts", type=int, default=test_prompts, help="of each dataset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="for every run")
    return parser


def overrides_for(options: argparse.Namespace, *own: str) -> list[str]:
    """`--set` comes last, so that it wins."""
    return [
        "+model=smollm2_135m",
        f"model.path={options.model}",
        f"engine.handover_dir={options.work / 'handover'}",
        "wandb.mode=disabled",
        *own,
        *options.set,
    ]


def seconds_so_far() -> float:
    return time.monotonic() - _BEGAN


def say(text: str) -> None:
    print(f"[{seconds_so_far():4.0f} s] {text}", flush=True)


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


def _import_libraries() -> None:
    import speculators.models.eagle3  # noqa: F401


def worker_pool(jobs: int) -> ProcessPoolExecutor:
    os.environ["OMP_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))


def warm_up(workers: ProcessPoolExecutor, jobs: int) -> None:
    """The workers import what training needs while the states are extracted."""
    for _ in range(jobs):
        workers.submit(_import_libraries)


def train(folder: Path, overrides: list[str]) -> None:
    """In a worker."""
    os.environ["EAGLE3PIPE_HOME"] = str(folder / "home")
    log_to(folder / "benchmark.log")
    try:
        run_pipeline(folder, [*overrides, "until=export"])
    finally:
        stop_engines()  # there is one only if the overrides ask for other states


def measure(folder: Path, work: Path, sets: Sequence[str]) -> dict[str, float]:
    """In a worker: the evaluate stage's replay, without a new process for each set of prompts."""
    import torch

    from eagle3pipe.drafts.eagle3.draft import Draft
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


def stop_engines() -> None:
    for engine in registered():
        engine.stop()
