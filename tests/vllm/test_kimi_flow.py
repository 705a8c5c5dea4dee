"""A tiny Kimi-K2.5 goes through the whole flow on real vLLM, once; each test looks at one side of it."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from eagle3pipe.engine.registry import list_engines
from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.evaluating import Evaluate, measurements
from eagle3pipe.store.record import loads_of
from eagle3pipe.system.files import read_json
from eagle3pipe.system.processes import Mark
from flows.config import load_settings
from tests import tiny
from tests.conftest import at_home
from tests.data.tiktoken_tokenizer import IDS
from tests.vllm.environment import ENVIRONMENT, INSIDE, needs_vllm
from tests.vllm.story import LAYERS, SAMPLES, SMALL, finish, kill_during_extraction
from tests.vllm.tiny_kimi import build_kimi, save_kimi

pytestmark = [pytest.mark.vllm, needs_vllm, pytest.mark.timeout(1800)]

ON_CPU = [
    f"engine.python='{ENVIRONMENT}'",
    "engine.tensor_parallel_size=2",
    "engine.args=[--dtype,float32,--enforce-eager,--kv-cache-memory-bytes,200M]",
    "engine.flags.kv_transfer_config={kv_connector:CpuConnector,kv_connector_module_path:cpu_connector}",
    f"engine.env.PYTHONPATH='{INSIDE}'",
    f"engine.env.VLLM_CACHE_ROOT='{ENVIRONMENT / 'cache'}'",
    "engine.env.PYTHONDONTWRITEBYTECODE=''",  # every process of vLLM would compile it anew
    "engine.env.TORCH_COMPILE_DISABLE=1",
    "engine.env.OMP_NUM_THREADS=1",
    "engine.env.VLLM_CPU_OMP_THREADS_BIND=nobind",
]
# The CPU build cannot mix MLA with the draft's plain attention. One rank starts sooner than two.
SERVING = ["evaluate.serve=true", "engine.env.VLLM_MLA_DISABLE=1", "engine.tensor_parallel_size=1"]


@pytest.fixture(scope="module")
def story(tmp_path_factory, prefect):
    """Killed during extraction, repeated, and then asked to serve the draft."""
    folder = tmp_path_factory.mktemp("kimi")
    story = SimpleNamespace(run=folder / "run", reference=save_kimi(folder / "model", build_kimi()))
    data = tiny.save_conversations(folder / "data.jsonl", SAMPLES)
    overrides = [
        *SMALL,
        *ON_CPU,
        "data.held_out=0.4",  # enough proposals for the served check to come to a conclusion
        "evaluate.temperature=0",
        "draft.window=5",  # so short that one token more or less would change the drafts
        f"model.path={folder / 'model'}",
        f"data.path={data}",
        f"run.dir={story.run}",
    ]
    command = [sys.executable, "-m", "flows.train", *overrides]

    with at_home(folder / "home"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        kill_during_extraction(command, story.run, folder / "killed.log")
        story.checks = {each["id"]: each for each in read_json(story.run / "preflight.json")["checks"]}
        story.killed, story.engines_before = run_status(story.run), list_engines()
        finish(command)
        story.resumed, story.engines_after = run_status(story.run), list_engines()
        story.engine = look_at(story.engines_after[0])
        finish([*command, *SERVING])
        story.artifacts = Artifacts(load_settings([*overrides, *SERVING]))
        story.left_running = [
            process for load in loads_of(story.run) for process in Mark("engine", load).processes()
        ]
    return story


def look_at(engine):
    processes = [psutil.Process(each.pid) for each in Mark("engine", engine.id).processes()]
    sockets = [socket for process in processes for socket in process.net_connections()]
    return SimpleNamespace(
        key=engine.key,
        log=engine.log.read_text(),
        command_lines=[" ".join(process.cmdline()) for process in processes],
        addresses={socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN},
        status_without_key=httpx.get(f"{engine.url}/v1/models", trust_env=False).status_code,
        strays=list(Path(engine.handover).iterdir()),
    )


def stored(split):
    return list(split.store.sequences(split.ids))


def test_engine_and_trainer_are_rehearsed_unasked_and_leave_nothing(story):
    assert [story.checks[id]["status"] for id in ("head", "rehearsal", "train_step")] == ["pass"] * 3
    assert not (story.run / "rehearsal.partial").exists()


def test_vllms_log_probabilities_are_compared_in_the_canary_and_on_real_samples(story):
    log = (story.run / "logs/run.log").read_text()
    for when in ("The canary passed", "real samples too"):
        assert re.search(f"{when}.*its log-probabilities are within", log)


def test_a_killed_run_resumes_on_the_same_engine(story):
    assert 0 < story.killed["samples"] < story.resumed["samples"]
    assert len(story.engines_before) == 1
    assert story.engines_after == story.engines_before
    assert story.resumed["engine_loads"] == 1
    assert set(story.resumed["stages"].values()) == {"done"}
    assert story.engine.strays == []


def test_all_ranks_stay_on_loopback_behind_a_key_that_shows_nowhere(story):
    engine = story.engine
    assert sum("Worker_TP" in line for line in engine.command_lines) == 2
    assert (engine.addresses, engine.status_without_key) == ({"127.0.0.1"}, 401)
    assert engine.key not in " ".join([engine.log, *engine.command_lines])
    files = [path for path in story.run.rglob("*") if path.is_file()]
    assert [path for path in files if engine.key.encode() in path.read_bytes()] == []


def test_the_states_are_those_of_transformers(story):
    import torch

    model, last = story.reference.model, []
    sequences = stored(story.artifacts.training_split) + stored(story.artifacts.evaluation_split)
    assert len(sequences) == SAMPLES
    with model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])), torch.no_grad():
        for sequence in sequences:
            layers = model(torch.tensor(sequence.input_ids[None, :-1]), output_hidden_states=True)
            expected = torch.stack([*(layers.hidden_states[n][0] for n in LAYERS), last.pop()[0]], dim=1)
            # Shards hold bfloat16, whose last bit is 1 in 256.
            torch.testing.assert_close(sequence.states_tensor().float(), expected, rtol=2**-7, atol=1e-3)


def test_greedy_answers_ignore_the_models_sampling_defaults(story):
    import torch

    sequences = stored(story.artifacts.evaluation_split)
    assert sequences
    for sequence in sequences:
        with torch.no_grad():
            greedy = story.reference(torch.tensor(sequence.input_ids[None, :-1])).logits[0].argmax(-1)
        answered = sequence.loss_mask[1:]
        assert greedy[answered].tolist() == sequence.input_ids[1:][answered].tolist()


def test_sampled_answers_stay_in_the_nucleus_and_end_with_the_turn(story):
    import torch

    ahead, ends = [], set()
    for sequence in stored(story.artifacts.training_split):
        tokens, answered = torch.tensor(sequence.input_ids).long(), sequence.loss_mask[1:]
        with torch.no_grad():
            chances = (story.reference(tokens[None, :-1]).logits[0] / 0.6).softmax(-1)
        ahead += (chances * (chances > chances.gather(1, tokens[1:, None]))).sum(1)[answered].tolist()
        assert IDS["<|im_end|>"] not in tokens[1:][answered][:-1]
        ends.add(int(tokens[-1]))
    assert 0 < max(ahead) < 0.951
    assert IDS["<|im_end|>"] in ends


def test_vllm_serves_the_draft_as_the_replay_predicts(story):
    replayed = json.loads((story.run / "evaluation.json").read_text())
    served = replayed["served"]
    assert all(
        0 < share < 1 for share in served["acceptance_by_position"]
    )  # or equal counts would say little
    assert (served["tokens"], served["drafts"]) == (replayed["tokens"], replayed["drafts"])
    assert served["identical_answers"] == served["answers"]
    assert (served["agrees"], served["warnings"]) == (True, [])
    assert served["agreement"]["rate"] == 1
    assert list(replayed["speed"]["by_streams"]) == ["1", "8", "12"] and not replayed["speed"]["estimate"]
    assert story.left_running == []


def test_a_measurement_that_was_cut_short_does_not_load_again_what_it_has_measured(story):
    result = measurements(story.artifacts)[0].stored.served
    before = result.read_text()
    result.unlink()
    Evaluate(story.artifacts).work()
    assert result.read_text() == before
    assert len(loads_of(story.run)) == 3
