"""What needs no SGLang: the refusals, and the command."""

import json
import shlex
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from eagle3pipe.drafts.eagle3.layer_ids import KEY, sglang_layer_ids, with_layer_ids
from eagle3pipe.drafts.io.sglang import for_sglang
from eagle3pipe.engine.serve_commands import sglang_command
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from flows.config import load_settings
from tests.sglang.stored import save_draft


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": "mla", "norm_before_residual": True}, "draft.norm_before_residual=false"),
        ({"layer_ids": [1, 4, 5]}, r"layers \[1, 4, 5\]"),
        ({"kind": "mla", "rope": {"attention_factor": 1.0}}, "attention_factor=1.0"),
    ],
)
def test_a_draft_that_sglang_would_run_wrongly_is_refused(deepseek, tmp_path, options, reason):
    with pytest.raises(Refusal, match=reason):
        for_sglang(save_draft(tmp_path / "draft", deepseek, **options), deepseek)


def test_a_latent_target_that_is_not_built_on_deepseek_can_name_any_layers(tmp_path):
    config = {"architectures": ["LongcatFlashForCausalLM"], "kv_lora_rank": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    longcat = Target("a/longcat", "c0ffee", "fingerprint", tmp_path, {})
    written = with_layer_ids({}, [1, 9, 20], longcat)
    assert written["eagle_config"][KEY] == [0, 8, 19] and sglang_layer_ids(written, longcat) == [1, 9, 20]


def test_an_embedding_of_its_own_is_refused_and_a_rounded_copy_is_not(target, tmp_path):
    draft = save_draft(tmp_path / "draft", target)
    path = draft.path("model.safetensors")
    tensors = {name: each.half() for name, each in load_file(path).items()}
    save_file(tensors, path)
    assert for_sglang(draft, target)
    tensors["embed_tokens.weight"][-1] *= 1.1
    save_file(tensors, path)
    with pytest.raises(Refusal, match="an embedding of its own"):
        for_sglang(draft, target)


def test_the_command_for_kimi_has_what_the_target_and_each_kind_of_draft_need(tmp_path):
    config = {"kv_lora_rank": 512, "max_position_embeddings": 262144, "rope_scaling": {"factor": 8}}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))
    kimi = Target("moonshotai/Kimi-K2.5", "c0ffee", "fingerprint", tmp_path, {})
    settings = load_settings(["+model=kimi_k25", "evaluate.draft_tokens=5"])
    mla, llama = (
        " ".join(shlex.split(sglang_command(settings, kimi, Path("/draft"), *attention).replace("\\\n", "")))
        for attention in ((True, None), (False, 512))
    )
    assert mla == (
        "NCCL_P2P_DISABLE=1 sglang serve --model-path moonshotai/Kimi-K2.5 --host 127.0.0.1 --tp-size 8 "
        "--trust-remote-code --revision c0ffee --context-length 262144 --speculative-algorithm EAGLE3 "
        "--speculative-draft-model-path /draft --speculative-num-steps 5 --speculative-eagle-topk 1 "
        "--speculative-num-draft-tokens 6 --speculative-draft-model-quantization unquant"
    )
    assert llama == f"{mla} --speculative-draft-window-size 512 --speculative-draft-attention-backend triton"
    with pytest.raises(Refusal, match="Mistral's own format"):
        sglang_command(settings, kimi, Path("/models/Mistral-7B/eagle3"), False, None)
