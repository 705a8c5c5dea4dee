"""A model that is one of eight ranks' share of Kimi-K2.5, and prompts for it.

It has Kimi's width and depth, an eighth of its heads and vocabulary, and its 384 INT4 experts at an eighth of
their width. The folder holds only embedding, head and final norm; `rank_share_weights.py` makes up the rest.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

RANKS = 8
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "vocab_size": 163840 // RANKS,
    "num_attention_heads": 64 // RANKS,
    "num_key_value_heads": 64 // RANKS,
    "intermediate_size": 18432 // RANKS,
    "moe_intermediate_size": 2048 // RANKS,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 64.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "input_activations": None,
                "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
            }
        },
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        ],
    },
}
_SPECIAL = ["<end>", "<user>", "<assistant>", "<system>"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_model(folder: Path, config: dict[str, Any], mean_answer: float) -> range:
    """Its answers are random words, so many stop tokens give that mean length. Returns the other words."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary, width = config["vocab_size"], config["hidden_size"]
    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), vocabulary))]
    ordinary = range(len(_SPECIAL), vocabulary - round(vocabulary / mean_answer) + 1)
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, words[ordinary[0]]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_SPECIAL[0], chat_template=_TEMPLATE)
    fast.save_pretrained(folder)
    torch.manual_seed(0)
    tensors = {
        "model.embed_tokens.weight": torch.randn(vocabulary, width).bfloat16(),
        "lm_head.weight": (torch.randn(vocabulary, width) / width**0.5).bfloat16(),
        "model.norm.weight": torch.ones(width).bfloat16(),
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    stops = {"eos_token_id": [0, *range(ordinary.stop, vocabulary)]}
    (folder / "generation_config.json").write_text(json.dumps(stops))
    return ordinary


def save_conversations(path: Path, mean_prompt: float, answers: np.ndarray, words: range) -> None:
    """Of random words. The prompts' lengths are log-normal, and `answers` holds those of the answers."""
    random, spread = np.random.default_rng(0), 0.8
    prompts = random.lognormal(np.log(mean_prompt) - spread**2 / 2, spread, len(answers))
    prompts = prompts.clip(4, 8 * mean_prompt)

    def text(length: float) -> str:
        return " ".join(f"w{id}" for id in random.integers(words.start, words.stop, int(length)))

    with path.open("w") as file:
        for user, assistant in zip([*map(text, prompts)], map(text, answers), strict=True):
            messages = [{"role": "user", "content": user}, {"role": "assistant", "content": assistant}]
            print(json.dumps({"messages": messages}), file=file)
