"""The pass in which plain servers write the answers."""

import asyncio
import json
import shutil

import pytest

from eagle3pipe.engine.client import Client
from eagle3pipe.engine.pool import EngineStuck, Pool
from eagle3pipe.extraction.answering import Answerer
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.store.answers import TurnJournal, WrittenTurn
from eagle3pipe.store.split import lack_answers
from eagle3pipe.system import progress
from eagle3pipe.system.errors import StageFailure
from tests.pipeline.proxy import proxied
from tests.pipeline.test_answers import answers_of, generated_by


@pytest.fixture
def job(job, tmp_path, monkeypatch):
    monkeypatch.setattr("eagle3pipe.engine.pool._PAUSE_SECONDS", 0)
    rows = [{"turns": [f"first {number}", "second", "third"][: 1 + number % 3]} for number in range(12)]
    (tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = job.but(f"data.path={tmp_path / 'turns.jsonl'}", "data.max_length=256", "until=extract")
    job.run("until=fetch")
    return job


def end_turns(request, reply):
    """A random model never does so by itself."""
    if request.get("stop_token_ids"):
        choice = reply["choices"][0]
        choice["token_ids"][-1], choice["finish_reason"] = request["stop_token_ids"][0], "stop"


def answer(job, spoil=end_turns, concurrency=4):
    """Returns the prompts that were answered."""
    prompts, at = [], job.artifacts()

    def note(request, reply):
        status = spoil(request, reply)
        if request["stop_token_ids"] and not status:
            prompts.append(request["prompt"])
        return status

    async def run(url):
        engine = EngineSettings(concurrency=concurrency)
        async with Client(url, None, 60) as client:
            await Answerer(Pool([client], [5]), at.splits, engine, at.next_prompt).run()

    with proxied(job, note) as watched:
        [url] = watched.settings().engine.urls
        try:
            asyncio.run(run(url))
        finally:
            for split in at.splits:
                split.answers.accept(url)  # `end_turns` writes what the model would not
    return prompts


def test_the_answers_are_those_of_one_pass_and_extraction_only_prefills_them(job, monkeypatch):
    with proxied(job, end_turns) as watched:
        watched.run()
    expected, notes = answers_of(job), []
    for folder in ("answers", "shards", "index"):
        shutil.rmtree(job.folder / folder)
    at = job.artifacts()
    assert lack_answers(at.splits)
    monkeypatch.setattr(progress, "watchers", [lambda work: notes.append((work.label, work.done, work.note))])
    prompts = answer(job, concurrency=1)
    assert (
        len(prompts) == 24
        and prompts[0] == at.evaluation_split.samples.get(at.evaluation_split.ids[0]).input_ids
    )
    assert notes[-1][:2] == ("answer", 12) and notes[-1][2].endswith(" tokens/s")
    assert answers_of(job) == expected and not lack_answers(job.artifacts().splits)
    assert [path.suffix for path in job.folder.glob("answers/*")] == [".sqlite"] * 2
    assert answer(job) == [] and generated_by(job) == []
    job.assert_each_sample_is_stored_once()


@pytest.mark.parametrize("goes_on", ["a plain server", "the engine"])
def test_finished_turns_of_a_conversation_are_not_asked_for_again(job, goes_on):
    first, broken = [], []

    def break_in_a_third_turn(request, reply):
        if broken or sum(request["prompt"][: len(each)] == each for each in first) == 2:
            broken.append(request)
            return 500
        first.append(request["prompt"])
        return end_turns(request, reply)

    with pytest.raises(EngineStuck, match="fails on every sample"):
        answer(job, break_in_a_third_turn, concurrency=1)
    assert list(job.folder.glob("answers/*.turns"))
    second = answer(job) if goes_on == "a plain server" else generated_by(job)
    assert second and not any(prompt in first for prompt in second)
    assert all(answers_of(job).values()) and not list(job.folder.glob("answers/*.turns"))


def test_a_sample_that_the_server_always_fails_on_is_left_to_the_engine_unless_many_are(job):
    split = job.artifacts().training_split
    bad = [split.samples.get(each).input_ids for each in split.ids[:2]]
    with pytest.raises(StageFailure, match=r"failed on 2 of \d+ samples"):
        answer(job, lambda request, _: 400 if request["prompt"] in bad else None)
    assert bad[1] in answer(job, lambda request, _: 400 if request["prompt"] == bad[0] else None)
    assert not lack_answers(job.artifacts().splits)
    assert generated_by(job) == [bad[0]] and not split.set_aside()


def test_a_torn_line_costs_the_journal_only_that_turn(tmp_path):
    path, turn = tmp_path / "a.turns", WrittenTurn([7, 8], False, "http://server")
    for prompt in ([1], [2]):
        TurnJournal(path).add("sample", prompt, turn)
    path.write_bytes(path.read_bytes()[:-9])
    TurnJournal(path).add("sample", [3], turn)
    assert [TurnJournal(path).get("sample", [each]) for each in (1, 2, 3)] == [turn, None, turn]
