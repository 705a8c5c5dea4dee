"""The fast forward pass of a draft's layer, only on the rows that are scored. A kind adds its attention."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from eagle3pipe.drafts.step.batch import Rows
from eagle3pipe.drafts.step.matrix import Matrix, linear, normed_linear
from eagle3pipe.drafts.step.weights import Weights
from eagle3pipe.drafts.tensor_names import HEAD

LAYER = "layers.0"
ATTENTION = f"{LAYER}.self_attn"


@dataclass(frozen=True)
class LayerInput:
    """What the attention is made from, for all tokens or for the rows at one draft position."""

    normed: Tensor  # [N, H] the state
    token_kv: Tensor  # the token's share of the first product for keys and values
    angles: Tensor  # [N, D] RoPE's cosines, then its sines


# Called for each draft position in turn, with the token's share of the first product for queries.
Attend = Callable[[LayerInput, Tensor], Tensor]


class LayerWeights(Weights):
    # The halves of the attention's first products that read the token's embedding, and the state.
    q_of_token: Matrix
    q_of_state: Matrix
    kv_of_token: Matrix
    kv_of_state: Matrix

    def __init__(
        self, model: Any, eps: float, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]
    ) -> None:
        super().__init__(model, device, dtype, matrix)
        self.config, self.eps = model.config, eps
        self.fc = Matrix(*self.stack("fc"))
        self.out = matrix(*self.stack(f"{ATTENTION}.o_proj"))
        self.gate_up = matrix(*self.stack(f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj"))
        self.down = matrix(*self.stack(f"{LAYER}.mlp.down_proj"))

        self.token_norm = self.vector(f"{LAYER}.input_layernorm")
        self.state_norm = self.vector(f"{LAYER}.hidden_norm")
        self.mlp_norm = self.vector(f"{LAYER}.post_attention_layernorm")
        self.final_norm = self.vector("norm")
        self.input_norm, self.input_norm_width = None, len(self.final_norm)
        if model.input_norm is not None:
            self.input_norm = self.vector("input_norm")
            self.input_norm_width = len(self.input_norm)
        elif model.fc_norm is not None:
            self.input_norm = self.vector(*(f"fc_norm.{i}" for i in range(len(model.fc_norm))))
        self.add_heads(model.lm_head.weight, model.verifier_norm.weight, model.verifier_lm_head.weight)

    @abstractmethod
    def angles(self, positions: Tensor) -> Tensor:
        """[positions, D] in float32: RoPE's cosines, then its sines."""

    @abstractmethod
    def attention(self, ops: ModuleType, context: LayerInput, rows: Rows) -> Attend:
        """Prepare attention over `context`. The function returned gives the heads' outputs, joined."""

    def completion_order(self) -> list[str]:
        """The reverse of `unroll`'s first products. The norms are small, and come last."""
        mlp = [f"{LAYER}.mlp.{name}_proj.weight" for name in ("down", "gate", "up")]
        before = [HEAD, *mlp, f"{ATTENTION}.o_proj.weight"]
        matrices = [name for name, parameter in self.trained.items() if parameter.value.ndim == 2]
        attention = [name for name in matrices if name.startswith(ATTENTION)]
        order = dict.fromkeys([*before, *attention, *matrices, *self.trained])
        return [name for name in order if name in self.trained]

    def unroll(
        self, ops: ModuleType, states: Tensor, input_ids: Tensor, rows: Rows, longest: int
    ) -> list[Tensor]:
        eps, dtype, width = self.eps, self.dtype, len(self.final_norm)
        steps, count = rows.scored.shape
        angles = self.angles(torch.arange(longest + steps, device=self.device))

        def share_of(tokens: Tensor, matrix: Matrix) -> Tensor:
            """Every draft position reads the same tokens, shifted, so their share is computed once."""
            return normed_linear(self.embedding[tokens], self.token_norm, width, eps, matrix, ops)

        # Each product comes as late as it can, so that going back, its gradient is complete early.
        if self.input_norm is None:
            state = linear(states, self.fc)
        else:
            state = normed_linear(states, self.input_norm, self.input_norm_width, eps, self.fc, ops)
        _, normed = ops.add_norm(state, None, self.state_norm, eps, dtype, False)
        token_kv = share_of(input_ids, self.kv_of_token)
        attend = self.attention(ops, LayerInput(normed, token_kv, angles[rows.positions]), rows)

        # From here on, only the rows.
        token_q = share_of(input_ids[rows.padded], self.q_of_token)
        state, token_kv = state.index_select(0, rows.at), token_kv.index_select(0, rows.padded)
        positions = rows.positions[rows.at]
        outputs = []
        for k in range(steps):
            state, normed = ops.add_norm(
                state, None, self.state_norm, eps, dtype, self.config.norm_before_residual
            )
            mine = LayerInput(normed, token_kv[k : k + count], angles[positions + k])
            attended = linear(attend(mine, token_q[k : k + count]), self.out)
            state, normed = ops.add_norm(state, attended, self.mlp_norm, eps, dtype, False)
            mixed = linear(ops.swiglu(linear(normed, self.gate_up)), self.down)
            state, output = ops.add_norm(state, mixed, self.final_norm, eps, dtype, self.config.norm_output)
            outputs.append(output)
        return outputs


class OwnKeys:
    """What each row wrote at its own draft positions so far. The first one's is in the context already."""

    def __init__(self, make: Callable[[LayerInput], tuple[Tensor, ...]], context: LayerInput) -> None:
        self._make, self.context = make, make(context)
        self._own: list[Tensor] = []

    def add(self, mine: LayerInput) -> list[Tensor]:
        """For each tensor of the context, the rows' own [k, R, ...]."""
        if self._own:
            made = zip(self._own, self._make(mine), strict=True)
            self._own = [torch.cat([earlier, new[None]]) for earlier, new in made]
        else:
            self._own = [each.new_empty(0, len(mine.normed), *each.shape[1:]) for each in self.context]
        return self._own
