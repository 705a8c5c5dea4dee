"""Runs inside vLLM, as its worker extension: dummy weights with which a model behaves like a real one.

vLLM's own are so small that all tokens get the same states and the same few experts. With these the routing
is even, and the states pass the canary. All layers share one set of experts, so that three servers fit one
card. That set is over twenty times the card's cache, so each layer still reads it from memory.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_INT4_SPREAD = 4.6  # of values from -8 to 7
_BRANCH = 0.1  # of attention and MLP beside the token's embedding, which so decides the routing
_EXPERTS = {f"{matrix}_weight_{part}" for matrix in ("w13", "w2") for part in ("packed", "scale")}
_shared: dict[str, torch.Tensor] = {}
_load_dummies = DummyModelLoader.load_weights


class RankShare:
    """vLLM asks for a class. Importing this module does the work."""


def _share_experts(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    if name in _EXPERTS:
        parameter.data = _shared.setdefault(name, parameter.data)


@torch.no_grad()
def _load(loader: DummyModelLoader, model: torch.nn.Module, model_config: Any) -> None:
    _load_dummies(loader, model, model_config)
    torch.manual_seed(0)  # all servers get the same model
    stored, config = load_file(Path(model_config.model, "model.safetensors")), model_config.hf_config
    for name, parameter in model.named_parameters():
        size = _BRANCH if any(part in name for part in ("o_proj", "down_proj", "w2_")) else 1
        if name in stored:
            parameter.copy_(stored[name])
        elif name.endswith("_packed"):
            parameter.random_(-(2**31), 2**31 - 1)
        elif name.endswith("_weight_scale"):
            inputs = config.hidden_size if "w13_" in name else config.moe_intermediate_size
            parameter.fill_(size / _INT4_SPREAD / inputs**0.5)
        elif name.endswith("norm.weight"):
            parameter.fill_(1)
        elif name.endswith("weight"):
            parameter.normal_(std=size / parameter.shape[-1] ** 0.5)
        elif name.endswith("bias"):
            parameter.zero_()


torch.nn.modules.module.register_module_parameter_registration_hook(_share_experts)
DummyModelLoader.load_weights = _load
