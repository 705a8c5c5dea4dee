"""A run folder that a release wrote resumes in every later one.

Never write the archives anew. If this fails, a stored file needs a migration, or a new setting has entered
a fingerprint.

- `format1.tar.xz` has a finished run of the first release, without its model and data.
- `format1_killed.tar.xz` has a model, its data, and two runs that SIGKILL ended: one during extraction, and
  one in its second round under a disk budget.
- `format2.tar.xz` has a run of the second release with FP8 shards, after three commands: a training, an
  `evaluate` of a draft from elsewhere, and a fine-tune of the first draft.
- `format2_killed.tar.xz` has a run that SIGKILL ended in the midst of the second of its rounds.

`released_outputs.json` has what the second release's commands printed for each of these run folders.
"""

import io
import json
import re
from pathlib import Path

import pytest

from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.metrics import metrics_path
from eagle3pipe.store.record import RunRecord
from tests.pipeline.proxy import proxied
from tests.pipeline.runs import RELEASED, Job, unpack
from tests.training.runs import edit_json

OUTPUTS = json.loads(Path(__file__).with_name("released_outputs.json").read_text())

# The overrides of each folder's last command.
IN_ROUNDS = ["evaluate.max_samples=3", "engine.keep=true", "train.epochs=1"]
FINETUNE = ["+recipe=finetune", "train.init_from=run/draft", "train.lr=1e-3"]
FINISHED = {
    "format1/run": ["train.checkpoint_every=2"],
    "format2/run": ["shards.dtype=fp8", *FINETUNE],
}
COMMANDS = {
    **FINISHED,
    "format1_killed/extracting": ["evaluate.max_samples=3", "engine.keep=true", "engine.concurrency=1"],
    "format1_killed/rounds": [*IN_ROUNDS, "shards.disk_budget=130kB", "train.batch_tokens=128"],
    "format2_killed/killed": [
        *IN_ROUNDS,
        "shards.disk_budget=100kB",
        "train.batch_tokens=64",
        "train.checkpoint_every=2",
    ],
}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Unpacks an archive into the working directory, and returns the command of one of its run folders."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO())  # so that `clean` gets no confirmation

    def job_of(name):
        archive, folder = name.split("/")
        unpack(f"{archive}.tar.xz", tmp_path)
        return Job(tmp_path / folder, *RELEASED, *COMMANDS[name])

    return job_of


@pytest.fixture
def printed(command):
    """The output of a command that succeeds, with paths relative to the working directory."""

    def run(*arguments):
        status, output = command(*arguments)
        assert status == 0, output
        return output.replace(f"{Path.cwd()}/", "")

    return run


def files(folder, *patterns):
    """Each with its content and time of writing."""
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def result_names(folder):
    """The fingerprints of a run folder's results, and its model loads."""
    kinds = ["target", "samples", "answers", "shards", "checkpoints", "drafts", "evaluations", "loads"]
    paths = [path for kind in kinds for path in folder.glob(f"{kind}/*")]
    return {f"{path.parent.name}/{path.name}" for path in paths if path.suffix != ".json"}


def result_files(folder):
    """Without the records that a move of the folder changes: a shard's time, and the model's path."""
    found = files(folder, "*/*/**/*", "answers/*")
    for path in [*folder.glob("shards/*/shard-*.json"), *folder.glob("target/*/target.json")]:
        del found[path]
    return found


def has_all_of(found, pinned):
    """Later releases may add keys to a JSON output."""
    return {key: found.get(key, "missing") for key in pinned} == pinned


def assert_shown_as_released(name, folder, printed):
    pinned = OUTPUTS[name]
    assert has_all_of(json.loads(printed("status", folder, "--json")), pinned["status"])
    drafts = json.loads(printed("drafts", folder, "--json"))
    for draft, pinned_draft in zip(drafts, pinned["drafts"], strict=True):
        assert has_all_of(draft, pinned_draft)
    samples = [json.loads(line) for line in printed("inspect", folder, "--json").splitlines()]
    assert len(samples) == pinned["inspected"]
    assert has_all_of(samples[0], pinned["first_inspected"])
    assert has_all_of(samples[-1], pinned["last_inspected"])


def listed_by_clean(folder, printed):
    """The names of what is kept, and of what is superseded."""
    kept, _, superseded = printed("clean", folder).partition("Superseded:")
    return [sorted(re.findall(r"B  (\S+)  ", part)) for part in (kept, superseded)]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_commands_that_only_read_print_what_they_did_and_write_nothing(name, released, printed):
    folder = released(name).folder
    (folder / "run.lock").touch()
    before = files(folder, "**/*")
    assert_shown_as_released(name, folder, printed)
    after = files(folder, "**/*")
    del before[folder / "run.lock"], after[folder / "run.lock"]  # `status` tries the lock
    assert after == before


@pytest.mark.parametrize("name", COMMANDS)
def test_verify_and_clean_find_what_they_did(name, released, printed):
    folder = released(name).folder
    before = result_files(folder)
    assert "shards are whole" in printed("verify", folder)
    assert listed_by_clean(folder, printed) == [OUTPUTS[name]["kept"], OUTPUTS[name]["superseded"]]
    assert result_files(folder).items() >= before.items()


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_has_nothing_left_to_do(name, released, printed):
    job = released(name)
    names, before = result_names(job.folder), result_files(job.folder)
    assert job.run() == []
    assert result_names(job.folder) == names
    assert result_files(job.folder).items() >= before.items()
    assert has_all_of(json.loads((job.folder / "evaluation.json").read_text()), OUTPUTS[name]["evaluation"])
    assert_shown_as_released(name, job.folder, printed)
    assert listed_by_clean(job.folder, printed) == [OUTPUTS[name]["kept"], OUTPUTS[name]["superseded"]]
    job.assert_each_sample_was_trained_on_once_an_epoch()


def test_the_earlier_commands_of_a_folder_have_nothing_left_to_do(released):
    finetune = released("format2/run")
    first = Job(finetune.folder, *RELEASED, "shards.dtype=fp8")
    names, before = result_names(first.folder), result_files(first.folder)
    for job in (first, first.evaluating("./outside"), finetune):
        assert job.run() == []
    assert result_names(first.folder) == names
    assert result_files(first.folder).items() >= before.items()


@pytest.mark.parametrize("name", FINISHED)
def test_export_copies_the_best_draft(name, released, printed, tmp_path):
    printed("export", released(name).folder, "exported")
    best = tmp_path / OUTPUTS[name]["drafts"][0]["path"]
    weights = "model.safetensors"
    assert (tmp_path / "exported" / weights).read_bytes() == (best / weights).read_bytes()
    config = json.loads((best / "config.json").read_text())
    config["speculators_config"]["verifier"]["name_or_path"] = None  # it was the target's local path
    assert json.loads((tmp_path / "exported/config.json").read_text()) == config
    assert (tmp_path / "exported/README.md").exists()


@pytest.mark.parametrize("name", FINISHED)
def test_an_old_draft_has_the_settings_of_its_own_command_whatever_came_later(name, released):
    job = released(name)
    edit_json(job.folder / "settings.json", lambda last: last["train"].update(epochs=77))
    manifest = RunFolder(RunRecord.load(job.folder)).manifest((job.folder / "draft").resolve())
    assert manifest.command.settings["train"]["epochs"] == job.settings().train.epochs


def test_clean_removes_only_what_is_superseded(released, printed):
    job = released("format2/run")
    names = result_names(job.folder)
    printed("clean", job.folder, "--yes")
    assert result_names(job.folder) == names - set(OUTPUTS["format2/run"]["superseded"])
    assert job.run() == []
    assert_shown_as_released("format2/run", job.folder, printed)


def test_a_checkpoint_of_format_1_resumes_and_its_draft_is_measured_as_before(stored, caplog):
    before = json.loads((stored.folder / "evaluation.json").read_text())
    assert stored.run("redo=evaluate") == ["evaluate"]
    assert json.loads((stored.folder / "evaluation.json").read_text())["drafts"] == before["drafts"]
    (max(stored.folder.glob("checkpoints/*/step-*")) / "checkpoint.json").unlink()
    assert stored.run("until=train") == ["train"] and "Resuming from step" in caplog.text


def test_a_run_that_was_killed_in_extraction_redoes_no_answer_and_no_shard(released):
    job = released("format1_killed/extracting").but("until=extract")
    generated = []
    before = job.shard_files()
    splits = job.artifacts().training_split, job.artifacts().evaluation_split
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


@pytest.mark.parametrize(
    ("name", "rounds_left"), [("format1_killed/rounds", 1), ("format2_killed/killed", 2)]
)
def test_a_run_that_was_killed_in_a_later_round_redoes_no_shard_and_no_step(
    name, rounds_left, released, caplog
):
    job = released(name).but("until=train")
    names = result_names(job.folder)
    [training] = job.folder.glob("checkpoints/*/")
    position = read_position(training)
    steps = metrics_path(training).read_text()
    before = job.artifacts().training_split.store.shards()
    assert position.round == 1 and {shard.state for shard in before} == {"ready", "retired"}

    assert job.run() == ["train"]
    assert f"Resuming from step {position.step}." in caplog.text
    later = map(json.loads, metrics_path(training).read_text().removeprefix(steps).splitlines())
    assert min(line["step"] for line in later if line["kind"] == "train") == position.step + 1
    after = job.artifacts().training_split.store.shards()[: len(before)]
    assert [shard.checksum for shard in after] == [shard.checksum for shard in before]
    assert caplog.text.count("Round ") == rounds_left
    assert all(new.startswith("loads/") for new in result_names(job.folder) - names)
    job.assert_each_sample_is_stored_once()
    job.assert_each_sample_was_trained_on_once_an_epoch()


def test_a_killed_run_resumes_although_its_log_has_grown(released):
    job = released("format2_killed/killed")
    with Path("chats.jsonl").open("a") as log:
        log.write(json.dumps({"prompt": "One more."}) + "\n")
    assert job.run("until=prepare") == []
