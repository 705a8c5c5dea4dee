"""The stages run in this process, without Prefect, on a real engine and a real trainer."""

import tarfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.named_drafts import with_drafts
from eagle3pipe.pipeline.run import Run
from eagle3pipe.report.summary import summary_lines
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.record import hold
from eagle3pipe.system import progress
from flows.config import load_settings
from flows.defaults import keep_defaults

SMALL = [
    "+model=custom",
    "data.max_length=128",
    "data.max_new_tokens=8",
    "data.held_out=0.15",
    "shards.max_tokens=256",
    "train.epochs=2",
    "train.batch_tokens=256",
    "train.lr=3e-3",
    "wandb.mode=disabled",
    "retry_delay=0",
]
# What the run folders in this folder's archives were made with, on top of that.
RELEASED = [
    "model.path=./model",
    "data.path=./chats.jsonl",
    "draft.vocab_size=32",
    "draft.heads=1",
    "draft.head_dim=16",
    "draft.mlp_size=16",
]


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder, filter="data")


class Job:
    """A command that can be repeated, also with more overrides."""

    def __init__(self, folder, *overrides, drafts=()):
        self.folder, self.drafts = folder, list(map(str, drafts))
        self.overrides = [*SMALL, *overrides, f"run.dir={folder}"]

    def but(self, *overrides):
        return Job(self.folder, *self.overrides, *overrides, drafts=self.drafts)

    def evaluating(self, *drafts):
        return Job(self.folder, *self.overrides, drafts=drafts)

    def settings(self):
        return load_settings(self.overrides)

    def artifacts(self):
        return Artifacts(with_drafts(self.settings(), self.drafts), self.drafts)

    @contextmanager
    def opened(self):
        with hold(self.folder) as record:
            keep_defaults(self.folder)
            yield Run(self.settings(), record, self.drafts)

    def run(self, *overrides):
        """Returns the stages that had work to do. Preflight has tests of its own."""
        with self.but(*overrides).opened() as run:
            return [name for name in run.stage_names[1:] if run.run_stage(name)]

    def summary(self):
        """By label. "Serve it" also holds the command of a draft that is too weak to be recommended."""
        with self.opened() as run:
            lines = dict(summary_lines(run))
        return {"Serve it": lines.get("To try it anyway")} | lines

    def shard_files(self):
        """Each with its time of writing."""
        return {path: path.stat().st_mtime_ns for path in self.folder.glob("shards/*/*.safetensors")}

    def assert_each_sample_is_stored_once(self):
        at = self.artifacts()
        for split in (at.training_split, at.evaluation_split):
            shards = split.store.shards()
            assert Counter(each for shard in shards for each in shard.sample_ids) == Counter(
                split.usable_ids()
            )
            assert not any(split.store.damage(shard) for shard in shards if shard.state != "retired")

    def assert_each_sample_was_trained_on_once_an_epoch(self):
        at = self.artifacts()
        steps = [line for line in read_metrics(at.training_folder) if line["kind"] == "train"]
        expected = [
            (epoch, each) for epoch in range(at.settings.train.epochs) for each in at.training_split.ids
        ]
        assert Counter((line["epoch"], each) for line in steps for each in line["sample_ids"]) == Counter(
            expected
        )


@contextmanager
def once_extracted(samples, action):
    """Call `action` in the midst of extraction."""
    pending = [action]

    def watch(work):
        if work.label == "extract" and work.done >= samples and pending:
            pending.pop()()

    with progress.on_progress(watch):
        yield
    assert not pending


def wait_for(condition, process=None, seconds=600, pause=None):
    """What `condition` returns once that is true. A costly one is tried less often, to spare the cores."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        began = time.thread_time()
        with suppress(FileNotFoundError):
            if found := condition():
                return found
        assert process is None or process.poll() is None, "the process ended first"
        time.sleep(pause or min(max(0.02, 8 * (time.thread_time() - began)), 0.3))
    raise TimeoutError
