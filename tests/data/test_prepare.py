import fcntl
import gzip
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from eagle3pipe.data import workers
from eagle3pipe.data.prepare import check_rejections, preview
from eagle3pipe.data.prompts import prepare_evaluation
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.system import progress
from eagle3pipe.system.errors import Refusal
from tests.data.examples import numbered, turns

PROMPT_TOKENS = 20  # of the prompt "Q" in ChatML, a token for each marker and byte


def sides(samples):
    return [(sample.id, sample.held_out) for sample in samples]


def evaluation(prepare, samples, data=None, **settings):
    arguments = (prepare.model, prepare.target, samples, prepare.folder())
    return prepare_evaluation(EvaluateSettings(**settings), data or DataSettings(), *arguments)


def test_the_bundled_prompts_are_distinct_and_short(chatml):
    samples = chatml(None, responses="generate", max_length=160, max_rejected=0)
    assert len(samples) == 400 and all(sample.generate for sample in samples)


def test_a_limit_on_the_held_out_samples_leaves_earlier_ones_alone(chatml):
    whole = sides(chatml(numbered(300), max_held_out=3))
    assert sum(held for _, held in whole) == 3
    assert sides(chatml(numbered(300), max_samples=50, shuffle=False, max_held_out=3)) == whole[:50]


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_the_smallest_data_has_both_sides(chatml, share):
    assert sorted(held for _, held in sides(chatml(numbered(2), held_out=share))) == [False, True]
    assert [held for _, held in sides(chatml(numbered(1), held_out=share))] == [False]


@pytest.mark.parametrize("settings", [{}, {"path": None, "responses": "generate", "shuffle": True}])
def test_a_draw_spans_the_data_and_a_larger_one_continues_it(chatml, settings):
    source = settings.pop("path", numbered(400))

    def rows(count):
        return [sample.row for sample in chatml(source, max_samples=count, **settings)]

    assert {row // 100 for row in rows(30)} >= {0, 1, 2, 3} and rows(50)[:30] == rows(30)
    assert rows(400) == list(range(1, 401))


def test_rows_with_one_first_prompt_share_a_side_and_duplicates_are_removed(chatml):
    rows = [turns(f"Question {number % 40}", f"Answer {number % 120}") for number in range(150)]
    samples = chatml(rows, held_out=0.5, max_held_out=10, max_rejected=0)
    assert len({((sample.row - 1) % 40, sample.held_out) for sample in samples}) == 40
    expected = {"rows": 150, "samples": 120, "held_out": 30, "duplicates": 30, "rejected": {}}
    assert expected.items() <= samples.summary.items()


def test_the_pieces_of_a_split_conversation_share_a_side(thinker):
    rows = [turns(f"Question {number}", "Hmm.</think>A", "Sure?", "Yes.") for number in range(20)]
    samples = thinker(rows, held_out=0.5)
    assert len(samples) == 40 and len({(sample.row, sample.held_out) for sample in samples}) == 20


def test_a_sample_set_gives_back_what_it_holds(chatml):
    samples = chatml(numbered(300))
    listed = list(samples)
    assert [sample.row for sample in listed] == list(range(1, 301))
    for side in (True, False):
        assert samples.ids(side) == [sample.id for sample in listed if sample.held_out == side]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(samples.get, [sample.id for sample in listed])) == listed
    assert samples.summary["tokens"] == sum(len(sample.input_ids) for sample in listed)
    assert samples.summary["supervised_tokens"] == sum(sum(sample.loss_mask) for sample in listed)


def test_a_damaged_set_says_how_to_make_it_again(chatml):
    samples = chatml(numbered(3))
    (samples.folder / "samples.sqlite").write_bytes(b"damaged" * 100)
    with pytest.raises(Refusal, match="redo=prepare"):
        list(samples)


def test_samples_are_cut_to_the_length_limit(chatml):
    rows = [turns("Q", "long " * 10_000), turns("Q", "A", "long " * 10, "B"), turns("Q", "B")]
    samples = chatml(rows, max_length=PROMPT_TOKENS + 4)
    assert [chatml.supervised(sample) for sample in samples] == [["long"], ["A<|im_end|>"], ["B<|im_end|>"]]
    assert samples.summary["truncated"] == 2


@pytest.mark.parametrize(("responses", "reason"), [("keep", "truncated away"), ("generate", "too long")])
def test_a_prompt_must_leave_room_for_an_answer(chatml, responses, reason):
    assert len(chatml([turns("Q", "A")], responses=responses, max_length=PROMPT_TOKENS + 1)) == 1
    with pytest.raises(Refusal, match=reason):
        chatml([turns("Q", "A")], responses=responses, max_length=PROMPT_TOKENS)


def test_too_many_rejections_stop_the_run_also_when_the_samples_are_reused(chatml):
    rows = [*numbered(3), turns("Q")]
    with pytest.raises(Refusal, match=r"(?s)1 of 4 rows.*data\.max_rejected=0\.2.*1 x no answer.*:4: "):
        chatml(rows, max_rejected=0.2)
    assert [entry["line"] for entry in chatml.rejected()] == [4]
    samples = chatml(rows, max_rejected=0.25)
    chatml(numbered(3))
    assert chatml.rejected() == []
    with pytest.raises(Refusal, match="1 of 4 rows"):
        check_rejections(samples, DataSettings(max_rejected=0.1))
    assert [entry["line"] for entry in chatml.rejected()] == [4]


@pytest.fixture
def early_pool(monkeypatch):
    monkeypatch.setattr(workers, "ROWS_BEFORE_POOL", 10)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})


def test_workers_give_what_one_process_gives(thinker, request):
    path = thinker.write([row if index % 50 else turns("Q") for index, row in enumerate(numbered(700))])
    alone, rejected = list(thinker(path)), thinker.rejected()
    request.getfixturevalue("early_pool")
    spent = os.times().children_user
    assert list(thinker(path)) == alone and thinker.rejected() == rejected
    assert os.times().children_user > spent and not multiprocessing.active_children()


def test_with_a_limit_later_rows_do_not_matter(chatml, early_pool, tmp_path):
    rows = [turns(f"Question {number}", "A") | {"pad": "x" * 1000} for number in range(300)]
    path = tmp_path / "cut.jsonl.gz"
    path.write_bytes(gzip.compress(chatml.write(rows).read_bytes())[:-10])
    assert chatml(path, max_samples=20, shuffle=False).summary["rows"] == 20
    with pytest.raises(Refusal, match="is whole"):
        chatml(path)
    assert not list(chatml.run_dir.rglob("*.partial")) and not multiprocessing.active_children()


ENDLESS = """
import fcntl, itertools, os, sys
from pathlib import Path
from eagle3pipe.data import convert, rows, workers
from eagle3pipe.data.chat import encoding
from eagle3pipe.data.parsing import shapes
from eagle3pipe.settings import DataSettings, ModelSettings
from eagle3pipe.target.resolve import stored_target

encoding.forgo_torch()
lock = open(sys.argv[2], "w")
fcntl.flock(lock, fcntl.LOCK_EX)
os.sched_getaffinity, workers.ROWS_BEFORE_POOL = lambda pid: {0, 1}, 1
loaded = encoding.load_chat(ModelSettings(path=""), stored_target(Path(sys.argv[1])))
converter = convert.Converter(loaded, [shapes.ParseOptions(DataSettings(), False)], 64, 8)
tasks = itertools.repeat(convert.Task(0, rows.Row("file", 1, {"prompt": "Q"})))
outcomes = workers.Workers(converter).map(convert.Converter.convert, tasks)
print(len(list(itertools.islice(outcomes, 2))[1][1].samples[0].loss_mask), flush=True)
sys.stdin.read()
"""


def test_workers_neither_share_the_parents_lock_nor_outlive_it(chatml, tmp_path):
    lock = tmp_path / "run.lock"
    command = [sys.executable, "-c", ENDLESS, chatml.target.folder, lock]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert int(parent.stdout.readline()) == PROMPT_TOKENS  # also without torch
        holder = psutil.Process(parent.pid)
        workers = holder.children()

        def has_lock(process):
            return str(lock) in [file.path for file in process.open_files()]

        try:
            deadline = time.monotonic() + 60  # the second worker may not have started yet
            while any(map(has_lock, workers)) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert [has_lock(process) for process in (holder, *workers)] == [True, False, False]
            with lock.open() as other, pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for worker in workers:
                worker.suspend()  # as if stuck in native code, where it cannot notice anything
            parent.kill()
            assert parent.communicate(timeout=60)[0] == ""  # the pipe stays open while a worker lives
        finally:
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


def test_generated_held_out_samples_are_evaluated_under_their_own_ids(chatml):
    samples = chatml(
        [{"turns": [f"Question {number}", "Why?"]} for number in range(60)], responses="generate"
    )
    assert {prompt.id: prompt for prompt in evaluation(chatml, samples)} == {
        id: samples.get(id) for id in samples.ids(True)
    }


def test_kept_answers_are_left_out_of_the_evaluation_prompts(chatml):
    (prompt,) = evaluation(chatml, chatml(numbered(2)))
    assert prompt.generate and prompt.held_out and not any(prompt.loss_mask)
    assert chatml.text(prompt) == "<|im_start|>user\nQuestion 0<|im_end|>\n<|im_start|>assistant\n"
    assert len(evaluation(chatml, chatml(numbered(1)))) == 0


def test_evaluation_prompts_that_are_trained_on_are_left_out(chatml, caplog):
    samples = chatml(numbered(2))
    data = DataSettings(columns={"prompt": "ask"})  # for the training data; these rows may lack it
    path = chatml.write([{"question": "Question 0"}, {"ask": "New"}])
    assert len(evaluation(chatml, samples, data, path=str(path))) == 2 and not caplog.text
    assert [each.row for each in evaluation(chatml, samples, path=str(chatml.write(numbered(3))))] == [1, 3]
    assert "1 left out because training or a draft has seen" in caplog.text
    with pytest.raises(Refusal, match="Give new prompts"):
        evaluation(chatml, samples, path=str(chatml.write([{"prompt": "QUESTION  1"}])))


@pytest.mark.parametrize("own_prompts", [False, True])
def test_no_later_work_replaces_the_bars_of_the_training_data(chatml, monkeypatch, own_prompts):
    bars = {}
    monkeypatch.setattr(progress, "watchers", [lambda work: bars.update({work.label: work})])
    samples = chatml(numbered(50), max_samples=40, shuffle=True, general_share=0.2)
    path = str(chatml.write([{"prompt": f"Other {number}"} for number in range(3)])) if own_prompts else None
    prompts = evaluation(chatml, samples, path=path)
    assert bars["prepare"].done == bars["prepare"].total == len(samples) > 40
    assert bars["prompts"].done == bars["prompts"].total == len(prompts) < 40
    assert (bars["shuffle"].done, bars["read"].done) == (50, 40)


def test_a_preview_reads_the_first_rows_and_writes_nothing(chatml):
    path = chatml.write([turns("Q"), *(turns("Q", letter) for letter in "ABCDEFG")])
    before = sorted(chatml.run_dir.rglob("*"))
    seen = preview(
        DataSettings(path=str(path), responses="keep"), chatml.model, chatml.target, chatml.run_dir, 4
    )
    assert sorted(chatml.run_dir.rglob("*")) == before
    assert (seen.rows, seen.tally.rejected, seen.estimated_rows) == (4, {"no answer": 1}, 8)
    assert (seen.mean_prompt_tokens, seen.mean_supervised_tokens) == (PROMPT_TOKENS, 2)
    assert seen.samples == [replace(sample, held_out=False) for sample in chatml(path)][:3]
