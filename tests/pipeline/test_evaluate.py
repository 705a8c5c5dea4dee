"""Measuring drafts that were made elsewhere, alone or as a baseline."""

import asyncio
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from eagle3pipe.engine.client import Client, Request
from eagle3pipe.evaluation.served import Trial, run_trial
from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.evaluating import sources_of
from eagle3pipe.store.record import loads_of
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json
from tests import tiny
from tests.pipeline.proxy import proxied
from tests.pipeline.runs import Job, once_extracted, unpack
from tests.training.runs import edit_json, flip_bit, spoilt

pytestmark = pytest.mark.slow

MEASURES = ["prepare", "fetch", "extract", "evaluate"]


def figures(job):
    return read_json(job.folder / "evaluation.json")


@pytest.fixture
def draft(finished, tmp_path):
    return shutil.copytree(finished.folder / "draft", tmp_path / "draft")


@pytest.fixture
def useless(finished, tmp_path):
    return spoilt(finished.folder / "draft", tmp_path / "useless")


@pytest.fixture(scope="module")
def learnt(inputs, tmp_path_factory):
    """Trained for long enough to be clearly better than a useless draft."""
    more = ["data.max_samples=120", "train.epochs=6", "train.lr=2e-2", "train.train_head=true"]
    job = Job(tmp_path_factory.mktemp("learnt") / "run", *inputs, *more)
    job.run()
    return job


@pytest.fixture
def prompts(tmp_path):
    return tiny.save_conversations(tmp_path / "prompts.jsonl", 24, seed=5)


def test_in_a_new_folder_it_gives_the_trainings_figure_and_a_training_reuses_its_states(finished, job, draft):
    assert job.evaluating(draft).run() == MEASURES
    assert figures(job) == figures(finished) and not (job.folder / "checkpoints").exists()
    choosing = finished.artifacts().evaluation_split.samples.choosing()
    assert run_status(job.folder)["samples"] == figures(job)["samples"] + len(choosing)
    assert job.evaluating(draft).run() == []
    before = job.shard_files()
    assert job.run("until=extract") == ["prepare", "extract"] and job.shard_files().items() > before.items()
    job.assert_each_sample_is_stored_once()


def test_it_needs_no_training_data_and_tells_sources_apart(job, draft, tmp_path):
    rows = [{"prompt": f"{number} hello", "category": "maths"} for number in range(2)]
    rows += [{"prompt": f"{number} hello"} for number in range(2, 30)]
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "prompts/b.csv").write_text("prompt,Source\n" + "\n".join(f"{n} bye,web" for n in range(30)))
    job = job.but(
        "data.path=./nowhere.jsonl", f"evaluate.path={tmp_path / 'prompts'}", "evaluate.max_samples=10"
    )
    with job.evaluating(draft).opened() as run:
        checks = {check.id: check for check in run.checks}
    assert "fail" not in {check.status for check in checks.values()} and "draft" not in checks
    assert checks["plan"].message.startswith("10 evaluation prompts")
    assert job.evaluating(draft).run() == MEASURES
    counts = {name: each["samples"] for name, each in figures(job)["by_source"].items()}
    assert counts == {"web": 5, "a.jsonl": 3, "maths": 2}


def test_the_files_of_one_entry_of_a_mix_are_one_source(job, tmp_path):
    for seed, name in enumerate(["logs/a", "logs/b", "web/x/a", "web/c", "alone"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.save_conversations(tmp_path / f"{name}.jsonl", 12, seed=seed)
    entries = [f"{tmp_path}/{name}" for name in ("logs", "web/**/*.jsonl", "alone.jsonl")]
    mix = ",".join(f"{{path:'{each}'}}" for each in entries)
    job = job.but("data.path=null", f"data.mix=[{mix}]", "data.max_samples=null", "data.held_out=0.6")
    job.run("until=prepare")
    at = job.artifacts()
    assert set(sources_of(at.evaluation_split.samples, at.settings).values()) == {*entries[:2], "alone.jsonl"}


def test_held_out_prompts_keep_their_category(job, tmp_path):
    rows = [{"prompt": f"{number} hello", "category": number % 2} for number in range(40)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = job.but(f"data.path={tmp_path / 'data.jsonl'}", "data.held_out=0.5", "until=prepare")
    job.run()
    samples = job.artifacts().evaluation_split.samples
    assert samples.sources() == {each.id: str((each.row - 1) % 2) for each in samples}


def test_drafts_of_other_layers_share_one_load_and_the_same_answers(job, draft, llama, tmp_path):
    other = shutil.copytree(draft, tmp_path / "other")
    edit_json(other / "config.json", lambda config: config.update(eagle_aux_hidden_state_layer_ids=[1, 4, 6]))
    prompts = tiny.save_conversations(tmp_path / "prompts.jsonl", 6, seed=5)
    job = job.but("evaluate.temperature=0.8", "engine.keep=false", f"evaluate.path={prompts}")
    job.evaluating(other).but(
        "engine.keep=true", f"evaluate.baseline={draft}", "evaluate.max_samples=5"
    ).run()
    job.evaluating(other, draft).run()  # its canary holds the engine against stored states of fewer layers
    first, second = job.evaluating(other, draft).artifacts().evaluation_splits
    assert len(loads_of(job.folder)) == 1 and list(first.turns()) == list(second.turns())
    for split, layers in ((first, [1, 4, 6, 8]), (second, [2, 4, 5, 8])):
        for sequence in split.store.sequences(split.ids):
            expected, _ = tiny.reference_states(llama, sequence.input_ids[:-1].tolist(), layers)
            torch.testing.assert_close(sequence.states_tensor().float(), expected, rtol=2**-7, atol=1e-3)


def test_a_temperature_takes_new_answers_and_no_training(copy):
    asked = []

    def note(request, _reply):
        if request.get("stop_token_ids"):
            asked.append((request["temperature"], request["top_p"]))

    assert copy.run("evaluate.top_p=0.5") == []  # it changes no greedy answer
    with proxied(copy, note) as watched:
        assert watched.run("evaluate.temperature=0.7", "evaluate.top_p=0.9") == ["extract", "evaluate"]
    assert set(asked) == {(0.7, 0.9)} and figures(copy)["temperature"] == 0.7


def test_a_server_is_timed_with_sampled_requests_that_carry_no_seed(job):
    asked, sampled = [], Request([9, 8], 4, temperature=0.7, seed=5)

    async def trial(url):
        async with Client(url, None, 60) as client:
            return await run_trial(client, Trial([sampled], [], 2), SimpleNamespace(moved=lambda pace: None))

    with proxied(job, lambda request, _: asked.append(request)) as watched:
        measured = asyncio.run(trial(watched.settings().engine.urls[0]))
    assert len(measured["replies"][0]["answer"]) == 4 and list(measured["rates"]) == ["1", "2"]
    assert {(each["temperature"], "seed" in each) for each in asked} == {(0.7, False)}


def test_only_a_figure_of_an_earlier_release_is_called_flattered(copy, tmp_path, command):
    unpack("format2.tar.xz", tmp_path)
    assert "chosen on these same prompts" in command("drafts", tmp_path / "run")[1]
    assert "chosen on" not in command("drafts", copy.folder)[1]


def test_servers_of_the_user_are_not_trusted_with_a_draft_of_other_layers(job, draft):
    edit_json(draft / "config.json", lambda config: config.update(eagle_aux_hidden_state_layer_ids=[1, 4, 6]))
    job = job.but("engine.urls=['http://127.0.0.1:1']").evaluating(draft)
    with pytest.raises(Refusal, match=r"model.layer_ids=\[1,4,6\]"):
        job.artifacts()
    assert job.but("model.layer_ids=[1,4,6]").artifacts().settings.model.layer_ids == [1, 4, 6]


def test_an_evaluation_leaves_an_interrupted_training_its_engine_and_its_redo(job, draft):
    def fail():
        raise KeyboardInterrupt

    job = job.but("engine.keep=false", "engine.env.FOR=this test", "redo=prepare")
    with pytest.raises(KeyboardInterrupt), once_extracted(1, fail):
        job.run()
    job.evaluating(draft).run("redo=null")
    assert job.run("until=extract") == ["extract"] and len(loads_of(job.folder)) == 1


def test_the_summary_says_which_draft_to_serve_or_that_the_prompts_cannot_tell(learnt, useless, prompts):
    draft = spoilt(learnt.folder / "draft", useless.with_name("same"), 2)
    job = learnt.but(f"evaluate.path={prompts}", f"evaluate.baseline={useless}")
    assert job.run() == ["prepare", "extract", "evaluate"]
    ours, theirs = figures(job), figures(job)["baseline"]
    assert theirs["difference"] == pytest.approx(ours["acceptance_length"] - theirs["acceptance_length"])
    assert 0 < theirs["difference_interval"][0] < theirs["difference"] < theirs["difference_interval"][1]
    own = job.artifacts().draft_folder
    assert re.match(
        rf"Serve draft {own.name} of [\d-]+. On the same \d+ prompts, it beats the baseline",
        job.summary()["Verdict"],
    )
    assert f'"{own}"' in job.summary()["Serve it"]
    shutil.rmtree(useless)
    assert job.run() == []
    assert job.run(f"evaluate.baseline={draft}") == ["prepare", "evaluate"]
    assert (
        job.but(f"evaluate.baseline={draft}").summary()["Verdict"].startswith("These 24 prompts cannot tell")
    )
    costly = job.but("hardware.step_costs={1:{1:9}}")
    assert costly.run() == [] and "Serve no draft" in costly.summary()["Verdict"]
    assert (
        "Not known"
        in job.but("hardware.step_costs={1:{1:9}}", "hardware.step_costs=null").summary()["Its speed"]
    )
    with pytest.raises(Refusal, match="step_costs"):
        job.but("hardware.step_costs={1:{}}").settings()


def test_a_baseline_that_is_better_is_the_one_to_serve(job, learnt, useless, prompts):
    draft = learnt.artifacts().draft_folder
    job = job.but(f"evaluate.path={prompts}", f"evaluate.baseline={draft}").evaluating(useless)
    job.run()
    assert figures(job)["baseline"]["difference_interval"][1] < 0
    assert (
        job.summary()["Verdict"].startswith(f"Serve the baseline, {draft}.")
        and str(draft) in job.summary()["Serve it"]
    )


def test_a_draft_that_gains_nothing_is_recommended_nowhere(job, useless, command, tmp_path):
    job = job.evaluating(useless)
    job.run()
    summary = job.summary()
    assert figures(job)["acceptance_length"] < 1.1 and "To try it anyway" in summary
    for said in (summary["Verdict"], command("drafts", job.folder)[1]):
        assert "Serve no draft" in said and said.count("Serve") == 1
    exported = command("export", job.folder, tmp_path / "out")[1]
    assert "not recommended" in exported and "Serve it" not in exported
    assert "not recommended" in (tmp_path / "out/README.md").read_text()


def test_a_verdict_on_two_others_says_where_the_last_draft_stands(learnt, useless, prompts, tmp_path):
    folder = shutil.copytree(learnt.folder, tmp_path / "three", symlinks=True)
    same = spoilt(learnt.folder / "draft", tmp_path / "same", 2)
    job = Job(folder, *learnt.overrides, f"evaluate.path={prompts}")
    job.run()
    job.evaluating(same).run()
    assert "The last command" not in job.evaluating(same).summary()["Verdict"]
    job.evaluating(useless).run()
    assert f"The last command measured {useless}, which ranks" in job.evaluating(useless).summary()["Verdict"]


def test_too_few_prompts_are_called_so_in_the_verdict(copy, useless):
    job = copy.but("evaluate.max_samples=4", f"evaluate.baseline={useless}")
    job.run()
    assert job.summary()["Verdict"].count("There are too few prompts to compare") == 1


def test_an_evaluation_leaves_the_record_of_the_folders_training_alone(copy, useless, prompts):
    before = run_status(copy.folder)
    copy.but(f"evaluate.path={prompts}", "data.path=./nowhere").evaluating(useless).run()
    assert run_status(copy.folder) | {"engine_loads": 0} == before | {"engine_loads": 0}
    assert copy.run() == []


def test_a_damaged_shard_is_prefilled_again_and_a_full_budget_is_refused(job, draft, useless, prompts):
    job.evaluating(draft).run()
    shard, before = min(job.shard_files()), figures(job)
    flip_bit(shard, shard.stat().st_size // 2)
    assert "extract" in job.evaluating(draft, useless).run() and figures(job) == before
    with pytest.raises(Refusal, match="no room for the evaluation prompts"):
        job.evaluating(draft).run(f"evaluate.path={prompts}", "shards.disk_budget=200kB")


def test_a_draft_that_changes_during_the_run_is_not_measured_under_its_old_name(copy, draft):
    with copy.but(f"evaluate.baseline={draft}").opened() as run:
        run.run_stage("prepare")
        flip_bit(draft / "model.safetensors", -4000)
        with pytest.raises(Refusal, match="has changed since the run began"):
            run.run_stage("evaluate")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["./nowhere"], "The draft ./nowhere is not a folder"),
        (["{run}"], "is a run folder"),
        (["{draft}", "evaluate.baseline=./nowhere"], "evaluate.baseline=./nowhere is not a folder"),
        (["{draft}", "until=train"], "does not have"),
        (["{draft}", "evaluate.temperature=0,1"], "several values"),
        ([], "No draft is named"),
    ],
)
def test_bad_input_is_refused_before_anything_is_loaded(job, finished, command, words, message):
    words = [each.format(run=finished.folder, draft=finished.folder / "draft") for each in words]
    status, output = command("evaluate", *words, *job.overrides)
    assert (status, message in output) == (2, True), output


def test_preflight_reads_a_baseline_whole_and_the_prompts_too(job, draft, tmp_path):
    save_file({"fc.weight": torch.ones(1)}, draft / "model.safetensors")
    (tmp_path / "bad.jsonl").write_text("{{{\n")
    with job.but(f"evaluate.path={tmp_path / 'bad.jsonl'}").evaluating(draft).opened() as run:
        assert {check.id for check in run.checks if check.status == "fail"} == {"measured_drafts", "data"}


def test_a_draft_of_the_first_release_is_compared_prompt_by_prompt_without_an_engine(stored, tmp_path):
    before = figures(stored)["acceptance_length"]
    baseline = shutil.copytree(stored.folder / "draft", tmp_path / "baseline")
    assert stored.run(f"evaluate.baseline={baseline}") == ["evaluate"]
    assert (figures(stored)["baseline"]["acceptance_length"], figures(stored)["baseline"]["difference"]) == (
        before,
        0,
    )
    assert list(figures(stored)["by_source"]) == ["chats.jsonl"]


def test_new_kimi_runs_evaluate_at_a_temperature_and_old_ones_stay_greedy(stored, tmp_path):
    new, old = (Job(folder, "+model=kimi_k25").settings() for folder in (tmp_path / "new", stored.folder))
    assert (new.model.temperature, old.model.temperature) == (1, 0)
