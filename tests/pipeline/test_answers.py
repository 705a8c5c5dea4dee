"""Which answers are generated, which are kept, and which are used again under another data.max_length."""

import asyncio
import json
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.engine.client import Completion
from eagle3pipe.extraction.extractor import generate
from eagle3pipe.extraction.packer import disk_bytes, room_for
from eagle3pipe.pipeline.preflight import context_of
from eagle3pipe.preflight.checks.plan import check_plan
from eagle3pipe.report.summary import describe_extraction
from eagle3pipe.samples import CannotGoOn
from eagle3pipe.store.answers import CutOff
from eagle3pipe.store.lost_answers import loss_mark
from eagle3pipe.store.rates import measured_timings
from eagle3pipe.system.errors import Refusal
from tests.pipeline.proxy import proxied
from tests.pipeline.runs import once_extracted


def generated_by(job):
    """Runs it, and returns the prompts that the target was asked to answer."""
    prompts = []

    def note(request, _reply):
        if request.get("stop_token_ids"):
            prompts.append(request["prompt"])

    with proxied(job, note) as watched:
        watched.run()
    return sorted(prompts)


def answers_of(job):
    return {each: split.answers.get(each) for split in job.artifacts().splits for each in split.ids}


def plan_of(job):
    return check_plan(context_of(job.artifacts(), ["prepare", "extract"])).message


def test_a_higher_limit_generates_only_what_the_old_one_cut_and_a_lower_one_what_does_not_fit(job, tmp_path):
    rows = [{"prompt": "x" * length} for length in range(1, 25)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = job.but(f"data.path={tmp_path / 'prompts.jsonl'}", "data.held_out=0.3", "until=extract")
    job.run("until=prepare")
    prompts = {
        each: split.samples.get(each).input_ids for split in job.artifacts().splits for each in split.ids
    }
    limit = max(map(len, prompts.values())) + 1
    low = job.but(f"data.max_length={limit}")
    low.run()
    before = answers_of(low)
    cut = [each for each, answer in before.items() if answer.cut_off == CutOff.AT_MAX_LENGTH]
    with low.opened() as run:
        assert f"7 answers stopped at data.max_length={limit}" in describe_extraction(run)

    high = job.but("data.max_length=100")
    with high.opened() as run:
        assert "the answers that neither limit cuts need only a prefill" in run.abandoned_work[0]
    shutil.rmtree(job.folder / "shards")
    for slack in (1, 0):  # until the samples are prepared, the size of each split is a guess
        stored = sum(map(int, re.findall(r"answers of (\d+) are stored", plan_of(high))))
        assert stored == pytest.approx(24 - 7, abs=slack)
        high.run("until=prepare")
    assert len(list(job.folder.glob("answers/*"))) == 2
    assert generated_by(high) == sorted(prompts[each] for each in cut)
    after = answers_of(high)
    assert all((after[each] == before[each]) != (each in cut) for each in before)
    high.assert_each_sample_is_stored_once()

    for split in low.artifacts().splits:
        split.answers.path.unlink()
    assert generated_by(low) == sorted(prompts[each] for each in cut) and answers_of(low) == before


def test_the_plan_for_more_data_goes_by_what_the_run_has_measured(copy):
    at = copy.artifacts()
    timing = measured_timings(at.settings)["one_pass"]
    sequences = [each for split in at.splits for each in split.store.sequences(split.ids)]
    assert timing.written == sum(each.loss_mask.sum() for each in sequences)
    assert timing.read + timing.written == sum(len(each.input_ids) for each in sequences)
    more = copy.but("data.max_samples=80")
    plan, other = (
        check_plan(context_of(job.artifacts(), ["prepare", "extract", "train"])).message
        for job in (more, more.but("draft.mlp_size=32"))
    )
    assert re.search(
        r"measured [\d,]+ tokens/s of prefill and [\d,]+ of generation and [\d,]+ of training", plan
    )
    assert re.search(r"of generation, and assuming [\d,]+ tokens/s of training", other)


def test_the_answers_of_the_first_release_are_used_under_a_higher_limit(stored):
    own = stored.artifacts()
    old = {each: own.training_split.answers.get(each) for each in own.training_split.ids}
    assert CutOff.BY_LENGTH in {answer.cut_off for answer in old.values()}
    split = stored.but("data.max_length=256").artifacts().under_the_old_limit("training")
    assert {each: split.known_tokens(split.samples.get(each)) for each in old} == {
        each: answer.sequences for each, answer in old.items()
    }
    assert not split.answers.path.exists()


def turns_down(_sample, _answers):
    raise CannotGoOn


@pytest.mark.parametrize(
    ("next_prompt", "reason", "reused"),
    [
        (lambda *_: None, CutOff.NO, True),
        (turns_down, CutOff.BY_TEMPLATE, True),
        (lambda *_: [5] * 128, CutOff.NO_ROOM, False),
    ],
)
@pytest.mark.parametrize("released", [False, True])
def test_a_conversation_keeps_why_it_ended_and_is_reused_unless_it_lacked_room(
    copy, next_prompt, reason, reused, released
):
    at = copy.artifacts()
    split = at.training_split
    sample = replace(split.samples.get(split.ids[0]), conversation="{}")
    split.answers.forget([sample.id])

    async def end_at_once(request):
        return Completion(
            [request.stop_token_ids[0]], False, np.zeros((len(request.prompt), 4, 64), np.uint16), []
        )

    asyncio.run(generate(end_at_once, split, sample, next_prompt))
    answer = split.answers.get(sample.id)
    assert answer.cut_off == reason
    if released:
        split.answers.add(sample.id, replace(answer, cut_off=CutOff(reason == CutOff.NO_ROOM)))
    split.answers.flush()
    for limit, expected in [(256, reused), (127, True), (len(sample.input_ids), False)]:
        other = copy.but(f"data.max_length={limit}").artifacts().under_the_old_limit("training")
        assert other.known_tokens(sample) == (answer.sequences if expected else None)
    with copy.opened() as run:
        said = describe_extraction(run)
    assert ("1 conversation ended" in said) == bool(reason and not released)


def test_a_short_conversation_is_not_given_the_room_of_a_longest_sample(job, tmp_path):
    rows = [{"turns": [f"first {number}", "second " * 20, "third"]} for number in range(4)]
    (tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = job.but(f"data.path={tmp_path / 'turns.jsonl'}", "data.max_length=4096", "data.max_new_tokens=200")
    job.run("until=prepare")
    at = job.artifacts()
    sample, chat = (
        at.training_split.samples.get(at.training_split.ids[0]),
        load_chat(at.settings.model, at.target),
    )
    longest = len(chat.next_prompt(sample, [chat.encode("y" * 199 + "<|im_end|>")] * 2)) + 200
    assert (
        1
        <= room_for(at.training_split, sample, None) / disk_bytes([longest], at.training_split.store.layout)
        < 2
    )


def test_kept_and_generated_samples_share_a_split_through_a_resume_and_a_loss_of_answers(job, caplog):
    job = job.but("data.responses=keep", "data.general_share=0.3", "train.epochs=1", "until=export")
    with once_extracted(25, lambda: 1 / 0), pytest.raises(Exception, match="division by zero"):
        job.run()
    with job.but("data.general_share=0").opened() as run:
        assert "repeat the command with data.general_share=0.3." in run.abandoned_work[0]
    assert job.run() == ["extract", "train", "export"]
    split = job.artifacts().training_split
    general = {each for each in split.ids if split.samples.get(each).generate}
    assert set(split.answers.ids()) == general and 0 < len(general) < len(split.ids)
    job.assert_each_sample_is_stored_once()
    job.assert_each_sample_was_trained_on_once_an_epoch()
    (origin,) = job.folder.glob("origins/*.json")
    assert "the data's own answers and the target's answers" in origin.read_text()
    assert job.run() == [] and "lost" not in caplog.text

    before = answers_of(job)
    os.truncate(split.answers.path, 0)
    assert job.run() == [] and answers_of(job) == before and not loss_mark(split.answers.path).exists()
    for shard in split.store.shards():
        split.store.retire(shard)
    split.answers.path.unlink()
    with pytest.raises(Refusal, match=f"no shard on disk holds {len(general)} of them"):
        job.run("train.seed=1")
