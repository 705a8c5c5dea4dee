"""The fast forward pass and the loss, equal to speculators' but only on the rows that are scored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from eagle3pipe.drafts.eagle3.shape import HEAD, Shape
from eagle3pipe.drafts.ops.plain import Rows
from eagle3pipe.drafts.ops.weights import Matrix, Weights, linear, normed_linear
from eagle3pipe.states import DRAFT_LAYERS

LAYER = "layers.0"
ATTENTION = f"{LAYER}.self_attn"
_ROWS = 1024  # whose logits are held at once, to propose tokens


@dataclass(frozen=True)
class LayerInput:
    """What the attention is made from, for all tokens or for the rows at one draft position."""

    normed: Tensor  # [N, H] the state
    token_kv: Tensor  # the token's share of the first product for keys and values
    angles: Tensor  # [N, D] RoPE's cosines, then its sines


# Called for each draft position in turn, with the token's share of the first product for queries.
Attend = Callable[[LayerInput, Tensor], Tensor]


class LayerWeights(Weights, ABC):
    """A `DraftModel` laid out for the step. A kind adds its attention.

    `matrix` is the class for those matrices that read the draft's own activations, which may work in FP8.
    """

    # The halves of the attention's first products that read the token's embedding, and the state.
    q_of_token: Matrix
    q_of_state: Matrix
    kv_of_token: Matrix
    kv_of_state: Matrix

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]) -> None:
        super().__init__(model, device, dtype)
        self.shape: Shape = model.shape
        self.matrix = matrix
        self.embedding = model.embed_tokens.weight.detach().to(device, dtype)
        self.fc = Matrix(*self.stack("fc"))
        self.out = matrix(*self.stack(f"{ATTENTION}.o_proj"))
        self.gate_up = matrix(*self.stack(f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj"))
        self.down = matrix(*self.stack(f"{LAYER}.mlp.down_proj"))

        self.token_norm = self.vector(f"{LAYER}.input_layernorm")
        self.state_norm = self.vector(f"{LAYER}.hidden_norm")
        self.mlp_norm = self.vector(f"{LAYER}.post_attention_layernorm")
        self.final_norm = self.vector("norm")
        self.input_norm = None
        if self.shape.input_norm == "joint":
            self.input_norm = self.vector("input_norm")
        elif self.shape.input_norm == "per_layer":
            self.input_norm = self.vector(*(f"fc_norm.{i}" for i in range(DRAFT_LAYERS)))

        self.target_norm = model.target_norm.detach().to(device, torch.float32)
        self.target_head = model.target_head.detach().to(device, dtype)
        if model.lm_head.weight.requires_grad:
            self.head = matrix(*self.stack("lm_head"))
        else:
            head = model.lm_head.weight.detach().to(device, dtype)
            self.head = matrix(self.target_head if torch.equal(head, self.target_head) else head, None)

    def halves(self, *modules: str) -> tuple[Matrix, Matrix]:
        """The columns that read the token's embedding, and those that read the state."""
        values, grads = (tensor.chunk(2, 1) for tensor in self.stack(*modules))
        return Matrix(values[0], grads[0]), self.matrix(values[1], grads[1])

    @abstractmethod
    def angles(self, positions: Tensor) -> Tensor:
        """[positions, D] in float32: RoPE's cosines, then its sines."""

    @abstractmethod
    def attention(self, ops: ModuleType, context: LayerInput, rows: Rows) -> Attend:
        """Prepare attention over `context`. The function returned gives the heads' outputs, joined."""

    def completion_order(self) -> list[str]:
        """All of `trained`, as the backward pass completes their gradients. Another order only costs time.

        That is the reverse of `unroll`'s first products. The norms are small, and come last.
        """
        mlp = [f"{LAYER}.mlp.{name}_proj.weight" for name in ("down", "gate", "up")]
        before = [HEAD, *mlp, f"{ATTENTION}.o_proj.weight"]
        matrices = [name for name, parameter in self.trained.items() if parameter.value.ndim == 2]
        attention = [name for name in matrices if name.startswith(ATTENTION)]
        order = dict.fromkeys([*before, *attention, *matrices, *self.trained])
        return [name for name in order if name in self.trained]

    def unroll(
        self, ops: ModuleType, states: Tensor, input_ids: Tensor, rows: Rows, longest: int
    ) -> list[Tensor]:
        """The head's input [R, H] at each draft position. No document has more than `longest` tokens."""
        shape = self.shape
        eps = self.shape.norm_eps
        dtype = self.dtype
        width = len(self.final_norm)
        steps, count = rows.scored.shape
        angles = self.angles(torch.arange(longest + steps, device=self.device))

        def share_of(tokens: Tensor, matrix: Matrix) -> Tensor:
            """Every draft position reads the same tokens, shifted, so their share is computed once."""
            return normed_linear(self.embedding[tokens], self.token_norm, width, eps, matrix, ops)

        # Each product comes as late as it can, so that going back, its gradient is complete early.
        if self.input_norm is None:
            state = linear(states, self.fc)
        else:
            norm_width = DRAFT_LAYERS * width if shape.input_norm == "joint" else width
            state = normed_linear(states, self.input_norm, norm_width, eps, self.fc, ops)
        _, normed = ops.add_norm(state, None, self.state_norm, eps, dtype, False)
        token_kv = share_of(input_ids, self.kv_of_token)
        attend = self.attention(ops, LayerInput(normed, token_kv, angles[rows.positions]), rows)

        # From here on, only the rows.
        token_q = share_of(input_ids[rows.padded], self.q_of_token)
        state = state.index_select(0, rows.at)
        token_kv = token_kv.index_select(0, rows.padded)
        positions = rows.positions[rows.at]
        outputs = []
        for k in range(steps):
            state, normed = ops.add_norm(state, None, self.state_norm, eps, dtype, shape.norm_before_residual)
            mine = LayerInput(normed, token_kv[k : k + count], angles[positions + k])
            attended = linear(attend(mine, token_q[k : k + count]), self.out)
            state, normed = ops.add_norm(state, attended, self.mlp_norm, eps, dtype, False)
            mixed = linear(ops.swiglu(linear(normed, self.gate_up)), self.down)
            state, output = ops.add_norm(state, mixed, self.final_norm, eps, dtype, shape.norm_output)
            outputs.append(output)
        return outputs

    @torch.no_grad()
    def score(
        self,
        ops: ModuleType,
        outputs: list[Tensor],
        last_states: Tensor,
        rows: Rows,
        row_weights: Tensor | None,
        hybrid: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """Sums of losses and of hits [2, steps], and the gradient of each output.

        `row_weights` [steps] is the weight of one row's loss; without it there are no gradients. The head's
        backward follows its forward at once, so only one chunk of either model's logits ever exists.
        """
        steps, count = rows.scored.shape
        weights = rows.scored.float() if row_weights is None else rows.scored * row_weights[:, None]
        targets = last_states[rows.padded].to(self.dtype)
        targets = ops.normalise(targets, self.target_norm, len(self.target_norm), self.shape.norm_eps)
        chunks = math.ceil(count * len(self.target_head) / ops.LOGITS_AT_ONCE)
        size = math.ceil(count / chunks)
        results = torch.empty(2, steps, count, device=self.device)
        gradients: list[list[Tensor]] = [[] for _ in outputs]
        for low in range(0, count, size):
            high = min(low + size, count)
            summary = ops.target_statistics(targets[low : high + steps - 1] @ self.target_head.T)
            for k, output in enumerate(outputs):
                x = output[low:high]
                logits, kept = (linear(x, self.head), None) if row_weights is None else self.head.forward(x)
                target = [part[k : k + high - low] for part in summary]
                losses, hits, logits = ops.loss_and_gradient(logits, target, weights[k, low:high], hybrid)
                results[0, k, low:high], results[1, k, low:high] = losses, hits
                if row_weights is not None:
                    gradients[k].append(self.head.backward(logits, kept))
                del logits, target
            del summary
        joined = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in gradients if parts]
        return (results * rows.scored).sum(2), joined

    def best_rows(self, output: Tensor) -> Tensor:
        """[R] the row of the head with the highest logit."""
        return torch.cat([linear(part, self.head).argmax(1) for part in output.split(_ROWS)])


class OwnKeys:
    """What each row wrote at its own draft positions so far. The first one's is in the context already."""

    def __init__(self, make: Callable[[LayerInput], tuple[Tensor, ...]], context: LayerInput) -> None:
        self._make = make
        self.context = make(context)
        self._own: list[Tensor] = []

    def add(self, mine: LayerInput) -> list[Tensor]:
        """For each tensor of the context, the rows' own [k, R, ...]."""
        if self._own:
            made = zip(self._own, self._make(mine), strict=True)
            self._own = [torch.cat([earlier, new[None]]) for earlier, new in made]
        else:
            self._own = [each.new_empty(0, len(mine.normed), *each.shape[1:]) for each in self.context]
        return self._own
