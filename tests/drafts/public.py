"""Drafts as their trainers publish them."""

import json

from safetensors.torch import load_file, save_file

from tests.drafts.models import YARN

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_KEPT = ("architectures", "model_type", "vocab_size", "rms_norm_eps", "rope_theta", *_SIZES, *_LATENT)
# The settings with which the flow trains a draft that `publish_mla` can take.
PLAIN = {"kind": "mla", "vocab_size": None, "input_norm": "none", "norm_output": False}


def publish_mla(ours, folder, **more):
    """One of our MLA drafts in the layout of the public Kimi draft, with its YaRN: only nested layer ids that
    count one lower, no embedding, `midlayer.`, and two files."""
    stored = json.loads((ours / "config.json").read_text())
    lower = [layer - 1 for layer in stored["eagle_aux_hidden_state_layer_ids"]]
    config = {key: stored[key] for key in _KEPT} | {
        "rope_scaling": YARN | {"original_max_position_embeddings": 4096},
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": lower, "use_aux_hidden_state": True, "other": 1},
        "torch_dtype": stored["dtype"],
        "made_by_another_trainer": {"unknown": True},
    }
    tensors = load_file(ours / "model.safetensors")
    tensors = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
    del tensors["embed_tokens.weight"]
    files = {name: f"model-0000{1 + ('mlp' in name)}-of-00002.safetensors" for name in tensors}
    folder.mkdir()
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config | more))
    return folder
