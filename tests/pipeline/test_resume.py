"""What a repeated command does with a finished run folder, after something has changed."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.stages import Extract
from eagle3pipe.store.checkpoints import newest_checkpoint
from eagle3pipe.store.record import hold, loads_of
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.files import FP8_FORMAT
from eagle3pipe.system.processes import free_port
from tests import tiny
from tests.pipeline.proxy import proxied

ALL = ["prepare", "fetch", "extract", "train", "export", "evaluate"]


@pytest.fixture
def job(copy):
    """So every test here also resumes a run folder somewhere else."""
    return copy


def to_do(job, *overrides):
    with job.but(*overrides).opened() as run:
        return run.remaining_stages(run.done_by_stage())


def test_what_decides_no_result_invalidates_nothing(job):
    harmless = ["retries.train=9", "timeouts.train=1h", "wandb.mode=offline", "engine.concurrency=2"]
    harmless += [
        f"engine.urls=['http://127.0.0.1:{free_port()}']",
        "train.checkpoint_every=3",
        "train.nproc=2",
    ]
    harmless += ["shards.max_tokens=999", "data.seed=5", "model.layer_ids=[2,4,5]", "data.max_rejected=0.5"]
    assert job.run() == job.run(*harmless) == job.run("until=extract") == []


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ("evaluate.draft_tokens=2", ["evaluate"]),
        ("train.lr=1e-4", ["train", "export", "evaluate"]),
        ("draft.mlp_size=32", ["train", "export", "evaluate"]),
        ("model.layer_ids=[1,4,5]", ["extract", "train", "export", "evaluate"]),
        ("data.temperature=0.5", ["extract", "train", "export", "evaluate"]),
        ("redo=export", ["export"]),
    ],
)
def test_a_changed_setting_leaves_exactly_the_dependent_stages_to_do(job, change, stages):
    before = job.shard_files()
    if change.startswith("data."):
        job.run(change, "until=prepare")
    assert to_do(job, change) == stages
    assert job.shard_files() == before and to_do(job) == []


def test_a_moved_folder_retrains_without_model_data_or_engine(job, llama, tmp_path, caplog, command):
    model = shutil.copytree(llama, tmp_path / "model")
    (tmp_path / "data").mkdir()
    data = tiny.save_conversations(tmp_path / "data/c.jsonl", 120)
    job = job.but(f"model.path={model}", f"data.path={data}")
    assert job.run() == []
    (model / "notes.txt").write_text("Downloaded on Friday.")
    assert job.run() == ["prepare", "fetch"]
    shutil.rmtree(model)
    shutil.rmtree(data.parent)
    first_draft, loads = (job.folder / "draft").resolve(), loads_of(job.folder)
    assert job.run("train.max_steps=2") == ["train", "export", "evaluate"]
    assert "train runs again, since train.max_steps changed from null to 2." in caplog.text
    assert "export runs again, since the trained weights changed." in caplog.text
    assert loads_of(job.folder) == loads and "Attached" not in caplog.text

    status, listed = command("clean", job.folder, "--yes")
    assert status == 0 and first_draft.exists() and len(list(job.folder.glob("checkpoints/*"))) == 1
    assert "a training with train.max_steps=null" in listed.partition("Superseded:")[2]
    assert job.run("train.max_steps=2") == []


def test_more_samples_and_a_changed_file_reuse_the_shards(job, tmp_path, caplog):
    before = job.shard_files()
    job = job.but("data.max_samples=60", "until=extract")
    assert job.run() == ["prepare", "extract"]
    assert "prepare runs again, since data.max_samples changed from 40 to 60" in caplog.text
    assert job.shard_files().items() > before.items()
    job.assert_each_sample_is_stored_once()

    before, data = job.shard_files(), tiny.save_conversations(tmp_path / "other.jsonl", 59)
    data.write_text(data.read_text() + json.dumps({"prompt": "One more."}))
    assert job.run(f"data.path={data}") == ["prepare", "extract"]
    assert len(job.shard_files().items() - before.items()) == 1
    assert f"to {data}." in caplog.text and "contents" not in caplog.text


def test_new_evaluation_prompts_need_no_retraining(job, tmp_path):
    prompts = tiny.save_conversations(tmp_path / "prompts.jsonl", 5, seed=9)
    assert job.run(f"evaluate.path={prompts}") == ["prepare", "extract", "evaluate"]
    assert json.loads((job.folder / "evaluation.json").read_text())["samples"] == 5


def test_redo_runs_a_done_stage_again_each_time_it_is_asked(job):
    assert job.run("redo=evaluate") == job.run("redo=evaluate") == ["evaluate"]
    assert job.run("redo=extract") == ["extract"]
    job.assert_each_sample_is_stored_once()


def test_verify_does_not_undo_an_interrupted_redo(job, command):
    before = job.shard_files()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # as during the load
        patch.setattr(Extract, "work", lambda _: signal.raise_signal(signal.SIGINT))
        job.run("redo=extract")
    assert command("verify", job.folder)[0] == 0
    assert job.run("redo=extract") == ["extract"]
    assert not before.items() & job.shard_files().items()


def test_the_checks_before_the_flow_have_their_time_limit(job):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        slow = [f"engine.urls=['http://127.0.0.1:{silent.getsockname()[1]}']", "redo=preflight"]
        with (
            job.but(*slow, "timeouts.preflight=0.5").opened() as run,
            pytest.raises(StageFailure, match=r"longer than timeouts\.preflight"),
        ):
            run.run_stage("preflight")


def flip_a_bit(path):
    """As a failing disk would: size and time stay."""
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 5000)])
def test_a_damaged_shard_is_named_and_it_alone_is_prefilled_again(job, damage, command):
    store = job.artifacts().training_split.store
    shard, requests = store.shards()[1], []
    path, tokens = (
        store.path(shard.name),
        {each.input_ids.tobytes() for each in store.sequences(shard.sample_ids)},
    )
    others = {other: written for other, written in job.shard_files().items() if other != path}
    damage(path)
    status, output = command("verify", job.folder)
    assert status == 1 and str(path) in output and "1 of" in output

    with proxied(job, lambda request, _: requests.append(request)) as watched:
        assert watched.run() == ["extract"]
    assert not any(request.get("stop_token_ids") for request in requests)  # nothing was generated
    assert {each.input_ids.tobytes() for each in store.sequences(shard.sample_ids)} == tokens
    assert job.shard_files().items() > others.items() and command("verify", job.folder)[0] == 0


def test_damage_that_only_the_trainer_can_see_is_repaired_on_the_way(job, caplog):
    store = job.artifacts().training_split.store
    flip_a_bit(store.path(store.shards()[0].name))
    job = job.but("train.epochs=1", "until=train")
    assert job.run() == ["train"]
    assert f"Prefilling {store.path(store.shards()[0].name)} again" in caplog.text
    job.assert_each_sample_was_trained_on_once_an_epoch()


def test_what_export_and_evaluate_find_damaged_is_made_up_for_by_the_earlier_stage(job, caplog):
    at = job.artifacts()
    draft = (job.folder / "draft/model.safetensors").read_bytes()
    flip_a_bit(newest_checkpoint(at.training_folder).path / "weights.safetensors")
    assert job.run("redo=export") == ["export"] and "So train runs again" in caplog.text
    assert (job.folder / "draft/model.safetensors").read_bytes() == draft
    flip_a_bit(at.evaluation_split.store.path("shard-000000"))
    assert job.run("redo=evaluate") == ["evaluate"] and "So extract runs again" in caplog.text
    job.assert_each_sample_is_stored_once()


@pytest.mark.parametrize(
    "pattern",
    [
        "run.json",
        "samples/*/summary.json",
        "shards/*/shard-000000.json",
        "checkpoints/*/step-*/checkpoint.json",
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(job, pattern):
    paths, before = list(job.folder.glob(pattern)), job.shard_files()
    for path in paths:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FP8_FORMAT + 1}))
    with pytest.raises(Refusal, match=f"format version {FP8_FORMAT + 1}.*Upgrade eagle3pipe"):
        job.run()
    assert job.shard_files() == before
    assert all(json.loads(path.read_text())["format"] == FP8_FORMAT + 1 for path in paths)


def test_the_training_shards_may_be_deleted_once_training_is_finished(job):
    shutil.rmtree(job.artifacts().training_split.store.folder)
    assert job.run("evaluate.draft_tokens=2") == ["evaluate"]


def test_status_counts_what_is_stored(job, command):
    at = job.artifacts()
    tokens = sum(
        len(each.input_ids)
        for split in (at.training_split, at.evaluation_split)
        for each in split.store.sequences(split.ids)
    )
    found = json.loads(command("status", job.folder, "--json")[1])
    assert list(found) == ["stages", "engine_loads", "samples", "tokens", "step", "answers"]
    assert [found["stages"][name] for name in ALL] == ["done"] * 6
    assert (found["samples"], found["tokens"]) == (40, tokens) and found["step"] > 0
    status, output = command("status", job.folder.parent)
    assert status == 2 and f"such as {job.folder}" in output
    assert not (job.folder.parent / "run.lock").exists()


def test_a_stage_is_running_only_while_its_process_lives(job):
    with hold(job.folder) as record:
        record.stages["train"].status = "running"
        record.save()
        assert run_status(job.folder)["stages"]["train"] == "running"
    assert run_status(job.folder)["stages"]["train"] == "failed"


def test_inspect_shows_the_targets_answers_in_input_order(job, command):
    rows = [json.loads(line) for line in command("inspect", job.folder, "--json")[1].splitlines()]
    assert [row["row"] for row in rows] == list(range(1, 41)) and len({row["id"] for row in rows}) == 40
    assert all(list(row) == ["id", "source", "row", "held_out", "input_ids", "loss_mask"] for row in rows)
    assert all(1 <= sum(row["loss_mask"]) <= 8 for row in rows)
    assert "<|im_start|>assistant" in command("inspect", job.folder)[1]


def test_clean_works_when_nothing_can_be_written(job):
    superseded = job.folder / "evaluations/0123456789abcdef"
    superseded.mkdir()
    subprocess.run(
        ["sh", "-c", 'ulimit -f 0; exec "$0" -m flows.cli clean "$1" --yes', sys.executable, job.folder],
        stdout=subprocess.PIPE,
        check=True,
    )
    assert not superseded.exists()


def test_clean_removes_nothing_unconfirmed(job, command, monkeypatch):
    before = job.shard_files()
    monkeypatch.setattr("builtins.input", lambda _: "")
    assert (
        "Nothing was removed" in command("clean", job.folder, job.artifacts().training_split.store.folder)[1]
    )
    assert job.shard_files() == before
