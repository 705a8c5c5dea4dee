"""Runs whose answers a running server writes. Here that is the embedded engine, behind a relay."""

import pytest

from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.preflight import context_of
from eagle3pipe.preflight import runner
from eagle3pipe.preflight.catalogue import CATALOGUE
from eagle3pipe.preflight.checks.gpus import PUT_OFF
from eagle3pipe.samples import Tokens
from eagle3pipe.store.answers import Answer, CutOff
from eagle3pipe.store.split import lack_answers
from eagle3pipe.system.errors import GpusTaken, Refusal, Stalled
from eagle3pipe.system.processes import free_port
from tests import tiny
from tests.pipeline.proxy import proxied
from tests.pipeline.test_answers import answers_of
from tests.preflight.bench import leave_free

pytestmark = pytest.mark.slow

NOWHERE = f"http://127.0.0.1:{free_port()}"
GONE = f"engine.answer_urls=['{NOWHERE}']"


@pytest.fixture
def job(job):
    return job.but("data.max_samples=16", "until=extract")


def written_by_a_server(job, *overrides, spoil=lambda *_: None):
    """Runs it. Returns the stages that worked, and the prompts that the server answered."""
    prompts = []

    def note(request, reply):
        if request.get("max_tokens", 0) > 2:  # else it is a trial
            prompts.append(request["prompt"])
            return spoil(request, reply)

    with proxied(job, note, setting="engine.answer_urls") as answered:
        return answered.run(*overrides), prompts


def another_model(_request, reply):
    choice = reply["choices"][0]
    choice["token_ids"] = [(7 * token + 3) % 250 + 3 for token in choice["token_ids"]]


def checks_of(job, *ids):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "CATALOGUE", [each for each in CATALOGUE if each.id in ("model", *ids)])
        return {each.id: each for each in runner.run_preflight(context_of(job.artifacts(), ["extract"]))}


def test_all_rounds_are_answered_before_the_first_and_the_setting_changes_no_id(job, caplog):
    job = job.but("shards.disk_budget=300KB", "data.temperature=0.8", "evaluate.max_samples=2")
    _, prompts = written_by_a_server(job)
    at, count = job.artifacts(), len(answers_of(job))
    assert len(prompts) == count and all(answers_of(job).values()) and at.schedule().engine_later
    assert run_status(job.folder)["answers"] == {"done": count, "total": count}
    assert caplog.text.count("The answers are this model's") == 2
    assert not any(split.answers.unverified_servers() for split in at.splits)
    assert job.run() == [] and job.run(GONE) == []


def test_a_server_that_is_named_after_the_first_round_answers_the_others(job):
    job = job.but("shards.disk_budget=300KB", "evaluate.max_samples=2")
    job.run()
    shards, missing = job.shard_files(), sum(answer is None for answer in answers_of(job).values())
    stages, prompts = written_by_a_server(job)
    assert (stages, len(prompts), job.shard_files()) == (["extract"], missing, shards) and missing


def test_a_finished_trainings_leftover_samples_are_not_answered(job, tmp_path):
    job = job.but("shards.disk_budget=300KB", "evaluate.max_samples=2", "train.max_steps=1", "until=train")
    job.run()
    assert None in answers_of(job).values()
    assert not context_of(job.but(GONE).artifacts(), ["extract"]).answers_due
    prompts = tiny.save_conversations(tmp_path / "prompts.jsonl", 2, seed=5)
    assert len(written_by_a_server(job, f"evaluate.path={prompts}")[1]) == 2


def test_refuted_answers_outlive_a_redo_that_stops_early_or_accepts_them(job):
    with pytest.raises(Refusal, match="not this model's"):
        written_by_a_server(job, spoil=another_model)
    wrong = answers_of(job)
    with job.but("redo=extract", "until=preflight").opened() as run, pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "CATALOGUE", [each for each in CATALOGUE if each.id == "model"])
        run.run_stage("preflight")
    assert answers_of(job) == wrong
    assert written_by_a_server(job, "redo=extract", "preflight.waive=[stored_answers]")[1] == []
    assert answers_of(job) == wrong


def test_damaged_answers_of_another_limit_stop_nothing(job, caplog):
    job.run("data.max_length=100")
    job.but("data.max_length=100").artifacts().training_split.answers.path.write_bytes(b"x" * 5000)
    job.run("until=prepare")
    assert "stored_answers" not in checks_of(job, "stored_answers")
    assert "extract" in job.run() and "data.max_length=100 are not used" in caplog.text


def test_evaluate_has_only_its_prompts_answered(job, finished):
    job = job.evaluating(finished.folder / "draft")
    _, prompts = written_by_a_server(job)
    assert len(prompts) == len(job.artifacts().evaluation_split.ids) > 0


@pytest.mark.parametrize("choice", ["redo=extract", "preflight.waive=[stored_answers]"])
def test_another_models_answers_reach_no_shard_until_they_are_replaced_or_accepted(job, choice):
    with pytest.raises(Refusal, match=r"not this model's: .* answers of http://127.* add redo=extract"):
        written_by_a_server(job, "data.max_length=100", spoil=another_model)
    wrong = answers_of(job.but("data.max_length=100"))
    assert all(wrong.values()) and not job.shard_files()
    assert checks_of(job.but("data.max_length=100"), "stored_answers")["stored_answers"].status == "fail"
    with pytest.raises(Refusal, match="not this model's"):  # nor by way of another limit
        written_by_a_server(job)
    assert not job.shard_files()

    _, prompts = written_by_a_server(job, choice)
    kept = [answer == wrong[each] for each, answer in answers_of(job).items()]
    assert (len(prompts), set(kept)) == ((16, {False}) if choice == "redo=extract" else (0, {True}))
    assert job.run() == [] and "stored_answers" not in checks_of(job, "stored_answers")


@pytest.mark.parametrize("freed", ["never", "while it answers", "for a check that fails"])
def test_checks_on_taken_cards_wait_for_the_answers(job, tmp_path, freed, monkeypatch):
    ids = ("model", "tensors", "head", "embedded", "memory", "tokenizer", "answer_servers")
    monkeypatch.setattr(runner, "CATALOGUE", [each for each in CATALOGUE if each.id in ids])
    job = job.but("engine.answer_concurrency=1")
    fault = "it is wrong" if "fails" in freed else None
    monkeypatch.setattr("eagle3pipe.engine.embedded.trial.find_fault", lambda *_: fault)
    monkeypatch.setattr("eagle3pipe.preflight.checks.model.remembered", lambda _, __, probe, slow: probe())

    def answering(request, _reply):
        if freed != "never" and request.get("max_tokens", 0) > 2:
            leave_free(1000, tmp_path, monkeypatch)

    with proxied(job, answering, setting="engine.answer_urls") as answered, answered.opened() as run:
        leave_free(0, tmp_path, monkeypatch)
        checks = {each.id: each for each in run.checks}
        assert (checks["embedded"].message, checks["memory"].status) == (PUT_OFF, "pass")
        assert checks["answer_servers"].status == "pass"
        for name in ("preflight", "prepare", "fetch"):
            run.run_stage(name)
        if freed == "while it answers":
            assert run.run_stage("extract") and job.shard_files()
            assert {each.status for each in run.checks} == {"pass"}
            return
        said = (
            "Stop your server, and repeat"
            if freed == "never"
            else "(?s)answers are kept.*embedded: .*it is wrong"
        )
        with pytest.raises(Refusal, match=said) as ended:
            run.run_stage("extract")
    assert isinstance(ended.value, GpusTaken) == (freed == "never")
    assert not lack_answers(job.artifacts().splits) and not job.shard_files()


def test_a_server_that_stays_down_fails_a_new_run_and_is_waited_for_by_one_that_it_has_begun(job):
    job.run("until=fetch")
    assert checks_of(job.but(GONE), "tokenizer", "answer_servers")["answer_servers"].status == "fail"
    split = job.artifacts().training_split
    split.answers.add(split.ids[0], Answer([Tokens([5, 6], [0, 1])], CutOff.NO), [f"{NOWHERE} (model)"])
    split.answers.flush()
    assert checks_of(job.but(GONE), "tokenizer", "answer_servers")["answer_servers"].status == "warn"
    with pytest.raises(Stalled, match=r"answer_urls stalled .* ConnectError.* Start it, or remove"):
        job.run(GONE, "timeouts.stall=0.5")
