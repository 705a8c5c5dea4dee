"""The Llama draft's attention in the fast step, equal to speculators' but for the window.

Theirs keeps the window where it is at the first draft position. Ours moves it on, as the servers do.
"""

import copy
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from eagle3pipe.drafts.llama.model import window_of
from eagle3pipe.drafts.step.batch import Rows
from eagle3pipe.drafts.step.layer import ATTENTION, Attend, LayerInput, LayerWeights, OwnKeys
from eagle3pipe.drafts.step.matrix import Matrix, linear
from eagle3pipe.system.errors import Refusal


def check_supported(model: Any) -> None:
    """The step would silently compute something else for any other layer."""
    layer = model.config.transformer_layer_config
    unsupported = {
        f"{layer.num_hidden_layers} layers": layer.num_hidden_layers != 1,
        f"a {layer.model_type} layer": layer.model_type not in ("llama", "qwen3"),
        f"the activation {layer.hidden_act}": layer.hidden_act != "silu",
        "biases": any(name.endswith(".bias") for name, _ in model.named_parameters()),
        "attention dropout": layer.attention_dropout,
        "partial RoPE": 2 * len(model.rotary_emb.inv_freq) != layer.head_dim,
    }
    if found := [what for what, present in unsupported.items() if present]:
        raise Refusal(
            f"The draft has {' and '.join(found)}, but only one plain Llama layer can be trained.",
            "Unset train.init_from, or name a draft of that kind.",
        )


class LlamaWeights(LayerWeights):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]) -> None:
        check_supported(model)
        self.layer = model.config.transformer_layer_config
        super().__init__(model, self.layer.rms_norm_eps, device, dtype, matrix)
        self.q_of_token, self.q_of_state = self.halves(f"{ATTENTION}.q_proj")
        self.kv_of_token, self.kv_of_state = self.halves(f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj")
        self.q_norm = self.k_norm = None
        if self.layer.model_type == "qwen3":
            self.q_norm, self.k_norm = self.vector(f"{ATTENTION}.q_norm"), self.vector(f"{ATTENTION}.k_norm")
        self.rotary = copy.deepcopy(model.rotary_emb).to(device)
        self.window = window_of(model)

    def angles(self, positions: Tensor) -> Tensor:
        return torch.cat(
            [part[0].chunk(2, 1)[0] for part in self.rotary(self.target_norm, positions[None])], 1
        )

    def attention(self, ops: ModuleType, context: LayerInput, rows: Rows) -> Attend:
        heads, kv_heads = self.layer.num_attention_heads, self.layer.num_key_value_heads

        def project(x: LayerInput, matrix: Matrix, token: Tensor, norm: Tensor | None, turned: int) -> Tensor:
            """[N, all heads, D], of which the first `turned` heads are normalised and rotated."""
            own = linear(x.normed, matrix)
            if norm is None:
                return ops.add_rotate(own, token, x.angles, turned)
            first, values = (own + token).tensor_split([turned * len(norm)], 1)
            _, first = ops.add_norm(
                first.contiguous().view(-1, len(norm)), None, norm, self.eps, self.dtype, False
            )
            return ops.add_rotate(torch.cat([first.view(len(own), -1), values], 1), None, x.angles, turned)

        def keys_and_values(x: LayerInput) -> tuple[Tensor]:
            return (project(x, self.kv_of_state, x.token_kv, self.k_norm, kv_heads),)

        cache = OwnKeys(keys_and_values, context)

        def attend(x: LayerInput, token_q: Tensor) -> Tensor:
            queries = project(x, self.q_of_state, token_q, self.q_norm, heads)
            (own,) = cache.add(x)
            return ops.attend(queries, *cache.context, own, rows.within(self.window, len(own)))

        return attend
