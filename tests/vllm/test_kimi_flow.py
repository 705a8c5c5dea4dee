"""A tiny Kimi-K2.5 goes through the whole flow on real vLLM, once; each test looks at one side of it."""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from eagle3pipe.engine.resident import list_engines
from eagle3pipe.pipeline.status import run_status
from eagle3pipe.shards.store import ShardStore
from flows.server import stop_local
from tests import tiny
from tests.vllm.environment import ENVIRONMENT, INSIDE, ROOT, needs_vllm
from tests.vllm.tiny_kimi import save_kimi

pytestmark = [pytest.mark.vllm, needs_vllm, pytest.mark.timeout(2400), pytest.mark.xdist_group("vllm")]

SAMPLES, LAYERS = 48, [2, 4, 5]
SMALL = [
    f"model.layer_ids={LAYERS}",
    f"data.max_samples={SAMPLES}",
    "data.max_length=128",
    "data.max_new_tokens=24",
    "data.held_out=0.2",
    "shards.max_tokens=256",
    "engine.concurrency=8",
    "engine.handover_size=50MB",
    "draft.heads=4",
    "draft.kv_heads=2",
    "draft.head_dim=32",
    "draft.mlp_size=256",
    "train.nproc=1",
    "train.batch_tokens=512",
    "train.epochs=8",
    "train.lr=3e-3",
    "retries.extract=0",
    "retries.evaluate=0",
    "wandb.mode=disabled",
]
ON_CPU = [
    f"engine.python='{ENVIRONMENT}'",
    "engine.tensor_parallel_size=2",
    "engine.args=[--dtype,float32,--enforce-eager]",
    "engine.flags.kv_transfer_config={kv_connector:CpuConnector,kv_connector_module_path:cpu_connector}",
    f"engine.env.PYTHONPATH='{INSIDE}'",
    "engine.env.PYTHONDONTWRITEBYTECODE=''",  # every process of vLLM would compile it anew
    "engine.env.TORCH_COMPILE_DISABLE=1",
    "engine.env.VLLM_CPU_KVCACHE_SPACE=1",
    "engine.env.VLLM_CPU_OMP_THREADS_BIND=nobind",
]
# The CPU build cannot mix MLA with the draft's plain attention. One rank starts sooner than two.
SERVING = ["evaluate.serve=true", "engine.env.VLLM_MLA_DISABLE=1", "engine.tensor_parallel_size=1"]


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """Killed during extraction, repeated, and then asked to serve the draft."""
    folder = tmp_path_factory.mktemp("kimi")
    story = SimpleNamespace(run=folder / "run", reference=save_kimi(folder / "model"))
    data = tiny.save_conversations(folder / "data.jsonl", SAMPLES)
    command = [sys.executable, "-m", "flows.train", "+model=kimi_k25", *SMALL, *ON_CPU, "engine.keep=true"]
    command += [f"model.path={folder / 'model'}", f"data.path={data}", f"run.dir={story.run}"]

    def finish(*overrides):
        ended = subprocess.run([*command, *overrides], cwd=ROOT, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EAGLE3PIPE_HOME", str(folder / "home"))
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        patch.delenv("PREFECT_API_URL", raising=False)
        try:
            kill_during_extraction(command, story.run, folder / "killed.log")
            story.killed = run_status(story.run)
            story.pids_before = [engine.pid for engine in list_engines()]
            finish()
            story.resumed = run_status(story.run)
            story.pids_after = [engine.pid for engine in list_engines()]
            story.left_over = [list(Path(engine.handover).iterdir()) for engine in list_engines()]
            finish(*SERVING)
            story.pids_at_end = [engine.pid for engine in list_engines()]
        finally:
            for engine in list_engines():
                engine.stop()
            stop_local()
    return story


def kill_during_extraction(command, run, log):
    with log.open("w") as output, subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as child:
        try:
            while len(list(run.glob("shards/*/shard-*.json"))) < 4:
                assert child.poll() is None, log.read_text()
                time.sleep(0.02)
        finally:
            child.kill()


def test_a_killed_run_resumes_on_the_same_engine(story):
    assert 0 < story.killed["samples"] < story.resumed["samples"]
    assert len(story.pids_before) == 1
    assert story.pids_after == story.pids_before
    assert story.resumed["engine_loads"] == 1
    assert set(story.resumed["stages"].values()) == {"done"}
    assert story.left_over == [[]]


def test_the_states_are_those_of_transformers(story):
    import torch

    model, last, checked = story.reference.model, [], set()
    with model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        for sequence in stored_sequences(story.run):
            with torch.no_grad():
                layers = model(torch.tensor(sequence.input_ids[None, :-1]), output_hidden_states=True)
            expected = torch.stack([*(layers.hidden_states[n][0] for n in LAYERS), last.pop()[0]], dim=1)
            # Shards hold bfloat16, whose last bit is 1 in 256.
            torch.testing.assert_close(sequence.states_tensor().float(), expected, rtol=2**-7, atol=1e-3)
            checked.add(sequence.sample_id)
    assert len(checked) == SAMPLES


def test_greedy_answers_ignore_the_models_sampling_defaults(story):
    import torch

    store = min(stores(story.run), key=lambda each: len(each.shards()))  # of the evaluation prompts
    sequences = list(store.sequences([name for shard in store.shards() for name in shard.sample_ids]))
    assert sequences
    for sequence in sequences:
        with torch.no_grad():
            greedy = story.reference(torch.tensor(sequence.input_ids[None, :-1])).logits[0].argmax(-1)
        answered = sequence.loss_mask[1:]
        assert greedy[answered].tolist() == sequence.input_ids[1:][answered].tolist()


def test_vllm_serves_the_draft_as_the_replay_predicts(story):
    replayed = json.loads((story.run / "evaluation.json").read_text())
    served = replayed["served"]
    assert served["accepted"] > 0
    assert (served["tokens"], served["drafts"]) == (replayed["tokens"], replayed["drafts"])
    assert served["identical_answers"] == served["answers"]
    assert (served["agrees"], served["warnings"]) == (True, [])
    assert story.pids_at_end == []


def stores(run):
    return [ShardStore(path.parent) for path in run.glob("shards/*/store.json")]


def stored_sequences(run):
    for store in stores(run):
        yield from store.sequences([name for shard in store.shards() for name in shard.sample_ids])
