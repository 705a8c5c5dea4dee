import asyncio
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from eagle3pipe.engine.client import Client, healthy
from eagle3pipe.engine.launch import launch_for, replica_command
from eagle3pipe.engine.resident import find_engine, use_engine
from eagle3pipe.extraction.extractor import Extractor
from eagle3pipe.manage.import_states import import_hidden_states
from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.retention import superseded
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.report.summary import describe_extraction
from eagle3pipe.system import progress
from eagle3pipe.system.errors import StageFailure
from eagle3pipe.system.processes import free_port
from eagle3pipe.system.watchdog import Watch
from tests import tiny
from tests.engine.test_concurrency import metrics
from tests.pipeline.proxy import change_states, proxied
from tests.pipeline.runs import once_extracted, wait_for

pytestmark = pytest.mark.slow

LAYER_IDS = [2, 4, 5, 8]


@pytest.fixture
def job(job):
    return job.but("until=extract")


def stored(split):
    return list(split.store.sequences(split.ids))


def assert_states_are_transformers(llama, split, greedy):
    for sequence in stored(split):
        states, best = tiny.reference_states(llama, sequence.input_ids[:-1].tolist(), LAYER_IDS)
        rtol = 0.07 if split.store.layout.dtype == "fp8" else 0.005
        torch.testing.assert_close(sequence.states_tensor().float(), states, rtol=rtol, atol=1e-4)
        agrees = (sequence.input_ids[1:] == best)[sequence.loss_mask[1:]]
        assert len(agrees) and agrees.all() == greedy


@pytest.mark.parametrize(("responses", "concurrency"), [("generate", 64), ("generate", 1), ("keep", 64)])
def test_stored_states_equal_transformers_for_each_layer_id(job, llama, responses, concurrency):
    job = job.but(f"data.responses={responses}", f"engine.concurrency={concurrency}", "data.max_samples=20")
    assert job.run() == ["prepare", "fetch", "extract"]
    job.assert_each_sample_is_stored_once()
    assert_states_are_transformers(llama, job.artifacts().training_split, greedy=responses == "generate")
    assert_states_are_transformers(llama, job.artifacts().evaluation_split, greedy=True)


def test_tokens_count_as_progress_before_any_answer_has_come(job, monkeypatch):
    shown, moves, notes = threading.Event(), [], []

    def note(work):
        if work.label == "extract" and not shown.is_set():
            if work.position:
                notes.append((work.done, work.note, moves.count("The engine")))
                shown.set()
            else:
                moves.clear()

    monkeypatch.setattr(Watch, "moved", lambda watch, *_: moves.append(watch._who))
    monkeypatch.setattr(progress, "watchers", [note])
    with proxied(job, lambda request, _: request.get("stop_token_ids") and not shown.wait(60)) as held:
        held.run("data.max_samples=6")
    [(done, text, engine_moves)] = notes
    assert done == 0 and text.endswith(" tokens/s") and engine_moves


def test_sampled_answers_follow_the_seed_and_evaluation_stays_greedy(job, llama):
    def answers(*overrides):
        sampled = job.but("data.temperature=1", "data.max_samples=10", *overrides)
        sampled.run()
        assert_states_are_transformers(llama, sampled.artifacts().evaluation_split, greedy=True)
        return [each.input_ids.tolist() for each in stored(sampled.artifacts().training_split)]

    first = answers()
    for kind in ("answers", "shards"):
        shutil.rmtree(job.folder / kind)
    assert first == answers("engine.concurrency=2") != answers("data.seed=1")


def test_the_target_answers_every_turn_and_cut_off_answers_are_counted(job, llama, tmp_path):
    from transformers import AutoTokenizer

    rows = [{"turns": [f"first {number}", "second"]} for number in range(12)]
    (tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = AutoTokenizer.from_pretrained(llama)

    def end_the_first_turn(request, reply):  # a random model never does
        if request.get("stop_token_ids") and "second" not in tokenizer.decode(request["prompt"]):
            choice = reply["choices"][0]
            choice["token_ids"], choice["finish_reason"] = [tokenizer.eos_token_id], "stop"
            path = reply["kv_transfer_params"]["hidden_states_path"]
            states = tiny.reference_states(llama, request["prompt"], LAYER_IDS)[0]
            save_file({"hidden_states": states, "token_ids": torch.tensor(request["prompt"])}, path)

    with proxied(
        job.but(f"data.path={tmp_path / 'turns.jsonl'}", "engine.concurrency=1"), end_the_first_turn
    ) as job:
        job.run()
    job.assert_each_sample_is_stored_once()
    for sequence in stored(job.artifacts().training_split):
        assert tokenizer.decode(sequence.input_ids[:-8]).endswith("second<|im_end|>\n<|im_start|>assistant\n")
        assert sequence.input_ids[sequence.loss_mask].tolist() == [2, *sequence.input_ids[-8:]]
    with job.opened() as run:
        assert "12 answers stopped at data.max_new_tokens=8" in describe_extraction(run)


def test_a_request_that_fails_hangs_or_brings_a_bad_file_is_tried_again(job, llama, caplog):
    def path(reply):
        return Path(reply["kv_transfer_params"]["hidden_states_path"])

    faults = [
        lambda reply: 500,
        lambda reply: time.sleep(12),
        lambda reply: os.truncate(path(reply), 100),
        lambda reply: path(reply).unlink(),
        lambda reply: change_states(reply, lambda states: states * float("nan")),
        lambda reply: reply.clear(),
    ]
    asked = Counter()

    def spoil_first_attempts(request, reply):
        asked[str(request["prompt"])] += bool(request.get("stop_token_ids"))
        if request.get("stop_token_ids") and asked[str(request["prompt"])] == 1 and faults:
            return faults.pop()(reply)

    with proxied(job.but("engine.request_timeout=10", "data.max_samples=12"), spoil_first_attempts) as job:
        job.run()
    for cause in ("answered 500", "request_timeout", "cut short", "is not there", "NaN", "no hidden states"):
        assert cause in caplog.text
    assert not job.artifacts().training_split.set_aside()
    job.assert_each_sample_is_stored_once()
    assert_states_are_transformers(llama, job.artifacts().training_split, greedy=True)


def test_a_sample_that_always_fails_is_set_aside_with_its_reason_up_to_a_cap(job):
    job.run("until=prepare")
    split = job.artifacts().training_split
    doomed = {each: split.samples.get(each).input_ids for each in split.ids[-2:]}

    def zero_the_doomed(request, reply):
        if request["prompt"] in doomed.values():
            change_states(reply, torch.zeros_like)

    with proxied(job, zero_the_doomed) as job:
        with pytest.raises(StageFailure, match=r"failed on 2 of .* engine.max_set_aside.*all zero"):
            job.run()
        job.run("engine.max_set_aside=0.1")
        assert split.set_aside() == dict.fromkeys(
            doomed, "the states of some tokens are all zero or constant"
        )
        job.assert_each_sample_is_stored_once()
        assert job.run() == []


def test_many_bad_samples_in_a_row_are_told_apart_from_a_broken_engine(job):
    job = job.but("engine.max_set_aside=1", "data.held_out=0.5", "data.max_held_out=2")
    job.run("data.max_samples=10")
    job.run("until=prepare")
    broken = []

    def fail_new_samples(request, _reply):
        broken.extend(broken and request.get("stop_token_ids", []))
        return 500 if request.get("stop_token_ids") or len(broken) > 1 else None

    with proxied(job.but("evaluate.max_samples=1"), fail_new_samples) as job:
        broken.append("from the first new sample on")
        with pytest.raises(StageFailure, match="fails on every sample"):
            job.run()
        assert not job.artifacts().training_split.set_aside()
        broken.clear()
        job.run()
    assert len(job.artifacts().training_split.set_aside()) > 20


def test_a_sample_that_fails_when_its_shard_is_rebuilt_is_set_aside(copy):
    split = copy.artifacts().training_split
    shard = split.store.shards()[0]
    doomed = split.store.reader(shard).read(0)
    split.store.path(shard.name).unlink()
    prompt = doomed.input_ids[:-1].tolist()
    with proxied(copy, lambda request, _: 500 if request["prompt"] == prompt else None) as job:
        assert job.run() == ["extract"]
    assert list(split.set_aside()) == [doomed.sample_id]
    copy.assert_each_sample_is_stored_once()


def test_a_replica_that_is_up_but_fails_every_request_costs_no_sample(job, caplog):
    with (
        proxied(job, lambda *_: None) as good,
        proxied(job, lambda request, _: 500 if request.get("stop_token_ids") else None) as bad,
    ):
        job.run(f"engine.urls={bad.settings().engine.urls + good.settings().engine.urls}")
    assert not job.artifacts().training_split.set_aside() and "its work moves to the others" in caplog.text
    job.assert_each_sample_is_stored_once()


def test_the_work_of_a_killed_replica_moves_to_the_other(job, llama, monkeypatch, tmp_path, caplog):
    settings, target, port = job.settings(), job.artifacts().target, free_port()
    line = replica_command(job.but(f"engine.handover_dir={tmp_path / 'shared'}").settings(), target)
    with use_engine(launch_for(settings, target), target, settings.engine) as first:
        monkeypatch.setenv("VLLM_API_KEY", first.key)
        second = subprocess.Popen(f"exec env {line.replace('--port 8000', f'--port {port}')}", shell=True)
        try:
            wait_for(lambda: healthy(f"http://127.0.0.1:{port}"), second)
            urls = f"engine.urls=['{first.url}/v1','http://127.0.0.1:{port}']"
            job = job.but(urls, "engine.concurrency=4", "engine.keep=false")
            with once_extracted(12, lambda: second.send_signal(signal.SIGKILL)):
                job.run()
        finally:
            second.kill()
            second.wait()
        assert first.server.alive
    assert "its work moves to the others" in caplog.text
    job.assert_each_sample_is_stored_once()
    split = job.artifacts().training_split
    assert not split.set_aside() and run_status(job.folder)["engine_loads"] == 0
    assert json.loads((split.store.folder / "assumed.json").read_text())["assumed_layer_ids"] == [2, 4, 5]
    assert_states_are_transformers(llama, split, greedy=True)


def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_space(job):
    job = job.but("data.held_out=0.5", "data.max_held_out=2")
    job.run("data.max_samples=10")
    job.run("until=prepare")
    before, store = job.shard_files(), job.artifacts().training_split.store
    next_shard = store.folder / f"shard-{store.next_number() + 2:06d}.safetensors.partial"
    with (
        once_extracted(1, lambda: next_shard.symlink_to("/dev/full")),
        pytest.raises(StageFailure, match=r"The disk is full.*Finished work is intact"),
    ):
        job.run()
    kept = job.shard_files()
    assert kept.items() > before.items()
    assert job.run() == ["extract"]
    assert job.shard_files().items() > kept.items()
    job.assert_each_sample_is_stored_once()


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8"])
def test_states_that_speculators_extracted_are_not_extracted_again(job, llama, tmp_path, caplog, dtype):
    from datasets import Dataset

    generator, rows = torch.Generator().manual_seed(0), []
    (tmp_path / "states").mkdir()
    for number in range(20):
        ids = torch.randint(3, 259, [30], generator=generator)
        rows.append({"input_ids": ids.tolist(), "loss_mask": [0] * 20 + [1] * 10})
        states = tiny.reference_states(llama, ids.tolist(), LAYER_IDS)[0].bfloat16()
        save_file({"hidden_states": states, "token_ids": ids}, tmp_path / f"states/hs_{number}.safetensors")
    Dataset.from_list(rows).save_to_disk(tmp_path / "dataset")
    job = job.but(f"data.path={tmp_path / 'dataset'}", "data.responses=keep", f"shards.dtype={dtype}")
    job.run("until=prepare")
    split = job.artifacts().training_split
    missing, broken = (
        tmp_path / f"states/hs_{split.samples.get(each).row - 1}.safetensors" for each in split.ids[:2]
    )
    missing.unlink()
    os.truncate(broken, 500)
    with job.opened() as run:
        assert import_hidden_states(run, tmp_path / "states") == (len(split.ids) - 2, 2)
        assert not superseded(RunFolder(run.record))
    assert f"Left out {broken}" in caplog.text
    imported = job.shard_files()
    job.run("until=extract" if dtype == "fp8" else "until=evaluate")  # the canary reads the imported states
    assert job.shard_files().items() > imported.items()
    assert {shard.dtype for shard in split.store.shards()} == {dtype}
    job.assert_each_sample_is_stored_once()
    assert_states_are_transformers(llama, split, greedy=False)


def test_an_engine_that_is_up_but_stuck_is_ended(job, monkeypatch):
    monkeypatch.setattr("eagle3pipe.extraction.session._CANARY_SECONDS", 0)
    with pytest.raises(StageFailure, match="is stuck"):
        job.run()
    target = job.artifacts().target  # other tests' engines may be up in the same home
    assert find_engine(launch_for(job.settings(), target), target) is None


@pytest.mark.parametrize("responses", ["keep", "generate"])
def test_prefills_are_sent_though_the_server_shows_none_running(job, monkeypatch, responses):
    """Its cache is sure to hold only two of the longest samples."""
    job = job.but(f"data.responses={responses}", "data.max_samples=20")
    idle = metrics(0, 0, cache=2 * job.artifacts().settings.data.max_length)
    in_flight, capture = [], Extractor._capture

    def counting(extractor, *arguments):
        in_flight.append(sum(not task.done() for task in extractor._in_flight) + 1)
        return capture(extractor, *arguments)

    monkeypatch.setattr(Client, "metrics", lambda _: asyncio.sleep(0, idle))
    monkeypatch.setattr(Extractor, "_capture", counting)
    job.run()
    assert max(in_flight) > 12 if responses == "keep" else max(in_flight) == 2
