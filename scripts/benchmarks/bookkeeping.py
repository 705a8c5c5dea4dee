"""What the pipeline's own bookkeeping takes in a large run folder.

    python -m scripts.benchmarks.bookkeeping [--samples 300000 3000000]

The folder is synthetic: a tiny model, samples of 64 tokens, 33 to a shard, and shard files that are sparse.
Under a budget it is at the end of an epoch of 43 rounds, when most rounds must be read. Without one, every
shard is on disk and the lone round lists every sample. Each figure is of a new process, imports included;
that of `status` is the median of five.
"""

import argparse
import itertools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path

import xxhash

from eagle3pipe.samples import Tokens
from eagle3pipe.store.answers import Answer, CutOff
from eagle3pipe.store.checkpoints import Cursor, new_checkpoint
from eagle3pipe.store.rounds import Round, publish_round
from eagle3pipe.store.samples import SampleWriter, pack
from eagle3pipe.store.shard_file import shard_bytes
from eagle3pipe.store.shards import Shard, shard_name
from eagle3pipe.store.split import Split
from eagle3pipe.system.files import FORMAT, read_json, size_of
from eagle3pipe.training.launch import abandon_training
from flows.server import find_or_start, stop_local
from tests import tiny
from tests.flows.commands import Command
from tests.pipeline.runs import Job

TOKENS, A_SHARD, ROUNDS = 64, 33, 43
PRINTING_ITS_MEMORY = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
"""
ARTIFACTS = """
from eagle3pipe.pipeline.artifacts import Artifacts
from flows.config import load_settings
at = Artifacts(load_settings(sys.argv[1:]))
"""
STATUS = "from flows.cli import main; main(['status', '--json', sys.argv[-1].removeprefix('run.dir=')])"
PLAN = ARTIFACTS + "assert at.schedule().decide()"
NEXT_ROUND = ARTIFACTS + "assert at.rounds.advance(at.engines())"
COUNT = ARTIFACTS + "from eagle3pipe.pipeline.training import count_later_tokens; count_later_tokens(at)"


def write_samples(folder: Path, count: int) -> None:
    """In place of the few that were really prepared."""
    facts = read_json(folder / "summary.json")
    shutil.rmtree(folder)
    writer, sample = SampleWriter(folder), pack(list(range(TOKENS)), [0] * 8 + [1] * (TOKENS - 8))
    for row in range(count + 1):
        writer.add(replace(sample, id=xxhash.xxh3_128_hexdigest(b"%d" % row)), "synthetic", row, row == count)
    writer.finish(facts | {"summary": facts["summary"] | writer.counts | {"rows": count + 1}})
    writer.close()
    (folder / "rejected.jsonl").touch()


def write_shards(split: Split, retired: int) -> int:
    """The first shards are retired. Returns their number in all."""
    store, count = split.store.create(), math.ceil(len(split.ids) / A_SHARD)
    for number in range(count):
        ids, name = list(split.ids[number * A_SHARD : (number + 1) * A_SHARD]), shard_name(number)
        size, written = shard_bytes(TOKENS * len(ids), len(ids), store.layout), 0
        if number >= retired:
            with store.path(name).open("wb") as file:
                file.truncate(size)
            written = store.path(name).stat().st_mtime_ns
        shard = Shard(name, "ready" if written else "retired", ids, [TOKENS] * len(ids), "", size, written)
        record = json.dumps({"format": FORMAT, **asdict(shard)}, indent=1)
        (store.folder / f"{name}.json").write_text(record)
    return count


def synthetic(job: Job, samples: int, budget: bool) -> Job:
    """The trainer has finished a round, and the last one's shards are on disk; or it is yet to begin."""
    job.run("until=fetch")
    write_samples(job.artifacts().samples_folder, samples)
    at, a_round = job.artifacts(), math.ceil(samples / A_SHARD / ROUNDS)
    prompts = at.evaluation_split
    for sample in map(prompts.samples.get, prompts.ids):  # even with `keep`, the target answers these
        prompts.answers.add(sample.id, Answer([Tokens(sample.input_ids, sample.loss_mask)], CutOff.NO))
    prompts.answers.flush()
    write_shards(prompts, 0)
    write_shards(at.training_split, (ROUNDS - 2) * a_round if budget else 0)
    if budget:
        for index in range(ROUNDS - 1):
            ids = at.training_split.ids[index * a_round * A_SHARD : (index + 1) * a_round * A_SHARD]
            publish_round(at.training_folder, Round(index, 0, 1, ids, index / ROUNDS, (index + 1) / ROUNDS))
        with new_checkpoint(at.training_folder, Cursor(step=1, round=ROUNDS - 1), keep=1):
            pass
        job = job.but(f"shards.disk_budget={size_of(job.folder / 'shards') * 3 // 4}")
    with job.opened() as run:
        for stage in ("extract", "train"):
            run.note_artifacts(stage)
        run.record.save()
        for split in (at.training_split, at.evaluation_split):
            split.check_shards()  # as the run that made the shards would have left the index
    os.sync()
    return job


def megabytes(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def timed(program: str, job: Job) -> tuple[str, str]:
    """The figures, and what the program printed."""
    began = time.perf_counter()
    command = [sys.executable, "-c", PRINTING_ITS_MEMORY + program, *job.overrides]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return f"{time.perf_counter() - began:.1f} s, {megabytes(ended.stderr):.0f} MB", ended.stdout


def resume(job: Job) -> str:
    """The real command, with preflight and Prefect, up to the trainer's launch."""
    folder = job.artifacts().training_folder
    (folder / "train.log").unlink(missing_ok=True)
    began = time.perf_counter()
    with Command(job) as command:
        command.until((folder / "train.log").exists)
        seconds, status = time.perf_counter() - began, Path(f"/proc/{command.process.pid}/status").read_text()
        os.killpg(command.process.pid, signal.SIGKILL)
    abandon_training(folder.resolve())
    return f"{seconds:.1f} s, {megabytes(status):.0f} MB"


def measure(job: Job) -> dict[str, str]:
    found = {}
    found["`status`"], status = sorted(timed(STATUS, job) for _ in range(5))[2]
    found["planning a round"], _ = timed(PLAN, job)
    found["that, and retiring the last round's shards, and publishing"], _ = timed(NEXT_ROUND, job)
    if job.settings().shards.disk_budget:
        found["counting tokens, once a training"], _ = timed(COUNT, job)
    resume(job)  # preflight's slow probes pass, and are remembered
    found["a resume"] = resume(job)
    rounds = {path: path.read_bytes() for path in job.folder.glob("checkpoints/*/rounds/*")}
    shutil.rmtree(job.folder / "index")
    found["`status`, index deleted"], without_index = timed(STATUS, job)
    found["a resume, index deleted"] = resume(job)
    shutil.rmtree(job.folder / "index")
    max(rounds).unlink()
    timed(NEXT_ROUND, job)
    for key in ("samples", "tokens", "step"):
        assert json.loads(status)[key] == json.loads(without_index)[key]
    assert all(path.read_bytes() == content for path, content in rounds.items()), "another round was planned"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, nargs="+", default=[300_000, 3_000_000])
    options, columns = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as name:
        root = Path(name)
        os.environ["EAGLE3PIPE_HOME"] = str(root / "home")
        model, data = tiny.save_llama(root / "model"), tiny.save_conversations(root / "chats.jsonl", 4)
        job = Job(
            root / "run", f"model.path={model}", f"data.path={data}", "data.responses=keep", "train.epochs=1"
        )
        try:
            find_or_start().wait()
            for samples, budget in itertools.product(options.samples, (True, False)):
                with redirect_stdout(sys.stderr):
                    found = measure(synthetic(job, samples, budget))
                columns[f"{samples:,}, {'with a' if budget else 'no'} budget"] = found
                shutil.rmtree(job.folder)
        finally:
            stop_local()
    print(f"| samples | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |")


if __name__ == "__main__":
    main()
