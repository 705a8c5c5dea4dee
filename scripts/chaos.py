"""Kill the pipeline at random moments, repeat the command, and check that nothing came of it.

    .venv/bin/python -m scripts.chaos [--kills 30] [--seed 0]

It runs the real command on a tiny random model. Each run's answers are compared with an uninterrupted run's.
Its draft is compared with one trained without interruption from the same shards, since a prefill of a stored
answer rounds differently from its generation.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

from eagle3pipe.children import Mark
from eagle3pipe.engine.registry import registered
from eagle3pipe.pipeline.status import run_status
from eagle3pipe.stage_names import STAGES
from eagle3pipe.store.record import RunRecord
from flows.server import find_or_start, stop_local
from tests import tiny
from tests.flows.commands import Command
from tests.pipeline.runs import Job, wait_for


def stages(job: Job) -> dict[str, str]:
    """As recorded: asking `status` would take the folder's lock for a moment."""
    if not (job.folder / "run.json").exists():
        return {}
    return {name: stage.status for name, stage in RunRecord.load(job.folder).stages.items()}


def start(job: Job) -> Command:
    return Command(job, env=os.environ | Mark("chaos", str(job.folder)).env)


def kill_during(job: Job, stage: str, delay: float) -> str | None:
    """Returns the stage that the kill met, or None if the run had ended by then."""
    with start(job) as command:

        def reached() -> bool:
            ours = stages(job) and f"pid {command.process.pid} " in RunRecord.load(job.folder).holder
            return bool(ours) and (stage == "preflight" or stages(job)[stage] in ("running", "done"))

        command.until(reached)
        time.sleep(delay)
        if command.process.poll() is not None:
            command.ends_with(0)
            return None
        os.killpg(command.process.pid, signal.SIGKILL)
        assert "Traceback" not in command.output and "failed" not in command.output, command.output
    return next((name for name, status in stages(job).items() if status != "done"), "the end")


def finish(job: Job) -> bytes:
    """Run to the end, check the folder, and return the draft's weights."""
    with start(job) as command:
        assert "failed" not in command.ends_with(0), command.output
    job.assert_each_sample_is_stored_once()
    job.assert_each_sample_was_trained_on_once_an_epoch()
    assert run_status(job.folder)["engine_loads"] == 1
    wait_for(lambda: not Mark("chaos", str(job.folder)).processes(), seconds=10)
    assert not registered() and not list(job.folder.rglob("*.partial"))
    return (job.folder / "draft/model.safetensors").read_bytes()


def tokens(job: Job) -> list[list[int]]:
    splits = job.artifacts().training, job.artifacts().evaluation
    return [each.input_ids.tolist() for split in splits for each in split.store.sequences(split.ids)]


def chaos(root: Path, kills: int, rng: random.Random) -> tuple[Counter[str], int]:
    """Returns the kills that each stage met, and the number of runs that they were spread over."""
    model, data = tiny.save_llama(root / "model"), tiny.save_conversations(root / "chats.jsonl", 200)
    overrides = [
        f"model.path={model}",
        f"data.path={data}",
        "engine.concurrency=1",
        "train.checkpoint_every=5",
    ]
    calm = Job(root / "uninterrupted", *overrides)
    finish(calm)
    seconds = {name: stage.seconds for name, stage in RunRecord.load(calm.folder).stages.items()}
    aims = [*STAGES, "extract", "train"] * kills  # the long stages get a double share
    aims, met, runs = sorted(aims[:kills], key=STAGES.index), Counter[str](), 0
    while aims:
        runs += 1
        job = Job(root / f"run-{runs}", *overrides)
        while ahead := [aim for aim in aims if aim == "preflight" or stages(job).get(aim) != "done"]:
            if (stage := kill_during(job, ahead[0], rng.uniform(0, seconds[ahead[0]]))) is None:
                break
            aims.remove(ahead[0])
            met[stage] += 1
        draft = finish(job)
        assert tokens(job) == tokens(calm), f"the answers in {job.folder} differ from the uninterrupted run's"
        assert draft == finish(job.but("redo=train")), f"the kills changed the draft in {job.folder}"
    return met, runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="eagle3pipe-chaos-"))
    print(f"The runs and their output are in {root}.", flush=True)
    os.environ["EAGLE3PIPE_HOME"] = str(root / "home")
    try:
        find_or_start().wait()
        with (root / "all-output.txt").open("w") as output, redirect_stdout(output):
            met, runs = chaos(root, options.kills, random.Random(options.seed))
    finally:
        for engine in registered():
            engine.stop()
        stop_local()
    where = ", ".join(f"{count} in {name}" for name, count in met.items())
    print(f"{met.total()} kills in {runs} runs: {where}.")
    print(
        "In each run every sample was stored once and trained on once an epoch, the model was loaded once, "
        "no traceback was shown, no process or partial file was left, and the draft is bit-identical "
        "to one trained without interruption."
    )


if __name__ == "__main__":
    main()
