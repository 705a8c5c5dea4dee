"""The MLA draft as the rest of the code sees it. torch is imported only when needed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.kind import Kind
from eagle3pipe.drafts.layer_ids import with_layer_ids
from eagle3pipe.drafts.mla import formats
from eagle3pipe.drafts.mla.shape import MlaShape, sized_for
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.target.facts import Target

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from eagle3pipe.drafts.step.matrix import Matrix
    from eagle3pipe.drafts.step.weights import Weights


class Mla(Kind[MlaShape]):
    shape_type = MlaShape
    readable = f"an {formats.ARCHITECTURE}"
    library = None

    def shape(self, draft: DraftSettings, target: Target) -> MlaShape:
        return sized_for(draft, target)

    def reads(self, config: dict[str, Any]) -> bool:
        return formats.reads(config)

    def read_shape(self, config: dict[str, Any], target: Target) -> MlaShape:
        return formats.read_shape(config, target)

    def flat_config(self, shape: MlaShape, target: Target, dtype: str) -> dict[str, Any]:
        return formats.flat_config(shape, target, dtype)

    def oldest_vllm(self, shape: MlaShape) -> str:
        return "0.32.0"  # no earlier release was looked at

    def max_positions(self, config: dict[str, Any]) -> int:
        return formats.max_positions(config)

    def mended_for_vllm(self, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"model_type": formats.MODEL_TYPE}

    def speculation(self, shape: MlaShape, folder: Path, target: Target) -> dict[str, Any]:
        return {"method": "eagle3", "model": str(folder)}

    def write_config(
        self, shape: MlaShape, target: Target, layer_ids: list[int], dtype: str, path: Path
    ) -> None:
        config = with_layer_ids(self.flat_config(shape, target, dtype), layer_ids, target)
        path.write_text(json.dumps(config, indent=2))

    def build(
        self,
        shape: MlaShape,
        target: Target,
        layer_ids: list[int],
        tensors: Mapping[str, Tensor],
        target_norm: Tensor,
        target_head: Tensor,
    ) -> nn.Module:
        from eagle3pipe.drafts.mla.model import assemble

        of_target = {"verifier_norm.weight": target_norm, "verifier_lm_head.weight": target_head}
        return assemble(shape, {**tensors, **of_target})

    def load(self, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
        from eagle3pipe.drafts.mla.model import assemble

        return assemble(formats.shape_in(config), tensors)

    def forward(self, model: Any, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
        from eagle3pipe.drafts.mla.reference import forward

        return forward(model, states, input_ids, after, count)

    def fast_step(
        self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]
    ) -> Weights:
        from eagle3pipe.drafts.mla.step import MlaWeights

        return MlaWeights(model, device, dtype, matrix)


MLA = Mla()
