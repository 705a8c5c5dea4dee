"""A run folder that a release wrote resumes in every later one.

Never write `format1.tar.xz` anew. If this fails, a stored file needs a migration, or a new setting has
entered a fingerprint: it must stay out while it has its default. Model and data are absent on purpose.
"""

import json
import tarfile
from pathlib import Path

import pytest

from eagle3pipe.pipeline.status import run_status
from eagle3pipe.pipeline.upkeep import verify_shards
from tests.pipeline.runs import Job

COMMAND = [
    "model.path=./model",
    "data.path=./chats.jsonl",
    "draft.vocab_size=32",
    "draft.heads=1",
    "draft.head_dim=16",
    "draft.mlp_size=16",
    "train.checkpoint_every=2",
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Job(tmp_path / "run", *COMMAND)


def test_a_finished_run_of_format_1_has_nothing_left_to_do(stored):
    assert stored.run() == []
    assert not verify_shards(stored.folder)[1] and run_status(stored.folder)["samples"] == 8
    stored.assert_each_sample_was_trained_on_once_an_epoch()
    at = stored.artifacts()
    assert all(at.training.answers.get(each) for each in at.training.ids)


def test_its_checkpoint_resumes_and_its_draft_is_measured_as_before(stored, caplog):
    before = json.loads((stored.folder / "evaluation.json").read_text())
    assert stored.run("redo=evaluate") == ["evaluate"]
    assert json.loads((stored.folder / "evaluation.json").read_text())["drafts"] == before["drafts"]
    (max(stored.folder.glob("checkpoints/*/step-*")) / "checkpoint.json").unlink()
    assert stored.run("until=train") == ["train"] and "Resuming from step" in caplog.text
