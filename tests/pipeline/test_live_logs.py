"""Runs on logs that change meanwhile, and what their drafts know of the sessions that they have seen."""

import json
import shutil

import pytest

from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json
from tests import tiny
from tests.pipeline.runs import RELEASED, Job, once_extracted, unpack

pytestmark = pytest.mark.slow


def append(path, start, count, **fields):
    with path.open("a") as file:
        for number in range(start, start + count):
            file.write(json.dumps({"prompt": f"Question {number}?", **fields}) + "\n")


def stop():
    raise KeyboardInterrupt


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    append(tmp_path / "logs/log.jsonl", 0, 40)
    return tmp_path / "logs/log.jsonl"


@pytest.fixture
def live(job, log):
    return job.but(f"data.path={log.parent}", "data.max_samples=null", "data.held_out=0.3")


def rows_of(job):
    return read_json(job.artifacts().samples_folder / "summary.json")["summary"]["rows"]


def test_an_unfinished_run_keeps_its_snapshot_and_a_finished_one_takes_the_new_logs(live, log, finished):
    with pytest.raises(KeyboardInterrupt), once_extracted(3, stop):
        live.run()
    append(log, 40, 10)
    assert live.run("until=train") == ["extract", "train"]
    training = live.artifacts().training_folder
    live.evaluating(finished.folder / "draft").run()
    log.rename(log.with_name("log.jsonl.1"))
    append(log, 50, 10)
    assert "kept the data as it was" in live.but("until=train").summary()["Note"]
    assert live.run() == ["export", "evaluate"] and read_position(training).finished
    assert not list(live.folder.glob("snapshot/*"))

    before = live.shard_files()
    assert live.run() == ["prepare", "extract", "train", "export", "evaluate"] and rows_of(live) == 60
    assert live.shard_files().items() > before.items()
    live.assert_each_sample_is_stored_once()


def test_a_run_on_samples_that_were_prepared_before_has_its_snapshot_too(live, log):
    live.run("until=prepare")
    live.run("until=extract")
    append(log, 40, 10)
    other = live.but("data.held_out=0.4")  # as the next run of a sweep, or a slip
    other.run("until=prepare")
    assert rows_of(other) == 40 and live.run("until=extract") == []


def test_redo_prepare_takes_the_logs_as_they_are_and_so_does_a_run_before_extraction(live, log):
    live.run("until=prepare")
    append(log, 40, 5)
    assert live.run("until=extract") == ["prepare", "fetch", "extract"] and rows_of(live) == 45
    append(log, 45, 5)
    assert live.run("until=extract") == []
    assert live.run("until=prepare", "redo=prepare") == ["prepare"] and rows_of(live) == 50


def test_evaluation_samples_as_the_logs_did_unless_it_is_set(live, log):
    log.unlink()
    append(log, 0, 40, temperature=0.7)
    live.run("model.top_p=0.9", "train.max_steps=1")
    figures = read_json(live.folder / "evaluation.json")
    assert (figures["temperature"], figures["top_p"]) == (0.7, 0.9)
    assert live.but("evaluate.temperature=0").artifacts().evaluation_split.sampling.temperature == 0


def test_a_copy_of_a_draft_is_measured_only_on_sessions_that_it_and_its_start_have_not_seen(
    live, log, command, tmp_path
):
    live.run("train.max_steps=1")
    seen = [json.loads(line) for line in command("inspect", live.folder, "--json")[1].splitlines()]
    choosing = live.artifacts().evaluation_split.samples.choosing()
    unseen = {each["id"] for each in seen if each["held_out"]} - choosing
    append(tmp_path / "later.jsonl", 100, 20)
    later = live.but(f"data.path={tmp_path}/later.jsonl", f"train.init_from={live.folder}/draft")
    later.run("train.max_steps=1")
    assert command("export", live.folder, tmp_path / "out", "--draft", live.folder / "draft")[0] == 0
    assert b"Question" not in (tmp_path / "out/trained_on.json").read_bytes()

    elsewhere = Job(tmp_path / "other", *live.overrides, f"evaluate.path={log}").evaluating(tmp_path / "out")
    elsewhere.run()
    assert set(elsewhere.artifacts().evaluation_split.ids) == unseen
    assert read_json(elsewhere.folder / "evaluation.json")["samples"] == len(unseen) > 0
    assert f"{40 - len(unseen)} left out" in elsewhere.summary()["Data"]

    trained = next(each["row"] for each in seen if not each["held_out"])
    append(tmp_path / "trained.jsonl", trained - 1, 1)
    with pytest.raises(Refusal, match="Give new prompts"):
        elsewhere.run(f"evaluate.path={tmp_path}/trained.jsonl")


@pytest.mark.parametrize(("id", "is_known"), [("session-{:04}", True), ("{}", False)])
def test_a_trained_session_is_known_by_its_id_after_a_summary_unless_that_is_a_counter(
    live, log, tmp_path, id, is_known
):
    log.unlink()
    for number in range(1, 41):
        append(log, number, 1, session_id=id.format(number))
        append(tmp_path / "later.jsonl", 100 + number, 1, session_id=id.format(number))
    live.run("train.max_steps=1")
    verdict = read_json(live.folder / "evaluation.json")["samples"]
    later = Job(tmp_path / "other", *live.overrides, f"evaluate.path={tmp_path}/later.jsonl")
    later = later.but("evaluate.max_samples=40").evaluating(live.folder / "draft")
    later.run("until=prepare")
    assert len(later.artifacts().evaluation_split.ids) == (verdict if is_known else 40)


@pytest.mark.parametrize("way", ["in place", "exported", "exported by its own release"])
def test_a_draft_of_an_earlier_release_is_not_measured_on_what_it_was_trained_on(
    tmp_path, monkeypatch, command, way
):
    unpack("format2.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path / "run", *RELEASED, "shards.dtype=fp8")
    old = job.artifacts().samples_folder
    trained = SampleSet(old).ids(held_out=False)
    draft = (job.folder / "draft").resolve()
    if way == "exported by its own release":
        draft = shutil.copytree(draft, tmp_path / "out")
    shutil.copy("chats.jsonl", "old.jsonl")
    with (tmp_path / "chats.jsonl").open("a") as file:
        file.write(tiny.save_conversations(tmp_path / "more.jsonl", 10, seed=2).read_text())
    job.run("until=prepare", "redo=prepare")
    assert command("clean", job.folder, old, "--yes")[0] == 0
    if way == "exported":
        assert command("export", job.folder, tmp_path / "out", "--draft", draft)[0] == 0
        draft = tmp_path / "out"
        job = Job(tmp_path / "elsewhere", *job.overrides)
    job = job.but("evaluate.path=old.jsonl", "evaluate.max_samples=100").evaluating(draft)
    job.run("until=prepare")
    assert job.artifacts().evaluation_split.samples.summary["seen"] == len(trained)
