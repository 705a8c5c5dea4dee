"""After a log is deleted, `clean` leaves nothing of it in the run folder, and all work on the others."""

import gzip
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
from array import array
from itertools import count
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.manage.status import run_status
from eagle3pipe.report.page import write_report
from eagle3pipe.store.answers import WrittenTurn
from eagle3pipe.store.lost_answers import loss_mark
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.files import size_of, write_json
from flows.cli import main
from tests.pipeline.runs import RELEASED, Job, unpack

SECRET = "Zanzibar"


def write_log(path, word, rows=20):
    """The word is in each prompt, answer and label, in a field's name, and in a row that is rejected."""
    extras = {"source": word, word: "This field is not read."}
    lines = [{"prompt": f"{number} {word}?", "answer": f"{word} {number}"} | extras for number in range(rows)]
    lines.append({"messages": [{"role": word, "content": "?"}]})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def logs(tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    write_log(folder / "week1.jsonl", SECRET)
    write_log(folder / "week2.jsonl", "Tuesday")
    return folder


@pytest.fixture
def job(llama, logs, tmp_path):
    settings = "data.held_out=0.3", "train.epochs=1", "engine.keep=true"
    return Job(tmp_path / "run", f"model.path={llama}", f"data.path={logs}", *settings)


@pytest.fixture(scope="module")
def secret_ids(llama):
    return Tokenizer.from_file(str(llama / "tokenizer.json")).encode(SECRET).ids


@pytest.fixture
def traces(secret_ids):
    """The files of a folder that hold the secret: as text, as packed token ids, or as a JSON list."""
    forms = [SECRET.encode(), array("I", secret_ids).tobytes()]
    pattern = re.compile(b"|".join([*map(re.escape, forms), rb",\s*".join(b"%d" % id for id in secret_ids)]))

    def search(folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        return {str(path.relative_to(folder)) for path in files if pattern.search(path.read_bytes())}

    return search


def extract(job):
    """Leave the data as a finished run would, without the time of a training."""
    worked = job.run("until=extract")
    Snapshot(job.folder).release(["train"])
    return worked


def splits_of(job):
    artifacts = job.artifacts()
    return artifacts.training_split, artifacts.evaluation_split


def stored_work(splits, sample_ids):
    """The bytes of these samples' states as they are stored, and their answers."""
    work = {}
    for split in splits:
        for sample_id, (place,) in split.store.locate(sample_ids).items():
            sequence = split.store.reader(place.shard).read_as_stored(place.index)
            scales = None if sequence.scales is None else sequence.scales.tobytes()
            states = sequence.states.tobytes(), scales
            work[split.held_out, sample_id] = states, split.answers.get(sample_id)
    return work


def ids_from(splits, name):
    return {sample.id for split in splits for sample in split.samples if name in sample.source}


def stored_ids(folder):
    stores = map(ShardStore.open, folder.glob("shards/*"))
    return {each for store in stores for shard in store.shards() for each in shard.sample_ids}


def inspected(command, folder):
    return [json.loads(line) for line in command("inspect", folder, "--json")[1].splitlines()]


@pytest.mark.parametrize(
    "overrides", [["data.responses=generate"], ["data.responses=keep", "shards.dtype=fp8"]], ids=str
)
def test_nothing_of_a_deleted_log_stays_and_a_compressed_one_keeps_its_work(
    job, logs, overrides, command, traces
):
    job = job.but(*overrides)
    job.run()
    with job.opened() as run:
        write_report(run)
    splits = splits_of(job)
    surviving = ids_from(splits, "week2")
    work = stored_work(splits, surviving)
    drafts = command("drafts", job.folder, "--json")
    assert {"samples", "answers", "shards", "rejected.jsonl", "examples.html"} <= {
        name.split("/")[0] for name in traces(job.folder)
    }

    (logs / "week1.jsonl").unlink()
    (logs / "archive.jsonl.gz").write_bytes(gzip.compress((logs / "week2.jsonl").read_bytes()))
    (logs / "week2.jsonl").unlink()
    before = size_of(job.folder / "shards")
    status, output = command("clean", job.folder, "--yes")
    assert status == 0 and "Of deleted logs" in output
    assert traces(job.folder) == set()
    assert stored_work(splits, surviving) == work
    assert size_of(job.folder / "shards") < 0.7 * before

    assert run_status(job.folder)["samples"] == len(work)
    assert [sample["row"] for sample in inspected(command, job.folder)] == list(range(1, 21))
    assert command("drafts", job.folder, "--json") == drafts
    assert command("verify", job.folder)[0] == command("export", job.folder, logs.parent / "best")[0] == 0
    assert "Nothing is superseded" in command("clean", job.folder, "--yes")[1]

    shards = job.shard_files()
    write_log(logs / "week3.jsonl", "Friday")
    extract(job)
    job.assert_each_sample_is_stored_once()
    assert job.shard_files().items() > shards.items()


def test_week_after_week_only_the_logs_that_are_there_take_room(job, logs, command, traces):
    job.run()
    (logs / "week1.jsonl").unlink()
    write_log(logs / "week3.jsonl", "Friday")
    job.run()
    command("clean", job.folder, "--yes")
    assert traces(job.folder) == set() and job.run() == []
    job.assert_each_sample_is_stored_once()
    assert len(list(job.folder.glob("checkpoints/*"))) == 1 and len(list(job.folder.glob("drafts/*"))) == 2

    for log in list(logs.iterdir()):
        log.unlink()
    command("clean", job.folder, "--yes")
    assert not list(job.folder.glob("shards/*/shard-*")) and not list(job.folder.glob("samples/*/*"))
    assert run_status(job.folder)["samples"] == 0
    assert len(json.loads(command("drafts", job.folder, "--json")[1])) == 2


def test_a_sample_lives_while_any_of_its_rows_does(job, logs, command):
    extract(job)
    rows = (logs / "week1.jsonl").read_text().splitlines()[:-1]
    (logs / "week1.jsonl").unlink()
    (logs / "week3.jsonl").write_text("".join(row.replace("{", '{"id": 7, ') + "\n" for row in rows))
    extract(job)
    shards = job.shard_files()
    command("clean", job.folder, "--yes")
    assert job.shard_files() == shards and extract(job) == []


@pytest.mark.parametrize("responses", ["generate", "keep"])
def test_a_sample_lives_in_a_row_that_repeated_it(job, logs, responses, command):
    job = job.but(f"data.responses={responses}")
    rows = (logs / "week1.jsonl").read_text().splitlines()[:-1]
    (logs / "week2.jsonl").write_text("".join(row.replace("{", '{"id": 7, ') + "\n" for row in rows))
    extract(job)
    shards = job.shard_files()
    (logs / "week1.jsonl").unlink()
    command("clean", job.folder, "--yes")
    assert job.shard_files() == shards


def test_an_unfinished_run_keeps_its_own_samples_only(job, logs, command, traces):
    extract(job)
    (logs / "week1.jsonl").unlink()
    job.run("until=extract")
    (logs / "week2.jsonl").unlink()
    assert "An unfinished run keeps" in command("clean", job.folder, "--yes")[1]
    assert traces(job.folder) == set()
    assert job.run("until=extract") == [] and len(inspected(command, job.folder)) == 20


def test_logs_that_a_run_has_found_elsewhere_are_not_deleted(job, logs, command, traces):
    extract(job)
    moved = logs.rename(logs.with_name("moved"))
    logs.mkdir()
    assert extract(job.but(f"data.path={moved}")) == []
    assert "Nothing is superseded" in command("clean", job.folder, "--yes")[1]
    (moved / "week1.jsonl").unlink()
    command("clean", job.folder, "--yes")
    assert traces(job.folder) == set() and len(inspected(command, job.folder)) == 20


def test_a_log_that_is_restored_is_read_again(job, logs, command):
    extract(job)
    (logs / "week1.jsonl").unlink()
    command("clean", job.folder, "--yes")
    write_log(logs / "week1.jsonl", SECRET)
    assert extract(job) == ["prepare", "extract"]
    assert len(inspected(command, job.folder)) == 40
    job.assert_each_sample_is_stored_once()


def test_retired_and_damaged_shards_and_every_other_copy_of_an_answer_are_reached(
    job, logs, command, traces, secret_ids
):
    extract(job)
    budget = f"shards.disk_budget={size_of(job.folder / 'shards') * 3 // 4}"
    job = Job(job.folder.with_name("budget"), *job.overrides, budget)
    job.run()
    training, evaluation = splits = splits_of(job)
    dead, surviving = ids_from(splits, "week1"), ids_from(splits, "week2")
    answers = {each: training.answers.get(each) for each in surviving}
    assert any(shard.state == "retired" for shard in training.store.shards())
    for shard in evaluation.store.shards():
        with evaluation.store.path(shard.name).open("r+b") as file:
            file.write(b"damaged header")
    training.answers.turns.add(min(dead), [1], WrittenTurn(secret_ids, False))
    training.record_set_aside({min(dead): f"cannot read {SECRET}"})
    shutil.copy(evaluation.answers.path, loss_mark(evaluation.answers.path))
    (measured,) = job.folder.glob("evaluations/*")
    write_json(measured / "trial-0.json", {"replies": [{"answer": secret_ids}]})
    shutil.copytree(training.samples.folder, job.folder / "samples" / f"{'0' * 16}.partial")

    (logs / "week1.jsonl").unlink()
    assert command("clean", job.folder, "--yes")[0] == 0
    assert traces(job.folder) == set()
    write_log(logs / "week3.jsonl", "Friday")
    job.run()
    job.assert_each_sample_is_stored_once()
    job.assert_each_sample_was_trained_on_once_an_epoch()
    assert {each: training.answers.get(each) for each in surviving} == answers


def clean_until_killed(folder, changes):
    """Run `clean`, and kill it just before it renames or removes one file more than that."""
    made = count()

    def kill_when_due(event, _):
        if event in ("os.rename", "os.remove") and next(made) == changes:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_when_due)
    main(["clean", str(folder), "--yes"])


@pytest.mark.slow
def test_a_kill_at_any_point_loses_nothing_and_the_next_clean_finishes(job, logs, command, traces):
    write_log(logs / "week1.jsonl", SECRET, rows=4)
    write_log(logs / "week2.jsonl", "Tuesday", rows=4)
    extract(job)
    (logs / "week1.jsonl").unlink()
    extract(job)
    surviving = ids_from(splits_of(job), "week2")
    work = stored_work(splits_of(job), surviving)
    original = job.folder.rename(job.folder.with_name("original"))
    resumed = Job(job.folder.with_name("resumed"), *job.overrides)
    for changes in count():
        shutil.copytree(original, job.folder, symlinks=True)
        process = multiprocessing.get_context("fork").Process(
            None, clean_until_killed, args=(job.folder, changes)
        )
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        shutil.copytree(job.folder, resumed.folder, symlinks=True)
        artifacts = resumed.artifacts()
        artifacts.repair()
        assert not artifacts.needs_engine
        assert command("clean", job.folder, "--yes")[0] == 0
        assert traces(job.folder) == set()
        assert stored_work(splits_of(job), surviving) == work
        shutil.rmtree(job.folder)
        shutil.rmtree(resumed.folder)
    assert changes > 20


@pytest.mark.parametrize("trouble", ["missing", "unmounted", "cut off"])
def test_samples_stay_if_their_logs_cannot_be_checked_unless_the_user_knows_better(
    job, logs, trouble, command, traces, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "is_mount", lambda path: path == logs and trouble == "unmounted")
        extract(job)
    shards = job.shard_files()
    week1 = (logs / "week1.jsonl").read_bytes()
    shutil.rmtree(logs)
    if trouble != "missing":
        logs.mkdir()
    if trouble == "cut off":  # as while logrotate compresses it
        (logs / "week1.jsonl.gz").write_bytes(gzip.compress(week1)[:30])
    output = command("clean", job.folder, "--yes")[1]
    assert f"The samples of {logs} stay" in output and job.shard_files() == shards
    command("clean", job.folder, "--yes", "--assume-deleted")
    assert traces(job.folder) == set()


def test_the_rejected_rows_of_data_that_gave_no_samples_go_too(job, logs, command, traces):
    (logs / "week2.jsonl").unlink()
    write_log(logs / "week1.jsonl", SECRET, rows=0)
    with pytest.raises(Exception, match="gave no sample"):
        job.run()
    assert "rejected.jsonl" in traces(job.folder)
    (logs / "week1.jsonl").unlink()
    command("clean", job.folder, "--yes")
    assert traces(job.folder) == set()


@pytest.mark.parametrize("new_log", ["later.jsonl", "chats.jsonl"])
def test_an_earlier_release_s_samples_go_once_their_log_has_been_replaced(
    new_log, tmp_path, monkeypatch, command
):
    """Under the same name, only the user can tell whether it was."""
    unpack("format2.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path / "run", *RELEASED, f"data.path=./{new_log}", "until=prepare")
    drafts = command("drafts", job.folder, "--json")
    rows = (tmp_path / "chats.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "chats.jsonl").unlink()
    shards, stored = job.shard_files(), stored_ids(job.folder)
    sets = map(SampleSet, job.folder.glob("samples/*/"))
    earlier = {sample.id for samples in sets for sample in samples if sample.source == "chats.jsonl"}
    assert "--assume-deleted" in command("clean", job.folder, "--yes")[1] and job.shard_files() == shards

    (tmp_path / new_log).write_text("".join(rows[len(rows) // 2 :]))
    job.run()
    if new_log == "chats.jsonl":
        assert "--assume-deleted" in command("clean", job.folder, "--yes")[1] and job.shard_files() == shards
        command("clean", job.folder, "--yes", "--assume-deleted")
    else:
        command("clean", job.folder, "--yes")
    dead = earlier - ids_from(splits_of(job), new_log)
    assert dead and stored_ids(job.folder) == stored - dead != stored
    assert dead.isdisjoint(
        each for path in job.folder.glob("samples/*/") for each in SampleSet(path).all_ids()
    )
    assert not (job.folder / "report.html").exists()
    assert not any(json.loads(path.read_text())["examples"] for path in job.folder.glob("*/*/replayed.json"))
    assert command("drafts", job.folder, "--json") == drafts
