"""Do harm to the real command at seeded random moments, and check that nothing came of it.

    python -m scripts.tools.chaos [--faults 200] [--seed 0] [--workers 2] [OVERRIDES]

It runs on a tiny random model, with the default retries. A run that is killed is started again, as its owner
would; every other fault it must get over by itself. The seed fixes the faults and their delays, while the
machine's timing decides what each of them meets.
"""

import argparse
import logging
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from eagle3pipe.engine.registry import list_engines, registered
from eagle3pipe.stage_names import STAGES
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.system.errors import Damaged
from eagle3pipe.system.files import read_if_whole
from eagle3pipe.system.processes import Mark, Process
from flows.server import find_or_start, stop_local
from tests import tiny
from tests.flows.commands import Command
from tests.pipeline.runs import Job, wait_for

WEIGHTS = {
    "kill the run": 3,
    "terminate the run": 1,
    "power cut": 3,
    "kill a rank": 2,
    "stop a rank": 2,
    "kill the engine": 2,
    "stop the engine": 2,
}
LAYOUTS = {  # the shards of all samples take 8 MB
    "beside the trainer": ["shards.disk_budget=4MB", "shards.placement=together"],
    "no budget, two ranks": ["train.nproc=2"],
    "taking turns": ["shards.disk_budget=6MB", "shards.placement=alternate"],
    "beside two ranks": ["shards.disk_budget=4MB", "shards.placement=together", "train.nproc=2"],
}
SETTINGS = [
    "engine.concurrency=2",
    "evaluate.max_samples=8",
    "train.checkpoint_every=10",
    "timeouts.stall=10",
]
SAMPLES = 400
HANG_SECONDS = 300


class Trial:
    """One run folder, from nothing to a draft."""

    def __init__(self, job: Job, rng: random.Random, counts: Counter[str]) -> None:
        self.job, self.rng, self.counts = job, rng, counts
        self.mark = Mark("chaos", str(job.folder))
        self.emptied: dict[Path, bytes] = {}
        self.short_stages = {"prepare", "fetch", "export", "evaluate"}  # that no fault has met yet
        self.lost_a_record = False
        self.answers: dict[tuple[Path, str], object] = {}
        self.step = 0
        self.start()

    def start(self) -> None:
        self.command = Command(self.job, env=os.environ | self.mark.env)

    def has_finished(self) -> bool:
        """Lost answers or rounds may be refused. Their owner then restores them, as the message says."""
        status, output = self.command.process.poll(), self.command.output
        assert "Traceback" not in output, output
        if status in (None, 0):
            return status == 0
        named = [path for path in self.emptied if status == 2 and f"{path} " in output[-900:]]
        assert named and "Restore that file" in output, output
        for path in named:
            path.write_bytes(self.emptied.pop(path))
            self.counts[f"refused: {kind_of(path, self.job.folder)}"] += 1
        self.start()
        return False

    def until(self, condition):
        """What it gives once that is true, or None if the run finishes first."""
        seen, since = None, 0.0
        while not self.has_finished():
            if found := condition():
                return found
            if (saved := self.saved()) != seen:
                seen, since = saved, time.monotonic()
            assert time.monotonic() - since < HANG_SECONDS, f"It hangs:\n{self.command.output}"
            time.sleep(0.05)
        return None

    def saved(self) -> tuple[int, set[Path]]:
        steps = [read_position(folder).step for folder in self.job.folder.glob("checkpoints/*")]
        return max(steps, default=0), set(self.job.folder.glob("shards/*/*.safetensors"))

    def stage(self) -> str | None:
        record = read_if_whole(self.job.folder / "run.json", newest=2)
        if not record or f"pid {self.command.process.pid} " not in record["holder"]:
            return None
        return next((name for name in STAGES if record["stages"][name]["status"] != "done"), "the end")

    def ranks(self) -> list[Process]:
        found = []
        with suppress(psutil.Error):
            for child in psutil.Process(self.command.process.pid).children(recursive=True):
                line = child.cmdline()
                if "eagle3pipe.training.rank" in line and "torch.distributed.run" not in line:
                    found.append(Process.of(child.pid))
        return found

    def strike(self, fault: str) -> bool:
        """Returns False if the run has finished, or no longer has what the fault is aimed at."""
        rng, before = self.rng, self.saved()
        retries = re.findall(r"Retry (\d) of", self.command.output)
        # Faults in a row that leave no time to save anything rightly end a run.
        at_work = rng.random() < 0.6 or retries[-1:] in (["2"], ["3"])
        if not self.until(self.stage):
            return False
        wait = rng.uniform(0, 1 if at_work else 4)
        if at_work:
            self.until(lambda: self.saved() != before or self.stage() in self.short_stages)
        due = time.monotonic() + wait
        if not self.until(lambda: time.monotonic() > due or self.stage() in self.short_stages):
            return False
        stage = self.stage()
        if fault.endswith(("rank", "engine")):
            victims = self.ranks() if "rank" in fault else [each.server for each in list_engines()]
            if not victims:
                time.sleep(0.05)
                return False
            victim = rng.choice(victims)
            victim.signal(signal.SIGSTOP if fault.startswith("stop") else signal.SIGKILL)
            self.until(lambda: not victim.alive)
            time.sleep(1)  # for the line about the retry
        elif not self.end_the_run(fault):
            return False
        self.counts[f"fault: {fault}"] += 1
        self.counts[f"stage: {stage}"] += 1
        self.short_stages.discard(stage)
        return True

    def end_the_run(self, fault: str) -> bool:
        process = self.command.process
        process.send_signal(signal.SIGTERM if fault == "terminate the run" else signal.SIGKILL)
        if process.wait(HANG_SECONDS) in (0, 2):
            return False
        assert process.returncode in (-9, -15, 143) and "Traceback" not in self.command.output, (
            self.command.output
        )
        if fault == "power cut":
            while processes := self.mark.processes():
                for each in processes:
                    each.signal(signal.SIGKILL)
        self.check_nothing_is_lost()
        if fault == "power cut":
            self.empty_files()
        self.start()
        return True

    def empty_files(self) -> None:
        """Each kind of file is as likely. metrics.jsonl is spared, since the checks go by it."""
        kinds = defaultdict(list)
        for root in (self.job.folder, Path(os.environ["EAGLE3PIPE_HOME"]) / "engines"):
            for path in sorted(root.rglob("*")):
                spared = (
                    path.suffix in (".jsonl", ".log", ".html")
                    or ".partial" in str(path)
                    or "-journal" in path.name
                )
                if path.is_file() and path.stat().st_size and not spared:
                    kinds[kind_of(path, root)].append(path)
        favoured = [kind for kind in kinds if re.search("answers|round-N.json|shard-N.json", kind)]
        drawn = self.rng.sample(sorted(kinds), min(2, len(kinds))) + self.rng.sample(
            favoured, min(1, len(favoured))
        )
        for kind in dict.fromkeys(drawn):
            path = self.rng.choice(kinds[kind])
            self.emptied[path] = path.read_bytes()
            path.write_bytes(b"")
            self.counts[f"emptied: {kind}"] += 1
            self.lost_a_record |= kind.endswith("shard-N.json")
            if "step-" in kind:  # training goes back to the checkpoint before
                self.step = 0
            if "answers" in kind:  # those of the shard that was being written are in no other file
                records = map(read_if_whole, self.job.folder.glob("shards/*/shard-*.json"))
                recorded = {each for record in records if record for each in record["sample_ids"]}
                self.answers = {key: answer for key, answer in self.answers.items() if key[1] in recorded}

    def check_nothing_is_lost(self) -> None:
        step = self.saved()[0]
        assert step >= self.step, f"Training went back from step {self.step} to {step}."
        self.step = step
        for path in self.job.folder.glob("answers/*.sqlite"):
            with suppress(Damaged):  # the run may not have come to mending it yet
                answers = Answers(path)
                now = {(path, each): answers.get(each).sequences for each in answers.ids()}
                if not path.with_suffix(".damaged").exists():
                    assert all(
                        now.get(key) == each for key, each in self.answers.items() if key[0] == path
                    ), path
                    self.answers |= now

    def finish(self) -> None:
        self.until(lambda: False)
        self.check_nothing_is_lost()
        at = self.job.artifacts()
        for split in (at.training_split, at.evaluation_split):
            stored = Counter(each for shard in split.store.shards() for each in shard.sample_ids)
            assert set(stored.values()) == {1} and not split.set_aside()
            # Nothing is left of a retired shard whose record was emptied, and a later epoch may not need it.
            assert len(stored) == len(split.ids) or (self.lost_a_record and at.rules.budget)
        self.job.assert_each_sample_was_trained_on_once_an_epoch()
        wait_for(lambda: not self.mark.processes(), seconds=20)
        assert not list_engines() and not list(self.job.folder.rglob("*.partial"))
        assert (self.job.folder / "evaluation.json").exists()

    def check_the_draft(self) -> None:
        """Without a budget, it must be what an undisturbed training on the same shards gives."""
        weights = self.job.folder / "draft/model.safetensors"
        disturbed = weights.read_bytes()
        Command(self.job, "redo=train", env=os.environ | self.mark.env).ends_with(0)
        assert weights.read_bytes() == disturbed, "The faults have changed the draft."


def is_shard(path: Path) -> bool:
    """One that is prefilled again has states that round differently."""
    return path.match("shard-*.safetensors")


def kind_of(path: Path, root: Path) -> str:
    return re.sub(r"\d{6,}", "N", re.sub(r"[0-9a-f]{16}", "ID", str(path.relative_to(root))))


def work(root: Path, worker: int, faults: int, seed: int, overrides: list[str]) -> Counter[str]:
    os.environ["EAGLE3PIPE_HOME"] = str(root / f"home-{worker}")
    rng, counts, number = random.Random(f"{seed} {worker}"), Counter[str](), 0
    due = rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)
    while due:
        layout = list(LAYOUTS)[(2 * number + worker + number // 2) % len(LAYOUTS)]
        number += 1
        job = Job(root / f"{worker}-{number}" / "run", *SETTINGS, *LAYOUTS[layout], *overrides)
        job.folder.mkdir(parents=True)
        trial, before = Trial(job, rng, counts), len(due)
        try:
            while due and not trial.has_finished():
                fault = due.pop(0)
                if not trial.strike(fault):  # its turn comes again
                    due.insert(3, fault)
            trial.finish()
            if job.settings().shards.disk_budget is None and not any(map(is_shard, trial.emptied)):
                trial.check_the_draft()
            verdict = "passed"
        except Exception:
            (job.folder.parent / "failure.txt").write_text(traceback.format_exc())
            verdict = "FAILED"
        finally:
            trial.mark.end(0)
            for engine in registered():
                engine.stop()
        counts[f"run: {layout}, {verdict}"] += 1
        print(f"{job.folder.parent}: {layout}, {before - len(due)} faults, {verdict}", flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2, help="runs side by side")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    logging.disable()  # this process reads the emptied files too
    root = Path(tempfile.mkdtemp(prefix="eagle3pipe-chaos-"))
    print(f"The runs and their output are in {root}.", flush=True)
    model, data = tiny.save_llama(root / "model"), tiny.save_conversations(root / "chats.jsonl", SAMPLES)
    overrides = [f"model.path={model}", f"data.path={data}", *options.overrides]
    os.environ |= {"EAGLE3PIPE_HOME": str(root / "home"), "OMP_NUM_THREADS": "1"}
    os.environ.pop("PREFECT_API_URL", None)
    try:
        (server := find_or_start()).wait()
        os.environ |= {"PREFECT_API_URL": server.api, "PREFECT_API_AUTH_STRING": server.password}
        with ProcessPoolExecutor(options.workers) as pool:
            shares = [len(range(each, options.faults, options.workers)) for each in range(options.workers)]
            futures = [
                pool.submit(work, root, n, share, options.seed, overrides) for n, share in enumerate(shares)
            ]
            counts = sum((future.result() for future in futures), Counter[str]())
    finally:
        stop_local()
    for name, count in sorted(counts.items()):
        print(f"{count:5}  {name}")
    return any(name.endswith("FAILED") for name in counts)


if __name__ == "__main__":
    sys.exit(main())
