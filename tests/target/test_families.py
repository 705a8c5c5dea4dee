"""A target is right or refused: tiny random models of many families, through preflight and the engine."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.record import loads_of
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.target.weights import copy_tensors
from tests import tiny
from tests.pipeline.runs import Job
from tests.preflight.bench import checks_for

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
RIGHT = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
    | EXPERTS
    | LATENT,
    "glm4": {},
    "gemma": {},
    "gemma3_text": {"sliding_window": 12},
    "gemma4_text": {"sliding_window": 12, "global_head_dim": 32, "vocab_size_per_layer_input": 272},
    "granite": {"logits_scaling": 8.0, "residual_multiplier": 0.5},
    "olmo2": {},
    "phi3": {},
}
# For vLLM, which runs them itself, these have a head that fits.
NOT_EMBEDDED = {
    "qwen3_5_text": {"linear_num_value_heads": 4, "linear_num_key_heads": 2},
    "qwen3_next": {"num_experts": 4, "linear_num_value_heads": 4, "linear_num_key_heads": 2, **EXPERTS},
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 128, "attention_chunk_size": 12},
}
NO_HEAD = {"gemma2": {}, "cohere": {}, "starcoder2": {}}


def save(folder, family, **changes):
    torch.manual_seed(0)
    config = (RIGHT | NOT_EMBEDDED | NO_HEAD)[family] | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | config)).eval()
    model.model.norm.weight.data.uniform_(0.2, 2.0)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return model.requires_grad_(False)


def job_for(folder):
    data = tiny.save_conversations(folder / "data.jsonl", 6)
    return Job(folder / "run", f"model.path={folder / 'model'}", f"data.path={data}", "until=extract")


def preflight(job):
    with job.opened() as run:
        return {check.id: check for check in run.checks if check.status in ("fail", "warn")}


def divergence(target, last_states, logits):
    """The largest KL divergence from the model's distribution to the one that training learns from."""
    stored = load_file(target.tensors)
    normed = torch.rms_norm(last_states, [target.hidden_size], stored["norm"], target.norm_eps)
    ours, theirs = (normed @ stored["lm_head"].T).log_softmax(-1), logits.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).max())


@pytest.mark.parametrize("family", RIGHT)
def test_stored_states_give_the_models_distribution_and_stored_answers_are_its_own(tmp_path, family):
    model, job, divergences = save(tmp_path / "model", family), job_for(tmp_path), []
    assert preflight(job) == {}
    job.run()
    at = job.artifacts()
    for sequence in at.training_split.store.sequences(at.training_split.ids):
        logits = model(torch.tensor(sequence.input_ids[None, :-1]).long()).logits[0]
        divergences.append(divergence(at.target, sequence.states_tensor()[:, -1].float(), logits))
        answered = sequence.loss_mask[1:]
        assert logits.argmax(-1)[answered].tolist() == sequence.input_ids[1:][answered].tolist() != []
    print(f"KL {max(divergences):.1e}")
    assert max(divergences) < 1e-3


@pytest.mark.parametrize("family", NOT_EMBEDDED)
def test_what_the_embedded_engine_cannot_compute_is_refused_before_a_load(tmp_path, family):
    model, job, last = save(tmp_path / "model", family), job_for(tmp_path), []
    [failed] = preflight(job).values()
    assert (failed.id, failed.status, "engine.backend=vllm" in failed.fix) == ("embedded", "fail", True)
    assert re.search("states differ|sinks", failed.message) and not loads_of(job.folder)
    job.run("until=fetch")
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0][0])):
        logits = model(torch.arange(3, 40)[None]).logits[0]
    assert divergence(job.artifacts().target, last[0], logits) < 1e-6


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma2", {}, "cap on them"),
        ("gemma4_text", {"final_logit_softcapping": 30.0}, "cap on them"),
        ("cohere", {}, "CohereLayerNorm"),
        ("starcoder2", {}, "has a bias"),
    ],
)
def test_logits_that_a_norm_and_a_head_do_not_give_are_refused_even_if_waived(
    tmp_path, family, changes, words
):
    save(tmp_path / "model", family, **changes)
    [failed] = preflight(job_for(tmp_path)).values()
    assert (failed.status, words in failed.message) == ("fail", True), failed
    with pytest.raises(Refusal, match="not its head applied to an RMS norm"):
        job_for(tmp_path).run()
    assert not loads_of(tmp_path / "run")


def edit(folder, config=lambda _: None, tensors=lambda _: None):
    content, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    config(content)
    tensors(weights)
    (folder / "config.json").write_text(json.dumps(content))
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("tied", [True, False, None])
@pytest.mark.parametrize(
    "names",
    [
        ["qweight", "scales"],
        ["weight_packed", "weight_scale"],
        ["weight", "weight_scale"],
        ["weight", "bias"],
    ],
)
def test_a_head_that_is_not_one_plain_weight_is_never_replaced_by_the_embedding(tmp_path, tied, names):
    def rename(weights):
        weights |= dict.fromkeys((f"lm_head.{name}" for name in names), weights.pop("lm_head.weight"))

    def tie(config):
        config.pop("tie_word_embeddings") if tied is None else config.update(tie_word_embeddings=tied)

    save(tmp_path / "model", "llama")
    edit(tmp_path / "model", tie, rename)
    with pytest.raises(Refusal, match=f"lm_head.{names[1]}.*quantized or has a bias"):
        copy_tensors(resolve_target(ModelSettings(path=str(tmp_path / "model")), tmp_path))


@pytest.mark.parametrize(("family", "failed"), [("llama", ["head"]), ("gemma", [])])
def test_without_a_head_or_a_word_on_tying_the_familys_default_decides(tmp_path, family, failed):
    save(tmp_path / "model", family)
    edit(tmp_path / "model", lambda c: c.pop("tie_word_embeddings"), lambda t: t.pop("lm_head.weight", None))
    assert list(preflight(job_for(tmp_path))) == failed


def test_a_wrong_norm_that_a_run_folder_keeps_is_found_and_replaced(tmp_path):
    model, job = save(tmp_path / "model", "granite"), job_for(tmp_path)
    job.run("until=fetch")
    path = job.artifacts().target.tensors
    unscaled = {name: each.clone() for name, each in load_file(path).items()}
    save_file(unscaled | {"norm": model.model.norm.weight}, path, {"eagle3pipe_format": "1"})
    away = (tmp_path / "model").rename(tmp_path / "away")
    with job.opened() as run:
        assert {check.id: check.status for check in checks_for(run.settings, ["train"])}["head"] == "skip"
    away.rename(tmp_path / "model")
    assert "redo=fetch" in preflight(job)["head"].fix
    assert preflight(job.but("redo=fetch")) == {}
    assert job.run("redo=fetch", "until=fetch") == ["fetch"] and preflight(job) == {}


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"model_type": "novel"}, {"embedded": "fail"}),
        ({"model_type": "novel", "architectures": ["Novel"]}, {"head": "warn", "embedded": "fail"}),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, {"embedded": "fail"}),
    ],
)
def test_a_model_that_transformers_cannot_load_here_is_told_apart(tmp_path, changes, status):
    save(tmp_path / "model", "llama")
    edit(tmp_path / "model", lambda config: config.update(changes))
    assert {id: check.status for id, check in preflight(job_for(tmp_path)).items()} == status


def test_code_that_comes_with_the_model_is_tried_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = save(tmp_path / "model", "llama")
    (tmp_path / "model/modeling_halved.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n"
        "    model_type = 'halved'\n"
        "class Halved(LlamaForCausalLM):\n"
        "    config_class = Config\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits = output.logits / 2\n"
        "        return output\n"
    )
    classes = {"AutoConfig": "modeling_halved.Config", "AutoModelForCausalLM": "modeling_halved.Halved"}
    edit(
        tmp_path / "model",
        lambda c: c.update(model_type="halved", architectures=["Halved"], auto_map=classes),
    )
    target = resolve_target(ModelSettings(path=str(tmp_path / "model")), tmp_path)
    copy_tensors(target, trust_remote_code=True)
    torch.testing.assert_close(load_file(target.tensors)["norm"], model.model.norm.weight / 2)


def test_the_page_lists_the_families_that_are_checked():
    page = (Path(__file__).parents[2] / "docs/targets.md").read_text()
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in re.findall(r"^\| `.*", page, re.MULTILINE)]
    assert rows == [list(RIGHT), list(NOT_EMBEDDED), list(NO_HEAD)]


def test_a_rotary_embedding_that_changes_with_the_length_is_refused_where_samples_reach_it(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    save(tmp_path / "model", "phi3", original_max_position_embeddings=100, rope_parameters=rope)
    assert list(preflight(job_for(tmp_path))) == ["embedded"]
    assert preflight(job_for(tmp_path).but("data.max_length=100")) == {}
