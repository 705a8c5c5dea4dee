"""A mistyped setting is warned of, and `clean` then removes nothing that the real run needs."""

import re
import shutil
import signal

import pytest

from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.training import Train
from eagle3pipe.store.checkpoints import newest_checkpoint, read_position
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import size_of
from tests import tiny
from tests.pipeline.runs import Job

pytestmark = pytest.mark.slow

KINDS = ("target", "samples", "answers", "shards", "checkpoints", "drafts", "evaluations")


def artifacts(job):
    return {path for kind in KINDS for path in (job.folder / kind).glob("*")}


def warnings_of(job, *overrides):
    with job.but(*overrides).opened() as run:
        return run.abandoned_work


def preflight(job, *overrides):
    """Its bookkeeping, without the checks' minutes."""
    with pytest.MonkeyPatch.context() as patch, job.but(*overrides, "until=preflight").opened() as run:
        patch.setattr("eagle3pipe.pipeline.preflight.run_preflight", lambda *_: [])
        run.run_stage("preflight")


@pytest.fixture(scope="module")
def halfway(inputs, tmp_path_factory):
    job = Job(
        tmp_path_factory.mktemp("halfway") / "run",
        *inputs,
        "data.temperature=0.6",
        "train.checkpoint_every=4",
    )
    job.run("until=train")
    shutil.rmtree(newest_checkpoint(job.artifacts().training_folder).path)
    return job


@pytest.fixture
def job(halfway, tmp_path):
    """Its training is unfinished."""
    shutil.copytree(halfway.folder, tmp_path / "run")
    return Job(tmp_path / "run", *halfway.overrides)


@pytest.mark.parametrize(
    ("slip", "back", "extraction_too"),
    [
        ("data.temperature=6", "data.temperature=0.6", True),
        ("data.temperature=0", "data.temperature=0.6", True),
        ("data.responses=keep", "data.responses=generate", True),
        ("model.layer_ids=[1,4,5]", "model.layer_ids=null", True),
        ("data.max_length=100", "data.max_length=128", True),
        ("data.max_samples=42", "data.max_samples=40", False),
        ("train.lr=3e-2", "train.lr=0.003", False),
        ("draft.mlp_size=32", "draft.mlp_size=null", False),
    ],
)
def test_a_slip_is_named_with_its_cost_and_the_way_back(job, slip, back, extraction_too):
    step = read_position(job.artifacts().training_folder).step
    for _ in ("before its samples are prepared", "and after"):
        [warning] = warnings_of(job, slip)
        assert re.search(rf"a training at step {step}\b.*, about \d+ s of work", warning)
        assert warning.endswith(f"repeat the command with {back}.")
        assert ("extracted samples" in warning) == extraction_too
        job.run(slip, "until=prepare")
    assert warnings_of(job, slip, back) == []


def test_a_recipe_is_one_slip_and_not_a_list_of_its_settings(job, finished):
    [warning] = warnings_of(job, "+recipe=finetune", f"model.public_draft={finished.folder / 'draft'}")
    assert "because +recipe=finetune was added. " in warning
    assert warning.endswith("repeat the earlier command without +recipe=finetune.")


def test_neither_a_changed_file_nor_what_decides_nothing_is_a_slip(job, tmp_path):
    data = tiny.save_conversations(tmp_path / "moved.jsonl", 120)
    assert warnings_of(job, f"data.path={data}", "engine.concurrency=3", "evaluate.max_samples=2") == []
    [original] = [each.removeprefix("data.path=") for each in job.overrides if each.startswith("data.path=")]
    tiny.save_conversations(data, 120, seed=1)
    assert warnings_of(job, f"data.path={data}")[0].endswith(f"with data.path={original}.")
    shutil.copy(original, data)
    job = job.but(f"data.path={data}")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # so that it begins there
        patch.setattr(Train, "work", lambda _: signal.raise_signal(signal.SIGINT))
        job.run()
    tiny.save_conversations(data, 120, seed=1)
    assert warnings_of(job) == []


def test_extraction_alone_is_work_too_and_finished_work_is_not_left_behind(job, copy):
    shutil.rmtree(job.folder / "checkpoints")
    [warning] = warnings_of(job, "data.temperature=6")
    assert re.search(r"behind: \d+ extracted samples, about", warning)
    assert warnings_of(job, "data.max_samples=42") == warnings_of(copy, "data.temperature=6") == []


@pytest.mark.parametrize("slip", ["data.temperature=6", "data.max_samples=42", "train.lr=1"])
def test_clean_after_a_slip_removes_nothing_and_going_back_redoes_nothing(job, slip, command):
    real = artifacts(job)
    job.run(slip, "until=extract")
    preflight(job, slip)
    status, output = command("clean", job.folder, "--yes")
    assert status == 0 and "Nothing is superseded" in output and artifacts(job) >= real
    assert re.search(r"B  checkpoints/\w+  a training.*\n +\d+ \w+ old; .*unfinished", output)
    assert job.run("until=extract") == []


def test_the_latest_draft_keeps_what_it_was_made_from(copy, command):
    real = artifacts(copy)
    copy.run("data.temperature=6", "until=extract")
    preflight(copy, "data.temperature=6")
    command("clean", copy.folder, "--yes")
    assert artifacts(copy) >= real and copy.run() == []


def test_once_replaced_only_answers_drafts_and_scores_stay_until_they_are_named(copy, command):
    at, real = copy.artifacts(), artifacts(copy)
    kept = at.training_split.answers.path, at.draft_folder
    gone = {at.training_split.store.folder, at.training_folder}
    job = copy.but("data.temperature=0.5", "train.max_steps=1")
    job.run()
    with pytest.raises(Refusal, match="`eagle3pipe clean` can remove shards"):
        job.run("data.seed=1", f"shards.disk_budget={size_of(job.folder / 'shards')}")
    assert job.run() == []
    command("clean", job.folder, "--yes")
    assert (
        real - artifacts(job) == gone
        and not (job.folder / f"index/{at.training_split.store.folder.name}.npz").exists()
    )
    status, output = command("clean", job.folder, kept[1], "logs", "--yes")
    assert status == 2 and "logs is no artifact" in output and kept[1].exists()
    assert command("clean", job.folder, "--yes", f"answers/{kept[0].name}", kept[1])[0] == 0
    assert real - artifacts(job) == gone | set(kept) and job.run() == []


def test_a_budget_that_a_slip_overruns_does_not_recommend_clean(job):
    with pytest.raises(Refusal, match="leaves no room") as refusal:
        job.run("data.temperature=6", f"shards.disk_budget={size_of(job.folder / 'shards')}")
    assert "clean" not in refusal.value.fix


@pytest.mark.parametrize("slip", [[], ["data.temperature=6"], ["data.max_samples=42"]])
def test_without_run_json_clean_offers_nothing_and_status_is_true(copy, command, slip):
    real, before = artifacts(copy), run_status(copy.folder)
    (copy.folder / "run.json").unlink()
    preflight(copy, *slip)
    assert "Nothing is superseded" in command("clean", copy.folder, "--yes")[1] and artifacts(copy) == real
    after = run_status(copy.folder)
    if slip:
        assert after["stages"]["extract"] == after["stages"]["train"] == "pending"
    else:
        assert after == before | {"stages": before["stages"] | {"preflight": "done"}}


def test_another_model_is_named(job, llama, tmp_path):
    other = tiny.save_llama(tmp_path / "other", seed=1)
    assert warnings_of(job, f"model.path={other}")[0].endswith(f"repeat the command with model.path={llama}.")


def test_an_extraction_that_goes_on_after_a_finished_pilot_is_unfinished_work(copy, command):
    job = copy.but("data.max_samples=60")
    job.run("until=extract")
    assert "extracted samples" in warnings_of(job, "data.temperature=6")[0]
    (job.folder / "draft").unlink()  # as if a later experiment had taken the link
    preflight(job, "data.temperature=6")
    command("clean", job.folder, "--yes")
    assert job.run("until=extract") == []


def test_a_slip_that_was_taken_back_is_not_warned_of_by_later_experiments(copy):
    copy.run("data.temperature=6", "data.max_samples=10", "until=extract")
    assert warnings_of(copy) == []
    copy.artifacts().training_folder.touch()  # as its next checkpoint would
    assert warnings_of(copy, "data.temperature=0.7") == []


def test_naming_what_is_in_use_says_so_and_leaves_status_true(copy, command):
    output = command("clean", copy.folder, "draft", copy.artifacts().training_split.answers.path, "--yes")[1]
    assert "in use; it is an exported draft" in output and "in use; generating them again" in output
    assert (
        not (copy.folder / "draft").is_symlink() and run_status(copy.folder)["stages"]["export"] == "pending"
    )
    assert copy.run() == ["export"]
