import copy
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from speculators.models.eagle3 import Eagle3SpeculatorConfig
from transformers import DynamicCache

from eagle3pipe.drafts.eagle3.draft import Draft
from eagle3pipe.evaluation.figures import summarise
from eagle3pipe.evaluation.replay import replay_devices, replay_draft, replay_sequence
from eagle3pipe.settings import Settings
from eagle3pipe.states import Layout
from eagle3pipe.store.shard_file import HEADER_BYTES, DamagedShard
from eagle3pipe.system import progress
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.processes import Process, end
from tests.drafts.models import as_speculators
from tests.pipeline.runs import wait_for
from tests.training.runs import TRAIN_IDS, Run, flip_bit, sequences, states_of, target_model


def draft_by_decoding(draft, states, ids, count):
    """Token by token through speculators' own layer, each proposal fed back, as a server does it."""
    if draft.input_norm is not None:
        states = draft.input_norm(states)
    if draft.fc_norm is not None:
        states = torch.cat(
            [norm(part) for norm, part in zip(draft.fc_norm, states.chunk(3, -1), strict=True)], -1
        )
    hidden, tokens, positions = draft.fc(states), ids[:, 1:], torch.arange(ids.shape[1] - 1)[None]
    cache, proposed = DynamicCache(), []
    window = draft.sliding_window or ids.shape[1] + count
    for _ in range(count):
        joined = torch.cat([draft.embed_tokens(tokens), hidden], -1)
        angles = draft.rotary_emb(joined, positions)
        behind = positions[0, :, None] - torch.arange(int(positions[0, -1]) + 1)
        mask = ((behind >= 0) & (behind < window))[None, None]
        hidden = draft.layers[0](joined, mask, past_key_values=cache, position_embeddings=angles)[:, -1:]
        tokens = draft.lm_head(draft.norm(hidden)).argmax(-1)
        tokens = tokens if draft.d2t is None else tokens + draft.d2t[tokens]
        hidden = draft.norm(hidden) if draft.config.norm_output else hidden
        positions = positions[:, -1:] + 1
        proposed.append(int(tokens))
    return proposed


@torch.no_grad()
def draft_and_verify(model, draft, prompt, max_tokens, count):
    """The generated tokens, and how many each draft contributed."""
    ids, runs = [*prompt, int(model(torch.tensor([prompt])).logits[0, -1].argmax())], []
    while (room := len(prompt) + max_tokens - len(ids)) > 0:
        known = torch.tensor([ids])
        proposed = draft_by_decoding(
            draft, states_of(model, known)[:, :-1, :3].flatten(2).float(), known, count
        )
        verdicts = model(torch.tensor([ids + proposed])).logits[0, len(ids) - 1 :].argmax(-1).tolist()
        run = 0
        while run < min(count, room) and proposed[run] == verdicts[run]:
            run += 1
        ids += verdicts[: run + 1][:room]
        runs.append(run)
    return ids[len(prompt) :], runs


@pytest.mark.parametrize(
    ("count", "shape"),
    [
        (3, {"heads": 4, "kv_heads": 2, "window": 4}),
        (4, {"vocab_size": None, "input_norm": "joint", "norm_output": False, "window": None}),
    ],
)
def test_replay_equals_a_literal_draft_and_verify_loop(target, tmp_path, monkeypatch, count, shape):
    monkeypatch.setattr("eagle3pipe.drafts.eagle3.model._ROWS", 7)
    monkeypatch.setattr("eagle3pipe.drafts.eagle3.model._STATE_ROWS", 11)
    run = Run(tmp_path, target, draft=shape, epochs=25, lr=1e-2)
    run.train()
    folder, chosen, runs = run.export(), sequences(target.path)[:6], []
    draft = Draft.load(folder)
    theirs = as_speculators(Eagle3SpeculatorConfig.from_pretrained(folder), draft.model.state_dict())
    for sequence in chosen:
        ids = sequence.input_ids.tolist()
        answer, literal = draft_and_verify(target_model(target.path), theirs, ids[:5], len(ids) - 5, count)
        (replayed,) = replay_sequence(draft, sequence, 7)  # fewer draft tokens follow from the same pass
        assert (answer, literal) == (ids[5:], [accepted for _, accepted in replayed.drafts(count)])
        runs += literal
    assert {0, 1, count} <= set(runs), "the draft must be good enough to tell, and not perfect"
    load = partial(copy.copy, draft)  # with GPUs it goes to a child, which is given none
    evaluation = summarise(replay_draft(load, target, run.store, TRAIN_IDS[:6], count, []), count)
    assert (evaluation["drafts"], evaluation["accepted"], evaluation["samples"]) == (len(runs), sum(runs), 6)
    low, high = evaluation["confidence_interval"]
    assert low < evaluation["acceptance_length"] == 1 + sum(runs) / len(runs) < high


@pytest.fixture
def trained(target, tmp_path):
    run = Run(tmp_path, target, max_steps=1)
    run.train()
    return run


def test_a_child_gives_the_same_figures_and_reports_its_progress(trained, target, monkeypatch):
    arguments = partial(Draft.load, trained.export()), target, trained.store, TRAIN_IDS, 7
    expected, shown = replay_draft(*arguments), set()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(progress, "watchers", [lambda update: shown.add(update.done)])
    assert replay_draft(*arguments) == expected
    assert shown == set(range(len(TRAIN_IDS) + 1))


def test_each_turn_is_a_request_of_its_own(trained, target):
    sequence = sequences(target.path)[4]
    ids, mask = sequence.input_ids.tolist(), sequence.loss_mask & ~np.isin(np.arange(32), [12, 13, 14])
    answers = replay_sequence(Draft.load(trained.export()), replace(sequence, loss_mask=mask), 3)
    assert [(a.prompt_tokens, len(a.depths) + 1) for a in answers] == [(5, 7), (15, len(ids) - 15)]


def test_states_that_are_damaged_or_of_other_layers_are_not_measured(trained, target):
    load = partial(Draft.load, trained.export())
    flip_bit(trained.store.path("shard-000000"), HEADER_BYTES)
    with pytest.raises(DamagedShard):
        replay_draft(load, target, trained.store, TRAIN_IDS, 3)
    trained.store.layout = Layout([1, 4, 5, 8], 64)
    with pytest.raises(Refusal, match=r"reads layers \[2, 4, 5\]"):
        replay_draft(load, target, trained.store, TRAIN_IDS, 3)


EVALUATION = """
import functools, sys, torch
from eagle3pipe.evaluation.replay import replay_draft
torch.cuda.is_available = lambda: True
replay_draft(functools.partial(exec, sys.argv[1]), None, None, [], 3)
"""


def test_a_killed_evaluation_takes_its_gpu_process_with_it(tmp_path):
    pid = tmp_path / "pid"
    load = f"import os, time; print(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", EVALUATION, load]) as evaluation:
        try:
            child = Process.of(int(wait_for(pid.read_text, evaluation)))
        finally:
            evaluation.kill()
    try:
        wait_for(lambda: not child.alive, seconds=10)
    finally:
        end([child], 0)


def test_a_gpu_process_that_dies_fails_the_stage(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(StageFailure, match="ended with status 7"):
        replay_draft(partial(os._exit, 7), None, None, [], 3)


@pytest.mark.parametrize(
    ("train", "engine", "seen"),
    [(None, None, "9"), ([4], None, "4"), (None, [2], "2"), ([4, 2], [1, 2], "4,2,1")],
)
def test_the_replay_sees_only_the_gpus_that_the_settings_name(monkeypatch, train, engine, seen):
    settings = Settings(model={"path": "x"}, train={"devices": train}, engine={"devices": engine})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    load = partial(exec, "import os; raise LookupError(os.environ.get('CUDA_VISIBLE_DEVICES'))")
    with pytest.raises(LookupError) as raised:
        replay_draft(load, None, None, [], 3, replay_devices(settings))
    assert raised.value.args == (seen,)
