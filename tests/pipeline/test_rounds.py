"""Training on five times as many states as the disk budget holds."""

import json
import os
import random
import shutil
import signal
import threading
import time
from contextlib import contextmanager

import pytest

from eagle3pipe.extraction.extractor import Extractor
from eagle3pipe.pipeline.preflight import context_of
from eagle3pipe.plan.estimate import forecast_rounds
from eagle3pipe.preflight.checks.plan import workload_of
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.rounds import count_published
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json, size_of
from tests import tiny
from tests.flows.commands import Command
from tests.pipeline.proxy import proxied
from tests.pipeline.runs import Job, once_extracted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbounded(inputs, tmp_path_factory):
    overrides = ["data.max_samples=120", "data.responses=keep", "evaluate.max_samples=3", "until=train"]
    overrides.append("draft.vocab_size=18")  # fewer than the answers use, so that counts decide
    # As in real use, a round has many steps, and rounds do not add to their number: each sample is one.
    overrides += ["train.batch_tokens=16", "train.lr=4e-4"]
    job = Job(tmp_path_factory.mktemp("unbounded") / "run", *inputs, *overrides, "train.epochs=1")
    job.run()
    return job


def bounded(unbounded, tmp_path, *overrides):
    budget = size_of(unbounded.artifacts().training_split.store.folder) // 5
    return Job(tmp_path / "run", *unbounded.overrides, f"shards.disk_budget={budget}", *overrides)


@contextmanager
def never_over_budget(job):
    sizes, done = [], threading.Event()

    def sample():
        while not done.wait(0.01):
            sizes.append(size_of(job.folder / "shards"))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    budget = job.settings().shards.disk_budget
    assert budget / 2 < max(sizes) <= budget


def vocabulary(job):
    return read_json(max(job.artifacts().training_folder.glob("step-*/draft.json")))["token_ids"]


def final_loss(job):
    return [line for line in read_metrics(job.artifacts().training_folder) if line["kind"] == "validation"][
        -1
    ]["loss"]


@pytest.mark.usefixtures("prefect")
@pytest.mark.parametrize("placement", ["alternate", "together"])
def test_each_sample_is_trained_on_once_within_the_budget_also_when_killed(unbounded, tmp_path, placement):
    job, rng = bounded(unbounded, tmp_path, f"shards.placement={placement}"), random.Random(placement)
    with never_over_budget(job):
        job.run("until=extract")
        case = context_of(job.artifacts(), ["extract", "train"])
        planned = forecast_rounds(workload_of(case), job.settings()).rounds
        with Command(job) as command:
            rounds, folder = rng.randint(1, 3), job.artifacts().training_folder
            command.until(lambda: read_position(folder).round >= rounds)
            time.sleep(rng.uniform(0, 0.3))
            os.killpg(command.process.pid, signal.SIGKILL)
        assert not read_position(folder).finished
        job.run()
    job.assert_each_sample_is_stored_once()
    job.assert_each_sample_was_trained_on_once_an_epoch()
    assert all(shard.state == "ready" for shard in job.artifacts().evaluation_split.store.shards())
    assert vocabulary(job) == vocabulary(unbounded)
    assert abs(count_published(folder) - planned) <= 1  # the plan takes all samples to be of the mean length
    assert final_loss(job) == pytest.approx(final_loss(unbounded), rel=0.03)


def test_a_later_epoch_prefills_the_stored_answers(unbounded, tmp_path):
    job, generated = (
        bounded(unbounded, tmp_path, "data.responses=generate", "data.max_samples=50", "train.epochs=2"),
        [],
    )

    def note(request, _reply):
        if request.get("stop_token_ids"):
            generated.append(tuple(request["prompt"]))

    with never_over_budget(job), proxied(job, note) as job:
        job.run()
    at = job.artifacts()
    assert len(generated) == len(set(generated)) == len(at.training_split.ids) + len(at.evaluation_split.ids)
    job.assert_each_sample_was_trained_on_once_an_epoch()
    assert job.run() == []


def test_a_budget_that_holds_nothing_is_refused_with_the_fix(job):
    with pytest.raises(Refusal, match=r"shards.disk_budget=20.0 kB leaves no room.*Raise the budget"):
        job.run("shards.disk_budget=20kB")


def test_a_budget_set_after_an_interruption_makes_room_for_evaluation(job, tmp_path):
    job = job.but("until=extract")
    with pytest.raises(KeyboardInterrupt), once_extracted(38, lambda: signal.raise_signal(signal.SIGINT)):
        job.run()
    budget, prompts = (
        size_of(job.folder / "shards") // 2,
        tiny.save_conversations(tmp_path / "new.jsonl", 3, 9),
    )
    job = job.but(f"shards.disk_budget={budget}", f"evaluate.path={prompts}")
    assert job.run() == ["prepare", "extract"]
    assert size_of(job.folder / "shards") <= budget
    assert all(shard.state == "ready" for shard in job.artifacts().evaluation_split.store.shards())


def test_the_engine_stays_busy_to_the_end_of_a_round(job, llama, tmp_path, monkeypatch):
    """Though there is never room for all answers in flight at their longest."""
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(150, 272))}))
    (tmp_path / "short.jsonl").write_text("\n".join(json.dumps({"prompt": str(n)}) for n in range(200)))
    job = job.but(f"model.path={model}", f"data.path={tmp_path / 'short.jsonl'}", "data.max_samples=200")
    job = job.but("data.max_new_tokens=100", "data.temperature=1", "data.max_held_out=1", "engine.keep=false")
    in_flight, capture = [], Extractor._capture

    def counting(feed, *arguments):
        in_flight.append(len(feed._in_flight) + 1)
        return capture(feed, *arguments)

    monkeypatch.setattr(Extractor, "_capture", counting)
    job.run("until=extract", "engine.concurrency=8", "shards.disk_budget=1500kB")
    assert size_of(job.folder / "shards") <= 1_500_000 and 60 < len(in_flight) < 199
    assert sum(count < 8 for count in in_flight[8:]) < 14  # over 30 with room for the longest
