"""The Llama draft as the rest of the code sees it. torch and speculators are imported only when needed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.kind import Kind
from eagle3pipe.drafts.llama import formats
from eagle3pipe.drafts.llama.shape import LlamaShape, sized_for
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.target.facts import Target

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from eagle3pipe.drafts.step.matrix import Matrix
    from eagle3pipe.drafts.step.weights import Weights


class Llama(Kind[LlamaShape]):
    shape_type = LlamaShape
    readable = "speculators' eagle3 nor a LlamaForCausalLMEagle3"
    library = "speculators"

    def shape(self, draft: DraftSettings, target: Target) -> LlamaShape:
        return sized_for(draft, target)

    def reads(self, config: dict[str, Any]) -> bool:
        return formats.layer_of(config) is not None

    def read_shape(self, config: dict[str, Any], target: Target) -> LlamaShape:
        return formats.read_shape(config, target)

    def flat_config(self, shape: LlamaShape, target: Target, dtype: str) -> dict[str, Any]:
        return formats.flat_config(shape, target, dtype)

    def oldest_vllm(self, shape: LlamaShape) -> str:
        if shape.qk_norm:
            return "0.32.0"  # no earlier release was looked at
        # Until 0.24 these two were dropped from speculators' config. No release before 0.22 was looked at.
        return "0.25.0" if shape.input_norm == "per_layer" or shape.norm_output else "0.22.0"

    def max_positions(self, config: dict[str, Any]) -> int:
        return int((formats.layer_of(config) or {})["max_position_embeddings"])

    def speculation(self, shape: LlamaShape, folder: Path, target: Target) -> dict[str, Any]:
        # vLLM would give the draft the target's attention backend, and those for MLA crash on a Llama layer.
        backend = {"attention_backend": "TRITON_ATTN"} if target.uses_mla else {}
        # For one layer with a window, that manager splits the target's cache into a group for each
        # layer. Beside Kimi the cache then holds half as much, and vLLM 0.22 cannot make the pages fit.
        splits = shape.window and not _mixes_caches(target)
        cache: dict[str, Any] = {"--disable-hybrid-kv-cache-manager": []} if splits else {}
        return {"method": "eagle3", "model": str(folder), **backend, **cache}

    def write_config(
        self, shape: LlamaShape, target: Target, layer_ids: list[int], dtype: str, path: Path
    ) -> None:
        from eagle3pipe.drafts.llama.model import config_of

        config = config_of(shape, target, layer_ids)
        config.dtype = config.transformer_layer_config.dtype = dtype
        config.to_json_file(path)  # `save_pretrained` would add Python code to trust

    def build(
        self,
        shape: LlamaShape,
        target: Target,
        layer_ids: list[int],
        tensors: Mapping[str, Tensor],
        target_norm: Tensor,
        target_head: Tensor,
    ) -> nn.Module:
        from eagle3pipe.drafts.llama.model import assemble, config_of

        of_target = {"verifier_norm.weight": target_norm, "verifier_lm_head.weight": target_head}
        return assemble(config_of(shape, target, layer_ids), {**tensors, **of_target})

    def load(self, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
        from eagle3pipe.drafts.llama.model import assemble, stored_config

        return assemble(stored_config(config), tensors)

    def forward(self, model: Any, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
        from eagle3pipe.drafts.llama.reference import forward

        return forward(model, states, input_ids, after, count)

    def fast_step(
        self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]
    ) -> Weights:
        from eagle3pipe.drafts.llama.step import LlamaWeights

        return LlamaWeights(model, device, dtype, matrix)


def _mixes_caches(target: Target) -> bool:
    """Whether it has windowed or recurrent layers of its own, and so needs vLLM's hybrid cache manager."""
    config = target.text_config
    if layer_types := config.get("layer_types"):
        return set(layer_types) != {"full_attention"}
    windowed = config.get("sliding_window") and config.get("use_sliding_window", True)
    return bool(windowed) or any(re.search("mamba|linear_|hybrid|conv_|chunk", key) for key in config)


LLAMA = Llama()
