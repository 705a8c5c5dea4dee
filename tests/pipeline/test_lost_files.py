"""Files that a power cut has emptied, or that were deleted. Work is made up for, or the run is refused."""

import json
import os
import shutil
import threading

import pytest
import torch

from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.training import job_of
from eagle3pipe.report.page import write_report
from eagle3pipe.store.checkpoints import newest_checkpoint, read_position
from eagle3pipe.store.rounds import read_round, round_path
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.progress import watchers
from eagle3pipe.training.group import Group
from eagle3pipe.training.loop import TrainingLoop
from tests import tiny
from tests.pipeline.proxy import proxied
from tests.pipeline.runs import RELEASED, Job, unpack

pytestmark = pytest.mark.slow


def empty(path):
    path.write_bytes(b"")


def scramble(path):
    path.write_bytes(b"\x07" * path.stat().st_size)


def answers_of(job):
    at = job.artifacts()
    return {
        each: split.answers.get(each)
        for split in (at.training_split, at.evaluation_split)
        for each in split.ids
    }


@pytest.mark.parametrize("harm", [empty, scramble, os.unlink])
def test_lost_answers_are_recovered_from_the_shards(copy, harm, caplog):
    before, shards = answers_of(copy), copy.shard_files()
    for path in copy.folder.glob("answers/*"):
        harm(path)
    assert copy.run() == []
    assert answers_of(copy) == before and copy.shard_files() == shards
    assert "were recovered from the shards" in caplog.text and len(list(copy.folder.glob("answers/*"))) == 2


def test_they_are_recovered_from_the_shards_of_other_layers_too(copy):
    before = answers_of(copy)
    empty(copy.artifacts().training_split.answers.path)
    other = copy.but("model.layer_ids=[1,4,5]")
    other.artifacts().repair()
    assert answers_of(other) == before


@pytest.mark.parametrize("gone", ["a shard", "the store"])
def test_answers_that_no_shard_holds_are_generated_again_only_when_asked(copy, gone):
    job, generated = copy.but("train.epochs=3", "until=extract"), []
    split, before = job.artifacts().training_split, answers_of(job)
    lost = split.store.shards()[1].sample_ids if gone == "a shard" else list(split.ids)
    split.store.path("shard-000001").unlink() if gone == "a shard" else shutil.rmtree(split.store.folder)
    empty(split.answers.path)
    for _ in range(2):
        with pytest.raises(Refusal, match=r"has lost its answers.*Restore that file, or add redo=extract"):
            job.run()
    with proxied(job, lambda request, _: generated.extend(request.get("stop_token_ids", [])[:1])) as watched:
        watched.run("redo=extract")
    assert len(generated) == len(lost) and answers_of(job).keys() == before.keys()
    job.assert_each_sample_is_stored_once()


def test_restoring_the_file_ends_the_refusal_and_a_finished_run_does_without(copy, caplog):
    split = copy.artifacts().training_split
    saved = split.answers.path.read_bytes()
    shutil.rmtree(split.store.folder)
    empty(split.answers.path)
    assert copy.run() == [] and "This run does not need them" in caplog.text
    with pytest.raises(Refusal, match="has lost its answers"):
        copy.but("train.epochs=3").artifacts().repair()
    split.answers.path.write_bytes(saved)
    copy.but("train.epochs=3").artifacts().repair()
    assert not list(copy.folder.glob("answers/*.damaged"))


@pytest.mark.parametrize("harm", [empty, os.unlink])
def test_a_lost_shard_record_is_rebuilt_from_its_shard(copy, harm):
    assert copy.run() == []
    records = {path: json.loads(path.read_text()) for path in copy.folder.glob("shards/*/shard-*.json")}
    shards = copy.shard_files()
    for path in records:
        harm(path)
    assert copy.run() == [] and copy.shard_files() == shards
    assert {path: json.loads(path.read_text()) for path in records} == records


@pytest.mark.parametrize("fault", ["states", "tokens", "doubled"])
def test_a_shard_without_a_record_is_not_taken_on_trust(copy, fault):
    job = copy.but("train.epochs=3", "until=extract")
    store = job.artifacts().training_split.store
    path, content = store.path("shard-000001"), bytearray(store.path("shard-000001").read_bytes())
    if fault == "doubled":
        path = store.path("shard-000099")
    else:
        path.with_suffix(".json").unlink()
        tokens = json.loads(content[8:4096])["input_ids"]["data_offsets"][0]
        content[4096 + (tokens if fault == "tokens" else 100)] ^= 1
    path.write_bytes(content)
    assert job.run() == ["extract"] * (fault != "doubled")
    assert not path.exists() or path.read_bytes() != content
    job.assert_each_sample_is_stored_once()


@pytest.fixture
def in_rounds(tmp_path, monkeypatch):
    """The first release's run that was killed in its second round."""
    unpack("format1_killed.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    more = ["evaluate.max_samples=3", "engine.keep=true", "shards.disk_budget=130kB", "until=train"]
    return Job(tmp_path / "rounds", *RELEASED, *more, "train.epochs=1", "train.batch_tokens=128")


def rounds_of(folder):
    found = (read_round(folder, index) for index in range(9))
    return [each.of(list(each.samples)) for each in found if each]


@pytest.fixture
def resumed(in_rounds):
    """That run one step into its second round, with a checkpoint of today's."""
    at, stop = in_rounds.artifacts(), threading.Event()
    TrainingLoop(
        at.training_folder, job_of(at), Group(torch.device("cpu")), stop, lambda *_: stop.set()
    ).run()
    cursor = read_position(at.training_folder)
    assert (cursor.round, cursor.round_step) == (1, 1)
    return in_rounds


@pytest.mark.parametrize("harm", [empty, os.unlink])
def test_a_lost_round_that_was_not_begun_is_planned_again(in_rounds, harm):
    folder = in_rounds.artifacts().training_folder
    before = rounds_of(folder)
    harm(round_path(folder, 1))
    in_rounds.run("until=extract")
    at = in_rounds.artifacts()
    with at.engines() as engines:
        at.rounds.advance(engines)
    assert rounds_of(folder) == before and len(before) == 2


@pytest.mark.parametrize("harm", [empty, os.unlink])
@pytest.mark.parametrize("lost", [[0], [1], [0, 1]])
def test_one_that_was_begun_is_restored_from_the_checkpoint(resumed, harm, lost):
    folder = resumed.artifacts().training_folder
    before = rounds_of(folder)
    for index in lost:
        harm(round_path(folder, index))
    resumed.run("until=extract")
    assert rounds_of(folder) == before and len(before) == 2


def test_each_sample_is_then_trained_on_once(resumed):
    shutil.rmtree(resumed.artifacts().training_folder / "rounds")
    assert resumed.run()[-1] == "train"
    resumed.assert_each_sample_was_trained_on_once_an_epoch()


def test_a_copy_with_another_sample_is_not_restored(resumed):
    folder = resumed.artifacts().training_folder
    copy, sample_id = newest_checkpoint(folder).path / "round-000001.json", read_round(folder, 1).samples[0]
    copy.write_text(copy.read_text().replace(sample_id, "0" * 32))
    round_path(folder, 1).unlink()
    with pytest.raises(Refusal, match=r"round-000001.json is lost"):
        resumed.run()


def test_without_a_copy_a_lost_round_is_refused_and_redo_starts_anew(in_rounds):
    folder = in_rounds.artifacts().training_folder
    round_path(folder, 0).unlink()
    with pytest.raises(Refusal, match=r"round-000000.json is lost.*redo=train"):
        in_rounds.run()
    with in_rounds.but("redo=train").opened() as run:
        run.run_stage("extract")
    assert read_position(folder).step == 0 and len(list(folder.parent.glob("*/step-*"))) > 0


SMALL_FILES = {
    "*.json": [],
    "samples/sources.json": [],
    "samples/*/summary.json": ["prepare"],
    "samples/*/samples.sqlite": ["prepare"],
    "target/pins.json": [],
    "target/*/*.json": [],
    "target/*/tensors.safetensors": ["fetch"],
    "shards/*/store.json": [],
    "index/*": [],
    "checkpoints/*/job.json": [],
    "checkpoints/*/metrics.jsonl": [],
    "checkpoints/*/rounds/*": [],
    "checkpoints/*/started.json": ["export", "evaluate"],
    "drafts/*/config.json": ["export"],
    "drafts/*/README.md": ["export"],
    "evaluations/*/*": ["evaluate"],
}


@pytest.mark.parametrize(("pattern", "again"), SMALL_FILES.items())
def test_any_other_emptied_file_costs_only_itself(copy, pattern, again):
    paths, shards = list(copy.folder.glob(pattern)), copy.shard_files()
    draft = (copy.folder / "draft/model.safetensors").read_bytes()
    for path in paths:
        empty(path)
    assert paths and copy.run() == again
    with copy.opened() as run:
        write_report(run)
    assert copy.shard_files() == shards and (copy.folder / "draft/model.safetensors").read_bytes() == draft
    assert run_status(copy.folder)["samples"] == 40


@pytest.mark.parametrize("samples", ["samples_folder", "prompts_folder"])
def test_preflight_gets_past_lost_records_when_the_samples_are_lost_too(copy, samples):
    empty(getattr(copy.artifacts(), samples) / "samples.sqlite")
    for path in [*copy.folder.glob("shards/*/shard-000000.json"), *copy.folder.glob("answers/*")]:
        empty(path)
    with copy.but("until=extract").opened() as run:
        assert [name for name in run.stage_names if run.run_stage(name)] == ["preflight", "prepare"]


@pytest.fixture
def rows(job, tmp_path):
    data = tiny.save_conversations(tmp_path / "rows.jsonl", 300)
    return job.but(f"data.path={data}", "data.max_samples=null", "until=prepare"), data


def assert_each_size_has_its_own_samples(job, data):
    for count in (30, 300):
        tiny.save_conversations(data, count)
        job.run()
        assert len(SampleSet(job.artifacts().samples_folder)) == count


def test_data_that_changes_after_its_hashing_is_stored_under_its_new_hash(rows):
    job, data = rows
    with job.opened() as run:
        assert not run.artifacts.is_prepared  # it hashes the file, as preflight does
        tiny.save_conversations(data, 30)
        assert run.run_stage("prepare")
    assert job.run() == []
    assert_each_size_has_its_own_samples(job, data)


def test_data_that_changes_while_it_is_read_is_read_as_it_was_copied(rows):
    job, data = rows
    watchers.append(lambda work: work.label == "read" and tiny.save_conversations(data, 30))
    try:
        with job.opened() as run:
            run.run_stage("prepare")
    finally:
        watchers.pop()
    assert len(SampleSet(run.artifacts.samples_folder)) == 300
    assert_each_size_has_its_own_samples(job, data)


def test_a_model_that_changes_after_its_hashing_is_refused(job, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    with job.but(f"model.path={model}").opened() as run:
        run.run_stage("prepare")
        tiny.save_llama(model, seed=1)
        with pytest.raises(Refusal, match="has changed since the run began"):
            run.run_stage("fetch")
