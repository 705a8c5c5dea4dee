"""The verdict that stands, and one command that is repeated as its data changes."""

import json
import logging
import re
import shutil

import pytest

from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.report.drift import refreshes
from eagle3pipe.report.page import write_report
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.files import read_json
from tests import tiny
from tests.pipeline.runs import RELEASED, Job, once_extracted, unpack
from tests.training.runs import flip_bit, spoilt

pytestmark = pytest.mark.slow

FINETUNE = ["+recipe=finetune", "data.general_share=0"]
LEARNS = ["data.max_samples=null", "train.lr=2e-2", "train.train_head=true", "train.epochs=6"]


def resolved(job):
    with job.opened() as run:
        return run.settings


def start_of(job):
    return resolved(job).train.init_from


def served(job, command):
    return next(each for each in json.loads(command("drafts", job.folder, "--json")[1]) if each["best"])[
        "path"
    ]


@pytest.fixture(scope="module")
def week_one(inputs, finished, tmp_path_factory):
    """A fine-tune that beat its start, a useless public draft."""
    folder = tmp_path_factory.mktemp("weekly")
    public = spoilt(finished.folder / "draft", folder / "public")
    logs = tiny.save_conversations(folder / "logs.jsonl", 120)
    job = Job(
        folder / "run", *inputs, *FINETUNE, *LEARNS, f"model.public_draft={public}", f"data.path={logs}"
    )
    job.run()
    assert "it beats the baseline" in job.summary()["Verdict"]
    return job


@pytest.fixture
def weekly(week_one, tmp_path):
    shutil.copytree(week_one.folder, tmp_path / "run", symlinks=True)
    logs = shutil.copy(week_one.settings().data.path, tmp_path / "logs.jsonl")
    return Job(tmp_path / "run", *week_one.overrides, f"data.path={logs}")


def test_the_verdict_prompts_choose_no_weights(week_one):
    at = week_one.artifacts()
    choosing = at.evaluation_split.samples.choosing()
    assert choosing and set(read_json(at.training_folder / "job.json")["validation_ids"]) == choosing
    figures = read_json(week_one.folder / "evaluation.json")
    assert (
        figures["samples"] == figures["baseline"]["samples"] == len(at.evaluation_split.ids) - len(choosing)
    )
    assert "chosen on" not in str(week_one.summary())


def test_measuring_the_loser_on_other_prompts_leaves_the_winner_to_be_exported(weekly, command, tmp_path):
    winner, public = weekly.artifacts().draft_folder, start_of(weekly)
    prompts = tiny.save_conversations(tmp_path / "prompts.jsonl", 6, seed=5)
    alone = weekly.but(f"evaluate.path={prompts}").evaluating(public)
    alone.run()
    summary = alone.summary()
    assert "stays the draft to serve" in summary["Verdict"].partition(f"comparison is {public}")[0]
    with alone.opened() as run:
        write_report(run)
    assert re.findall(
        r'class="best">\s*<td class="text">(\S+)', (weekly.folder / "report.html").read_text()
    ) == [winner.name]
    assert str(winner) in summary["Serve it"] and served(weekly, command) == str(winner)
    assert command("export", weekly.folder, tmp_path / "out")[0] == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == (winner / "model.safetensors").read_bytes()


def test_on_new_data_it_goes_on_from_the_winner_and_resumes_from_that(weekly, command, tmp_path, caplog):
    def fail():
        raise KeyboardInterrupt

    public, winner = weekly.settings().model.public_draft, str(weekly.artifacts().draft_folder)
    assert weekly.run() == [] and start_of(weekly) == public
    command("clean", weekly.folder, "--yes")
    logging.getLogger("eagle3pipe").propagate = True  # to caplog; the command has turned that off
    tiny.save_conversations(tmp_path / "logs.jsonl", 60, seed=2)
    weekly = weekly.but("train.lr=10", "train.epochs=1", "train.max_steps=2")  # which ruins the draft
    with pytest.raises(KeyboardInterrupt), once_extracted(1, fail):
        weekly.run()
    assert f"Training starts from {winner}: the data has changed" in caplog.text
    weekly.evaluating(public).run()
    weekly.run()
    assert read_json(weekly.folder / "evaluation.json")["baseline"]["name"] in winner
    assert weekly.run() == [] and start_of(weekly.but("train.lr=1e-3")) == winner
    assert "contents of " + public not in caplog.text

    loser = weekly.artifacts().draft_folder
    prompts = tiny.save_conversations(tmp_path / "prompts.jsonl", 3, seed=5)
    weekly.but(f"evaluate.path={prompts}").evaluating(loser).run()
    assert served(weekly, command) == winner
    first, second = refreshes(RunFolder(RunRecord.load(weekly.folder)))
    assert first.winner == "new" != second.winner and first.old < first.new and second.old > second.new
    weekly.run()
    with weekly.opened() as run:
        write_report(run)
    assert f"{first.new:.3f}" in (weekly.folder / "report.html").read_text().partition('id="refreshes"')[2]

    tiny.save_conversations(tmp_path / "logs.jsonl", 60, seed=3)
    link = weekly.folder / "draft"
    plain = resolved(weekly.but("train.finetune=false", f"train.init_from={link}"))
    assert link.resolve() == loser and start_of(weekly) == winner
    assert plain.train.init_from == plain.evaluate.baseline == winner
    assert resolved(weekly.but(f"evaluate.baseline={link}")).evaluate.baseline == winner


def test_another_start_begins_anew(weekly, tmp_path):
    tiny.save_conversations(tmp_path / "logs.jsonl", 60, seed=2)
    moved = shutil.copytree(weekly.settings().model.public_draft, tmp_path / "moved")
    job = weekly.but(f"train.init_from={moved}")
    assert start_of(job) == str((job.folder / "draft").resolve())
    flip_bit(moved / "model.safetensors", -4000)
    assert start_of(job) == str(moved)


def test_a_folder_of_an_earlier_release_keeps_its_verdict_and_moves_on_to_its_winner(
    tmp_path, monkeypatch, command
):
    unpack("format2.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    first = Job(tmp_path / "run", *RELEASED, "shards.dtype=fp8")
    job = first.but("+recipe=finetune", "train.init_from=run/draft", "train.lr=1e-3")
    winner = served(job, command)
    assert first.evaluating("./outside").run() == []
    assert served(job, command) == winner != start_of(job)
    tiny.save_conversations(tmp_path / "chats.jsonl", 30, seed=2)
    assert start_of(job) == winner
