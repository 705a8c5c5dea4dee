"""`drafts` and `export`, and a warm start from the folder's own draft."""

import filecmp
import json
import shutil
from datetime import date
from pathlib import Path

import pytest
from huggingface_hub import constants

from eagle3pipe.drafts.eagle3.draft import Draft
from eagle3pipe.drafts.eagle3.layer_ids import KEY
from eagle3pipe.drafts.io.given import find_draft, find_warm_start
from eagle3pipe.pipeline import evaluating
from eagle3pipe.pipeline.preflight import context_of
from eagle3pipe.preflight.checks.drafts import check_window
from eagle3pipe.report.summary import summary_lines
from eagle3pipe.store.peer_to_peer import DISABLE, ON, PeerChoice
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json, write_json
from tests import tiny
from tests.pipeline.runs import Job
from tests.sglang.stored import as_published
from tests.training.runs import assert_same, flip_bit, spoilt

pytestmark = pytest.mark.slow

FURTHER = ["train.lr=1e-9", "train.max_steps=1"]


@pytest.fixture
def listed(command):
    return lambda job: json.loads(command("drafts", job.folder, "--json")[1])


@pytest.fixture(scope="module")
def further(finished, tmp_path_factory):
    """A folder whose second draft began as its first."""
    folder = shutil.copytree(finished.folder, tmp_path_factory.mktemp("further") / "run", symlinks=True)
    job = Job(folder, *finished.overrides, *FURTHER, f"train.init_from={folder / 'draft'}")
    assert job.run() == ["prepare", "train", "export", "evaluate"]
    return job


@pytest.fixture
def two(further, tmp_path):
    folder = shutil.copytree(further.folder, tmp_path / "two", symlinks=True)
    return Job(folder, *further.overrides, f"train.init_from={folder / 'draft'}")


def test_a_warm_start_from_the_folders_own_link_is_resolved_once(further, two, finished, caplog):
    assert further.run() == [] and two.run(f"train.init_from={two.folder}/../two/draft/") == []
    assert f"Training starts from {two.folder}/drafts/" in caplog.text
    assert (two.folder / "draft").resolve().name != finished.artifacts().draft_folder.name


def test_a_warm_start_that_the_first_release_began_from_the_link_is_not_trained_again(two, finished):
    link, latest = two.folder / "draft", (two.folder / "draft").resolve()
    (two.folder / "init_from.json").unlink()
    for target in (two.folder / "drafts" / finished.artifacts().draft_folder.name, latest):
        link.unlink()
        link.symlink_to(target)
        if target != latest:
            find_warm_start(str(link), two.folder)  # all that it recorded
    assert two.run() == []


def test_drafts_lists_what_differs_also_after_the_trainings_are_cleaned_away(two, finished, listed, command):
    first, before = finished.artifacts().draft_folder.name, listed(two)
    by_start = {each["started_from"]: each for each in before}
    assert by_start[None]["name"] == first and by_start[None]["path"] == str(two.folder / "drafts" / first)
    assert by_start[first]["settings"] == {"train.lr": 1e-9, "train.max_steps": 1, "train.init_from": first}
    assert (
        by_start[first]["acceptance_length"] == read_json(two.folder / "evaluation.json")["acceptance_length"]
    )
    assert [(each["kind"], each["best"]) for each in before] == [("llama", True), ("llama", False)]
    assert "Removed" in command("clean", two.folder, "--yes")[1] and listed(two) == before
    assert "a draft with train.max_steps=null train.lr=0.003" in command("clean", two.folder)[1]
    assert "too few prompts to compare" in command("drafts", two.folder)[1]


def test_a_default_learning_rate_is_listed_by_its_value(copy, listed, command):
    job = copy.but("train.lr=null", "train.max_steps=1")
    job.run()
    default = job.settings().train.peak_lr(job.artifacts().target.hidden_size)
    rates = sorted(each["settings"]["train.lr"] for each in listed(job))
    assert rates == pytest.approx(sorted([3e-3, default]), rel=0.01)
    assert f"of {date.today()} (train.max_steps=1, train.lr={default:.3g})" in job.summary()["Verdict"]
    assert "null" not in command("drafts", job.folder)[1]


def test_a_score_on_other_prompts_is_shown_but_not_ranked(two, listed, command, tmp_path):
    prompts = tiny.save_conversations(tmp_path / "prompts.jsonl", 3, seed=5)
    best = listed(two)[0]
    two.but(f"evaluate.path={prompts}").evaluating(best["path"]).run()
    assert [(each["name"] == best["name"], each["ranked"], each["best"]) for each in listed(two)] == [
        (True, True, True),
        (False, False, False),
    ]
    assert "on other prompts" in command("drafts", two.folder)[1]
    assert "1 draft is not ranked" in command("export", two.folder, tmp_path / "out")[1]


def test_a_score_on_the_same_prompts_with_other_answers_is_called_that(two, listed, command):
    two.but("data.max_length=127").evaluating(listed(two)[0]["path"]).run()
    assert "[not ranked: the same prompts, answered with other" in command("drafts", two.folder)[1]


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_draft_and_its_export_are_one_row(copy, listed, command, tmp_path, server):
    before, out = listed(copy), tmp_path / "out"
    command("export", copy.folder, out, "--format", server)
    assert filecmp.cmp(out / "trained_on.json", copy.folder / "draft/trained_on.json")
    assert "evaluate" in copy.evaluating(out).run() and listed(copy) == before
    assert command("export", copy.folder, tmp_path / "again", "--draft", out)[0] == 0
    command("clean", copy.folder, before[0]["path"], "--yes")
    assert [(each["path"], each["best"]) for each in listed(copy)] == [(str(out), True)]


def test_an_export_is_real_files_with_a_card_that_holds_nothing_local(two, listed, command, tmp_path, llama):
    best, second = listed(two)
    two.run("engine.args=[--chat-template,/home/me/template.jinja]")
    for chosen, flags in ((best, []), (second, ["--draft", second["name"][:6]])):
        folder = tmp_path / "out" / chosen["name"]
        status, output = command("export", two.folder, folder, *flags)
        assert status == 0 and f'"model": "{folder}"' in output
        assert sorted(path.name for path in folder.iterdir() if not path.is_symlink()) == [
            "README.md",
            "config.json",
            "model.safetensors",
            "trained_on.json",
        ]
        assert (folder / "model.safetensors").read_bytes() == (
            two.folder / "drafts" / chosen["name"] / "model.safetensors"
        ).read_bytes()
        card = (folder / "README.md").read_text()
        wanted = (
            llama.name,
            "requests",
            f"{chosen['acceptance_length']:.3f}",
            "started from",
            "0.25.0",
        )
        assert [each for each in wanted if each not in card] == []
        assert str(tmp_path.parent) not in card and "/home/me" not in card and "chats" not in card
    shutil.rmtree(two.folder)
    assert Draft.load(folder).head.isfinite().all()


def test_an_export_overwrites_nothing_but_finishes_itself(two, listed, command, tmp_path):
    folder = tmp_path / "out"
    assert command("export", two.folder, folder)[0] == 0
    (folder / "config.json").rename(folder / "config.json.partial")
    assert command("export", two.folder, folder)[0] == 0 and len(list(folder.iterdir())) == 4
    (folder / "README.md").write_text("mine")
    for destination in (folder, folder / "README.md", two.folder):
        status, output = command("export", two.folder, destination)
        assert status == 2 and "nothing was written" in output
    assert (folder / "README.md").read_text() == "mine"
    status, output = command("export", two.folder, tmp_path / "other", "--draft", "nameless")
    assert status == 2 and listed(two)[0]["name"] in output


def test_an_export_is_served_with_the_moved_folders_choice_of_peer_to_peer(copy, command, tmp_path):
    assert copy.run(f"hardware.env.{DISABLE}=auto") == []
    PeerChoice(ON, "It worked.").save(copy.folder)
    assert "NCCL_P2P_LEVEL=SYS vllm serve" in command("export", copy.folder, tmp_path / "out")[1]


def test_a_refused_command_changes_neither_the_export_nor_the_stored_settings(copy, command, tmp_path):
    before = (copy.folder / "settings.json").read_text()
    with pytest.raises(Refusal, match="nowhere"):
        copy.run("engine.tensor_parallel_size=8", "data.path=./nowhere.jsonl")
    assert (copy.folder / "settings.json").read_text() == before
    said = command("export", copy.folder, tmp_path / "out")[1]
    assert "vllm serve" in said and "--tensor-parallel-size 8" not in said


def test_an_export_for_sglang_is_the_same_draft_with_its_command(copy, command, tmp_path):
    folder, target = tmp_path / "out", copy.artifacts().target
    status, output = command("export", copy.folder, folder, "--format", "sglang")
    assert status == 0 and f"--speculative-draft-model-path {folder}" in output
    card = (folder / "README.md").read_text()
    assert "sglang serve" in card and "server has not been run" in card and "library_name" not in card
    assert not any(
        str(tmp_path.parent) in (folder / name).read_text() for name in ("README.md", "config.json")
    )
    ours, exported = (
        find_draft(str(each), tmp_path).load(target) for each in (copy.folder / "draft", folder)
    )
    assert_same(exported.model.state_dict(), ours.model.state_dict())
    measured = copy.evaluating(folder)
    measured.run()
    assert f"--speculative-draft-model-path {folder}" in measured.summary()["Or in SGLang"]
    assert "Or in SGLang" not in copy.summary()
    (folder / "config.json").unlink()
    assert command("export", copy.folder, folder, "--format", "sglang")[0] == 0
    assert "already holds something else" in command("export", copy.folder, folder)[1]
    target.tensors.unlink()
    assert "until=fetch" in command("export", copy.folder, folder, "--format", "sglang")[1]


def test_vllm_is_given_the_layers_on_which_a_draft_with_only_sglangs_ids_was_measured(
    finished, job, command, tmp_path, monkeypatch
):
    target, served = finished.artifacts().target, []
    own = find_draft(str(finished.folder / "draft"), tmp_path)
    published = as_published(own, tmp_path / "published", target, [0, 2, 5])
    job = job.but("engine.keep=false", "evaluate.max_samples=1").evaluating(published.source)
    job.run()
    assert job.summary()["Serve it"].startswith(f"eagle3pipe export {job.folder} DEST")
    assert command("export", job.folder, tmp_path / "out")[0] == 0

    def measure_served(settings, target, speculation, *_):
        served.append(Path(speculation["model"]))
        raise Refusal("no vLLM")

    monkeypatch.setattr(evaluating, "measure_served", measure_served)
    with pytest.raises(Refusal, match="no vLLM"):
        job.run("evaluate.serve=true")
    for folder in (tmp_path / "out", *served):
        assert json.loads((folder / "config.json").read_text())[KEY] == [1, 3, 6]
        assert all(filecmp.cmp(folder / name, published.path(name)) for name in published.files)


def test_a_folder_without_a_draft_has_none_to_list_or_export(job, listed, command, tmp_path):
    job.run("until=prepare")
    assert listed(job) == [] and "No draft" in command("drafts", job.folder)[1]
    status, output = command("export", job.folder, tmp_path / "out")
    assert status == 2 and "no draft yet" in output and not (tmp_path / "out").exists()


def test_drafts_from_elsewhere_are_listed_and_handed_on_too(copy, listed, command, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--draft", "a" * 40
    spoilt(copy.folder / "draft", repository / "snapshots" / commit, 2)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    local = spoilt(copy.folder / "draft", tmp_path / "local", 4)
    assert copy.evaluating(local).run("evaluate.baseline=someone/draft") == ["prepare", "evaluate"]
    paths = [each["path"] for each in listed(copy)]
    assert paths[0] == "someone/draft" and str(local) in paths and len(paths) == 3
    assert command("export", copy.folder, tmp_path / "public")[0] == 0
    assert f"a copy of `someone/draft`, revision `{commit}`" in (tmp_path / "public/README.md").read_text()
    assert command("export", copy.folder, tmp_path / "ours", "--draft", local)[0] == 0
    assert "The baseline `someone/draft` has" in (tmp_path / "ours/README.md").read_text()
    flip_bit(local / "model.safetensors", -1)
    assert "no longer holds" in command("export", copy.folder, tmp_path / "changed", "--draft", local)[1]


def test_a_folder_of_the_first_release_is_listed_and_exported_as_it_is(stored, listed, command, tmp_path):
    before = sorted(stored.folder.rglob("*"))
    (draft,) = listed(stored)
    assert (
        draft["acceptance_length"] == read_json(stored.folder / "evaluation.json")["acceptance_length"]
        and draft["best"]
    )
    assert (
        command("export", stored.folder, tmp_path / "out")[0] == 0
        and sorted(stored.folder.rglob("*")) == before
    )
    status, output = command("export", stored.folder, tmp_path / "refused", "--format", "sglang")
    assert status == 2 and "norm_before_residual" in output and not (tmp_path / "refused").exists()
    stored.run("evaluate.draft_tokens=2")
    stored.run()
    assert listed(stored) == [draft]


@pytest.mark.parametrize("change", ["removed", "overwritten", "touched"])
def test_a_draft_that_has_left_its_folder_is_not_recommended(copy, listed, command, tmp_path, change):
    local = spoilt(copy.folder / "draft", tmp_path / "local", 2)
    copy.evaluating(local).run()
    copy.run()
    weights = local / "model.safetensors"
    {"removed": weights.unlink, "overwritten": lambda: flip_bit(weights, -4000), "touched": weights.touch}[
        change
    ]()
    assert [each["ranked"] for each in listed(copy) if each["path"] == str(local)] == [change == "touched"]
    assert ("gone or has changed" in command("drafts", copy.folder)[1]) == (change != "touched")


def test_evaluate_takes_the_link_as_it_is_now(two):
    job = two.but(f"evaluate.baseline={two.folder / 'draft'}").evaluating(two.folder / "draft")
    job.run()
    assert (
        read_json(two.folder / "evaluation.json")["baseline"]["name"] == (two.folder / "draft").resolve().name
    )


def test_a_doubtful_served_check_and_its_rates_are_never_left_out(stored, command, tmp_path):
    """As the first release stored them."""
    rates = {"tokens_per_second": 30, "tokens_per_second_without_draft": 20}
    served = rates | {f"batched_{name}": 10 * rate for name, rate in rates.items()}
    served |= {"acceptance_length": 1.001, "agrees": False, "warnings": []}
    (evaluation,) = stored.folder.glob("evaluations/*")
    write_json(evaluation / "served.json", served)
    stored.run()
    summary = stored.summary()
    assert "300.0 against 200.0" in summary["Served by vLLM"] and "1.50 times" in summary["Its speed"]
    told = [command("drafts", stored.folder)[1], command("export", stored.folder, tmp_path / "out")[1]]
    for text in (*told, summary["Verdict"], (tmp_path / "out/README.md").read_text()):
        assert "served, its acceptance length was 1.001" in text


def test_a_draft_of_the_first_release_keeps_its_origin_when_its_training_goes(stored, command, tmp_path):
    (training,) = stored.folder.glob("checkpoints/*")
    assert "Removed" in command("clean", stored.folder, training, "--yes")[1]
    command("export", stored.folder, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "recipe" in card and "made with" not in card


def test_a_draft_without_a_window_is_handed_on_with_the_length_that_it_was_really_trained_on(
    copy, command, tmp_path
):
    job = copy.but("draft.window=null", "train.epochs=3")
    assert job.run() == ["train", "export", "evaluate"]
    at = job.artifacts()
    longest = max(len(each.input_ids) for each in at.training_split.store.sequences(at.training_split.ids))
    words, name = f"hardly any of its samples exceed {longest} tokens", at.draft_folder.name
    said = command("export", job.folder, tmp_path / "out", "--draft", name)[1]
    assert words in " ".join(said.split()) and "draft.window=auto" in said
    assert all(words in (each / "README.md").read_text() for each in (at.draft_folder, tmp_path / "out"))
    assert "Warning" not in (copy.artifacts().draft_folder / "README.md").read_text()
    job.run("evaluate.draft_tokens=2")  # so that it alone is ranked
    with job.but("evaluate.draft_tokens=2").opened() as run:
        (label, warning), _ = summary_lines(run)[-2:]
        assert label == "WARNING" and words in warning
        assert words in check_window(context_of(run.artifacts, ["train"])).message
