"""The Llama draft's fast forward pass, equal to speculators' but only on the rows that are scored."""

import copy
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from eagle3pipe.drafts.step.batch import Rows
from eagle3pipe.drafts.step.matrix import Matrix, linear, normed_linear
from eagle3pipe.drafts.step.weights import Weights
from eagle3pipe.errors import Refusal

LAYER = "layers.0"
ATTENTION = f"{LAYER}.self_attn"


def check_supported(model: Any) -> None:
    """The step would silently compute something else for any other layer."""
    layer = model.config.transformer_layer_config
    unsupported = {
        f"{layer.num_hidden_layers} layers": layer.num_hidden_layers != 1,
        f"a {layer.model_type} layer": layer.model_type != "llama",
        f"the activation {layer.hidden_act}": layer.hidden_act != "silu",
        "biases": any(name.endswith(".bias") for name, _ in model.named_parameters()),
        "a sliding window": model.uses_sliding_window_attn,
        "attention dropout": layer.attention_dropout,
        "partial RoPE": 2 * len(model.rotary_emb.inv_freq) != layer.head_dim,
    }
    if found := [what for what, present in unsupported.items() if present]:
        raise Refusal(
            f"The draft has {' and '.join(found)}, but only one plain Llama layer can be trained.",
            "Unset train.init_from, or name a draft of that kind.",
        )


class LlamaWeights(Weights):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]) -> None:
        check_supported(model)
        super().__init__(model, device, dtype, matrix)
        self.config, self.layer = model.config, model.config.transformer_layer_config
        self.eps = self.layer.rms_norm_eps

        self.fc = Matrix(*self.stack("fc"))
        self.q_of_token, self.q_of_state = self.halves(f"{ATTENTION}.q_proj")
        self.kv_of_token, self.kv_of_state = self.halves(f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj")
        self.out = matrix(*self.stack(f"{ATTENTION}.o_proj"))
        self.gate_up = matrix(*self.stack(f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj"))
        self.down = matrix(*self.stack(f"{LAYER}.mlp.down_proj"))

        self.token_norm = self.vector(f"{LAYER}.input_layernorm")
        self.state_norm = self.vector(f"{LAYER}.hidden_norm")
        self.mlp_norm = self.vector(f"{LAYER}.post_attention_layernorm")
        self.final_norm = self.vector("norm")
        self.input_norm = None
        if self.config.norm_before_fc:
            self.input_norm = self.vector("input_norm")
        elif self.config.fc_norm:
            self.input_norm = self.vector(*(f"fc_norm.{i}" for i in range(len(model.fc_norm))))

        self.rotary = copy.deepcopy(model.rotary_emb).to(device)
        self.add_heads(model.lm_head.weight, model.verifier_norm.weight, model.verifier_lm_head.weight)

    def unroll(
        self, ops: ModuleType, states: Tensor, input_ids: Tensor, rows: Rows, longest: int
    ) -> list[Tensor]:
        cos, sin = self.rotary(
            self.target_norm, torch.arange(longest + len(rows.scored), device=self.device)[None]
        )
        angles = torch.cat([cos[0].chunk(2, 1)[0], sin[0].chunk(2, 1)[0]], 1)  # [positions, D]
        return _unroll(self, ops, states, input_ids, rows, angles)


def _unroll(
    w: LlamaWeights, ops: ModuleType, states: Tensor, input_ids: Tensor, rows: Rows, angles: Tensor
) -> list[Tensor]:
    eps, width = w.eps, w.layer.hidden_size
    heads, kv_heads = w.layer.num_attention_heads, w.layer.num_key_value_heads
    steps, count = rows.scored.shape

    # Every draft position reads the same tokens, shifted, so their share of q, k and v is computed once.
    token_q = normed_linear(w.embedding[input_ids[rows.padded]], w.token_norm, width, eps, w.q_of_token, ops)
    token_kv = normed_linear(w.embedding[input_ids], w.token_norm, width, eps, w.kv_of_token, ops)

    if w.input_norm is None:
        state = linear(states, w.fc)
    else:
        normed_width = width if w.config.fc_norm else states.shape[1]
        state = normed_linear(states, w.input_norm, normed_width, eps, w.fc, ops)
    _, normed = ops.add_norm(state, None, w.state_norm, eps, w.dtype, False)
    context = ops.add_rotate(linear(normed, w.kv_of_state), token_kv, angles[rows.positions], kv_heads)

    # From here on, only the rows.
    state, token_kv = state.index_select(0, rows.at), token_kv.index_select(0, rows.padded)
    positions = rows.positions[rows.at]
    own = context.new_empty(0, count, *context.shape[1:])
    outputs = []
    for k in range(steps):
        turn = angles[positions + k]
        state, normed = ops.add_norm(state, None, w.state_norm, eps, w.dtype, w.config.norm_before_residual)
        if k:
            kv = ops.add_rotate(linear(normed, w.kv_of_state), token_kv[k : k + count], turn, kv_heads)
            own = torch.cat([own, kv[None]])
        queries = ops.add_rotate(linear(normed, w.q_of_state), token_q[k : k + count], turn, heads)
        attended = linear(ops.attend(queries, context, own, rows), w.out)
        state, normed = ops.add_norm(state, attended, w.mlp_norm, eps, w.dtype, False)
        mixed = linear(ops.swiglu(linear(normed, w.gate_up)), w.down)
        state, output = ops.add_norm(state, mixed, w.final_norm, eps, w.dtype, w.config.norm_output)
        outputs.append(output)
    return outputs
