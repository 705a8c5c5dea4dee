"""The canary on a random Kimi of the real depth and routing, where rounding flips experts."""

import json
import logging
import re
import shutil
from dataclasses import replace

import pytest

from eagle3pipe.engine.launch import launch_for
from eagle3pipe.engine.registry import list_engines, registered
from eagle3pipe.system.errors import Refusal
from tests import tiny
from tests.gpu.cards import ONE_CARD, needs_gpu_and_vllm, preemptions
from tests.pipeline.proxy import change_states, proxied
from tests.pipeline.runs import Job
from tests.vllm.tiny_kimi import build_kimi, save_kimi

pytestmark = needs_gpu_and_vllm

DEEP = {"num_hidden_layers": 61, "n_routed_experts": 384, "num_experts_per_tok": 8}
CRAMPED = "engine.flags.kv_cache_memory_bytes=120M"  # for too few of the requests in flight
RIGHT = [2, 30, 58, 61]
CAPTURED = [2, 3, 20, 30, 31, 45, 58, 59, 60, 61]


@pytest.fixture(autouse=True)
def _own_home(caplog):
    """Instead, these tests share the session's home and so their engine."""
    caplog.set_level(logging.INFO, "eagle3pipe")


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("deep"), build_kimi(**DEEP)
    model.model.embed_tokens.weight.data /= 3
    for name, parameter in model.named_parameters():
        if "experts" in name and "down_proj" in name:
            parameter.data *= 9  # so that another expert makes a difference
    save_kimi(folder / "model", model.bfloat16(), **DEEP)
    yield Job(
        folder / "run",
        f"model.path={folder / 'model'}",
        f"data.path={tiny.save_conversations(folder / 'data.jsonl', 400)}",
        *(
            "model.trust_remote_code=true",
            "data.temperature=0.6",
            "data.top_p=0.95",
            "data.max_new_tokens=48",
        ),
        *(
            "engine.backend=vllm",
            *ONE_CARD,
            CRAMPED,
            "engine.flags.enforce_eager=true",
            "engine.keep=true",
            "until=extract",
        ),
    )
    for engine in registered():
        engine.stop()


@pytest.fixture(scope="module")
def stored(deep):
    """A run with shards, whose own engine has ended."""
    job = Job(deep.folder.with_name("stored"), *deep.overrides, "data.max_samples=20")
    job.run("engine.keep=false")
    return job


def test_a_healthy_model_passes_at_the_start_and_on_resumes(deep, caplog):
    for samples in range(60, 241, 60):
        assert "extract" in deep.run(f"data.max_samples={samples}")
    print(*re.findall(r"The (?:canary|engine) passed.*", caplog.text), sep="\n")
    print(preemptions(list_engines()[0]), "preemptions")
    assert caplog.text.count("The canary passed") == 4 and caplog.text.count("and earlier states") == 3
    assert preemptions(list_engines()[0]) > 0
    deepest = re.findall(r"median cosines of (?:[\d.]+, ){2}([\d.]+)", caplog.text)
    assert min(map(float, deepest)) < 0.97, "routing hardly differs here, so this shows nothing"


def resume(stored, folder, layers, change=lambda states: states):
    """More samples for a copy of that run, from another engine, which hands over these of its layers."""
    shutil.copytree(stored.folder, folder)
    job = Job(folder, *stored.overrides, "data.max_samples=40")
    launch = launch_for(job.settings(), job.artifacts().target)
    wide = replace(
        launch, command=[each.replace(json.dumps(RIGHT), json.dumps(CAPTURED)) for each in launch.command]
    )
    chosen = [CAPTURED.index(layer) for layer in layers]
    with proxied(job, lambda _, reply: change_states(reply, lambda x: change(x[:, chosen])), wide) as job:
        return job.run()


def test_it_passes_on_a_resume_with_a_new_engine(stored, tmp_path, caplog):
    assert "extract" in resume(stored, tmp_path / "run", RIGHT)
    print(*re.findall(r"The canary passed.*and earlier states.*", caplog.text))
    assert "and earlier states" in caplog.text


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([2, 30, 58, 60], "The last layer it captures must be 61"),
        ([3, 31, 59, 61], "stored earlier .* at layer 2 "),
        ([2, 20, 58, 61], "stored earlier .* at layer 30 "),
        ([2, 30, 45, 61], "stored earlier .* at layer 58 "),
    ],
    ids=str,
)
def test_other_layers_are_refused(stored, tmp_path, layers, words):
    with pytest.raises(Refusal, match=words) as refused:
        resume(stored, tmp_path / "run", layers)
    print(refused.value)
    assert "min_cosine" not in str(refused.value)


@pytest.mark.parametrize("power", [1, -1], ids=["applied by the engine too", "missing"])
def test_a_misplaced_final_norm_is_refused(stored, tmp_path, power):
    import torch
    from safetensors.torch import load_file

    weight = load_file(stored.artifacts().target.tensors)["norm"]

    def change(states):  # dividing the state by the weight is as if the weight were never applied
        states[:, -1] = torch.rms_norm(states[:, -1], weight.shape, weight**power)
        return states

    with pytest.raises(Refusal, match="before the final norm") as refused:
        resume(stored, tmp_path / "run", RIGHT, change)
    print(refused.value)
