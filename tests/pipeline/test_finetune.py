"""`+recipe=finetune`, and a preset's public draft as the baseline."""

import json
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

from eagle3pipe.engine.launch import launch_for
from eagle3pipe.report.page import write_report
from eagle3pipe.report.ranking import Ranking
from eagle3pipe.report.verdict import verdict
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json
from eagle3pipe.system.hub import HubTrouble
from flows import defaults
from flows.presets import CONF
from tests.pipeline.runs import Job
from tests.system.test_hub import NAME, Hub, point_at
from tests.training.runs import edit_json

pytestmark = pytest.mark.slow

RECIPE = "+recipe=finetune"
FRUITLESS = "No checkpoint of this fine-tune beats the draft that it started from"


def checks(job):
    with job.opened() as run:
        return {check.id: check for check in run.checks}


@pytest.fixture
def draft(finished, tmp_path):
    """As a stranger's, which does not tell what it was trained on."""
    return shutil.copytree(
        finished.folder / "draft", tmp_path / "draft", ignore=lambda *_: ["trained_on.json"]
    )


@pytest.fixture
def other_layers(draft, tmp_path):
    folder = shutil.copytree(draft, tmp_path / "other")
    edit_json(
        folder / "config.json", lambda config: config.update(eagle_aux_hidden_state_layer_ids=[1, 4, 6])
    )
    return folder


@pytest.fixture
def preset(tmp_path, monkeypatch):
    """`+model=public` has a baseline and layers as Kimi's preset has."""
    conf = shutil.copytree(CONF, tmp_path / "conf")
    (conf / "model/public.yaml").write_text(
        "# @package _global_\nmodel: {layer_ids: [2, 4, 5]}\nevaluate: {baseline: '${model.public_draft}'}"
    )
    monkeypatch.setattr(defaults, "CONF", conf)
    monkeypatch.setattr("flows.presets.CONF", conf)
    return "+model=public"


def test_a_start_that_no_checkpoint_beats_stays_the_best(copy, other_layers, command, tmp_path):
    """The rate is too low to change a weight."""
    start, shards = (copy.folder / "draft").resolve(), copy.shard_files()
    job = copy.but(RECIPE, f"train.init_from={copy.folder / 'draft'}", "train.lr=1e-20", "train.epochs=1")
    assert job.run() == ["prepare", "extract", "train", "export", "evaluate"]
    at, before = job.artifacts(), copy.artifacts()
    assert list(at.evaluation_split.ids) == list(before.evaluation_split.ids)
    assert (
        len(at.training_split.ids) > len(before.training_split.ids)
        and job.shard_files().items() > shards.items()
    )
    job.assert_each_sample_is_stored_once()
    summary = job.summary()
    assert f"{FRUITLESS}, so that one stays the best." in summary["Verdict"]
    assert f"(fine-tuned from {start.name}, train.epochs=1, train.lr=1e-20)" in summary["Verdict"]
    assert str(start) in summary["Serve it"] and "general prompts added" in summary["Data"]
    with job.opened() as run:
        write_report(run)
    assert FRUITLESS in (job.folder / "report.html").read_text()
    best, tuned = json.loads(command("drafts", job.folder, "--json")[1])
    assert (best["name"], best["best"], tuned["started_from"]) == (start.name, True, start.name)
    assert best["settings"]["data.general_share"] == 0 < tuned["settings"]["data.general_share"]
    assert command("export", job.folder, tmp_path / "out")[0] == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == (start / "model.safetensors").read_bytes()
    assert job.run() == []
    # The start is measured beside another baseline, too.
    assert [
        each.source for each in job.but(f"evaluate.baseline={other_layers}").artifacts().given_drafts
    ] == [
        str(start),
        str(other_layers),
    ]


def test_a_checkpoint_that_beats_the_public_draft_is_served(copy, preset, draft):
    tensors = {name: each.clone() for name, each in load_file(draft / "model.safetensors").items()}
    save_file(tensors | {"norm.weight": -tensors["norm.weight"]}, draft / "model.safetensors")
    shutil.rmtree(copy.folder / "evaluations")
    more = ["data.general_share=0", "train.lr=2e-2", "train.train_head=true", "train.epochs=6"]
    job = copy.but(preset, RECIPE, f"model.public_draft={draft}", *more)
    assert job.run() == ["train", "export", "evaluate"]
    assert read_json(job.folder / "evaluation.json")["baseline"]["difference"] > 0
    assert FRUITLESS not in verdict(Ranking(RunRecord.load(job.folder)))
    assert str(job.artifacts().draft_folder) in job.summary()["Serve it"]


def test_it_needs_a_start_which_decides_the_layers(job, preset, other_layers):
    with pytest.raises(Refusal, match=r"no draft to fine-tune.*train.init_from"):
        job.but(RECIPE).artifacts()
    public = job.but(preset, f"model.public_draft={other_layers}")
    assert public.but(RECIPE).artifacts().settings.model.layer_ids == [1, 4, 6]
    assert "+recipe=finetune" in checks(public)["plan"].message


def test_the_plan_counts_general_prompts_and_a_missing_dataset_fails_before_it(job):
    job = job.but("data.general_share=0.5", "until=extract")
    assert checks(job)["plan"].message.startswith("68 training samples")
    assert "data.general_path=./nowhere" in checks(job.but("data.general_path=./nowhere"))["data"].message


def test_where_none_are_mixed_in_it_says_so(job, caplog):
    job = job.but("data.path=null")
    with job.but("data.general_share=0.2").opened() as run:
        assert run.artifacts.samples_folder == job.artifacts().samples_folder
    assert "general prompts alone" in caplog.text


def test_the_recipes_length_yields_to_a_short_context_and_the_users_does_not(job, draft):
    job = job.but(RECIPE, f"train.init_from={draft}")
    assert job.but("data.max_length=32768").artifacts().settings.data.max_length == 32768
    job.overrides = [each for each in job.overrides if not each.startswith("data.max_length")]
    at = job.artifacts()
    assert at.settings.data.max_length == at.target.max_positions < 32768


def test_a_presets_baseline_is_measured_once_the_hub_gives_it(copy, preset, draft, monkeypatch, caplog):
    job = copy.but(preset, f"model.public_draft={NAME}", "retries.preflight=0")
    with Hub(draft) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        point_at(monkeypatch, hub.url, draft.parent / "cache")
        files, hub.files = hub.files, {}
        assert job.run() == [] and "The run goes on without its baseline" in caplog.text
        with pytest.raises(Refusal, match="the hub did not give it"):
            job.run(f"evaluate.baseline={NAME}")
        hub.files = files
        assert job.artifacts().given_drafts
        hub.transfer = 403  # now of the weights
        assert checks(job)["measured_drafts"].status == "warn"
        for attempt in (checks, Job.run):
            with pytest.raises(HubTrouble, match="The hub did not give model"):
                attempt(job.but(f"evaluate.baseline={NAME}"))
        assert job.run() == ["evaluate"] and "could not be measured" in job.summary()["WARNING"]
        assert len(Ranking(RunRecord.load(job.folder)).drafts) == 1
        hub.transfer = None
        assert job.run() == ["evaluate"]
        hub.shutdown()
    assert read_json(job.folder / "evaluation.json")["baseline"]["difference"] == 0
    assert job.run() == []
    assert len(job.evaluating(NAME).artifacts().given_drafts) == 1


def test_a_presets_baseline_never_changes_the_engines_command(job, preset, other_layers, caplog):
    def engine(job):
        at = job.artifacts()
        return launch_for(at.settings, at.target).command

    public = job.but(preset, f"model.public_draft={other_layers}")
    assert engine(public) == engine(job) and "reads layers [1, 4, 6]" in caplog.text
    assert engine(public.but(f"evaluate.baseline={other_layers}")) != engine(job)


def test_a_cache_that_cannot_be_written_costs_only_the_presets_baseline(
    copy, preset, draft, monkeypatch, caplog
):
    job, cache = copy.but(preset, f"model.public_draft={NAME}", "retries.preflight=0"), draft.parent / "cache"
    with Hub(draft) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        point_at(monkeypatch, hub.url, cache)
        cache.write_text("not a folder")
        assert job.run() == [] and "Not a directory" in caplog.text
        cache.unlink()
        assert job.artifacts().given_drafts
        shutil.rmtree(cache)
        cache.write_text("again, before its weights are there")
        assert checks(job)["measured_drafts"].status == "warn"
        assert job.run() == ["evaluate"] and "could not be measured" in job.summary()["WARNING"]
        hub.shutdown()
