"""A tiny random Kimi-K2.5, laid out as the real checkpoint is."""

import json

from tests.data.tiktoken_tokenizer import IDS, VOCAB_SIZE, save_tiktoken_tokenizer

TEXT_CONFIG = {
    "hidden_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "q_lora_rank": 64,
    # vLLM's MLA kernels exist for the real sizes only.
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
}
IMAGE_PROCESSOR = {
    "media_proc_cfg": {
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
}
TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": IDS["[BOS]"], "eos_token_id": IDS["[EOS]"]}


def build_kimi(**changes):
    """Its language model as transformers runs it, to hold vLLM's states against."""
    import torch
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    torch.manual_seed(24)  # its answers vary, repeat tokens, and sometimes end their turn
    text_config = json.loads(
        json.dumps(TEXT_CONFIG | TOKENS | changes)
    )  # transformers changes what it is given
    model = DeepseekV3ForCausalLM(DeepseekV3Config(**text_config, initializer_range=0.05)).eval()
    model.model.embed_tokens.weight.data.normal_(std=3)  # or its answers would repeat a single token
    # Decided answers from a few tokens, which a draft can partly learn from a small run.
    spoken = torch.zeros(VOCAB_SIZE, 1)
    spoken[[*range(ord("a"), ord("u")), IDS["<|im_end|>"]]] = 8
    model.lm_head.weight.data *= spoken
    model.model.norm.weight.data.uniform_(0.2, 2.0)
    return model


def save_kimi(folder, model, **changes):
    """`changes` are those that the model was built with."""
    from safetensors.torch import load_file, save_file

    save_tiktoken_tokenizer(folder)
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    nested = {f"language_model.{name}": tensor.clone() for name, tensor in weights.items()}
    save_file(nested, folder / "model.safetensors", {"format": "pt"})
    files = {
        "config.json": {
            "architectures": ["KimiK25ForConditionalGeneration"],
            "model_type": "kimi_k25",
            "dtype": str(model.dtype).removeprefix("torch."),
            "image_token_id": IDS["[BOS]"],
            "media_placeholder_token_id": IDS["[BOS]"],
            "tie_word_embeddings": False,
            "text_config": TEXT_CONFIG
            | TOKENS
            | changes
            | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]},
            "vision_config": {"num_hidden_layers": 1},
        },
        "preprocessor_config.json": IMAGE_PROCESSOR,
        # If this reached the engine, its greedy answers would not be the model's.
        "generation_config.json": {"repetition_penalty": 5.0},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return model
