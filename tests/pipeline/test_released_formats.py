"""A run folder that a release wrote resumes in every later one.

Never write the archives anew. If this fails, a stored file needs a migration, or a new setting has entered
a fingerprint: see settings/inputs.py. `format1_killed.tar.xz` has a model, its data, and two runs of the same
release that SIGKILL ended: one during extraction, and one in its second round under a disk budget.
"""

import json

import pytest

from eagle3pipe.pipeline.status import run_status
from eagle3pipe.pipeline.upkeep import verify_shards
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.metrics import metrics_path
from tests.pipeline.proxy import proxied
from tests.pipeline.runs import RELEASED, Job, unpack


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


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    unpack("format1_killed.tar.xz", folder := tmp_path_factory.mktemp("killed"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield lambda name, *more: Job(
            folder / name, *RELEASED, "evaluate.max_samples=3", "engine.keep=true", *more
        )


def test_a_run_that_was_killed_in_extraction_redoes_no_answer_and_no_shard(killed):
    job, generated = killed("extracting", "engine.concurrency=1", "until=extract"), []
    before, splits = job.shard_files(), (job.artifacts().training, job.artifacts().evaluation)
    unanswered = [
        sample.input_ids
        for split in splits
        for sample in map(split.samples.get, split.ids)
        if split.known_tokens(sample) is None
    ]
    assert len(before) >= 4 and 0 < len(unanswered) < 30

    def note(request, _reply):
        if request.get("stop_token_ids"):
            generated.append(request["prompt"])

    with proxied(job, note) as watched:
        assert watched.run() == ["extract"]
    assert sorted(generated) == sorted(unanswered) and job.shard_files().items() > before.items()
    job.assert_each_sample_is_stored_once()


def test_a_run_that_was_killed_in_a_later_round_redoes_no_shard_and_no_step(killed, caplog):
    job = killed(
        "rounds", "shards.disk_budget=130kB", "train.epochs=1", "train.batch_tokens=128", "until=train"
    )
    at = job.artifacts()
    before, position = at.training.store.shards(), read_position(at.training_folder)
    steps = metrics_path(at.training_folder).read_text()
    assert position.round == 1 and {shard.state for shard in before} == {"ready", "retired"}
    assert job.run() == ["train"]
    assert f"Resuming from step {position.step}." in caplog.text
    later = metrics_path(at.training_folder).read_text().removeprefix(steps)
    assert (
        min(line["step"] for line in map(json.loads, later.splitlines()) if line["kind"] == "train")
        == position.step + 1
    )
    after = at.training.store.shards()[: len(before)]
    assert [shard.checksum for shard in after] == [shard.checksum for shard in before]
    assert caplog.text.count("Round ") == 1
    job.assert_each_sample_is_stored_once()
    job.assert_each_sample_was_trained_on_once_an_epoch()
