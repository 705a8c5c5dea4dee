"""The draft's modules, under the names that the servers load, and its readable forward pass.

That pass proposes tokens for the evaluation, and the fast training step must equal it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3pipe.drafts.eagle3.shape import CHOSEN, OFFSETS, Shape
from eagle3pipe.drafts.eagle3.step import LayerWeights
from eagle3pipe.drafts.ops.weights import Matrix
from eagle3pipe.states import DRAFT_LAYERS

_STATE_ROWS = 4096
_ROWS = 256  # at once: each holds a score for every head and earlier token, and logits


class Attention(nn.Module, ABC):
    """The part of the layer in which the kinds differ."""

    norm_type: ClassVar[type[nn.Module]]  # for all of the draft's norms; two may round differently in bf16
    fast_type: ClassVar[type[LayerWeights]]
    scaling: float  # of the scores
    o_proj: nn.Linear

    def __init__(self, shape: Shape, target_vocab_size: int, width: int, max_positions: int) -> None:
        super().__init__()
        for name, size in shape.attention_modules(width).items():
            if len(size) == 1:
                self.add_module(name, self.norm_type(size[0], shape.norm_eps))
            else:
                self.add_module(name, nn.Linear(size[1], size[0], bias=False))

    @abstractmethod
    def project(self, joined: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the layer's input [N, 2H]: queries [KV, G, N, D], and keys and values [KV, 1, N, D].

        G heads share each of the KV keys.
        """


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape: Shape, attention: Attention, width: int) -> None:
        super().__init__()
        self.input_layernorm = attention.norm_type(width, shape.norm_eps)  # of the token's embedding
        self.hidden_norm = attention.norm_type(width, shape.norm_eps)  # of the state
        self.self_attn = attention
        self.post_attention_layernorm = attention.norm_type(width, shape.norm_eps)
        self.mlp = Mlp(width, shape.mlp_size)


class DraftModel(nn.Module):
    # The target's final norm and its head's rows for the draft's tokens. Only a model to train has them.
    target_norm: Tensor
    target_head: Tensor

    def __init__(self, shape: Shape, attention: Attention, target_vocab_size: int, width: int) -> None:
        super().__init__()
        self.shape = shape
        norm = attention.norm_type
        if shape.input_norm == "per_layer":
            self.fc_norm = nn.ModuleList(norm(width, shape.norm_eps) for _ in range(DRAFT_LAYERS))
        elif shape.input_norm == "joint":
            self.input_norm = norm(DRAFT_LAYERS * width, shape.norm_eps)
        self.fc = nn.Linear(DRAFT_LAYERS * width, width, bias=False)
        self.embed_tokens = nn.Embedding(target_vocab_size, width)
        self.layers = nn.ModuleList([Layer(shape, attention, width)])
        self.norm = norm(width, shape.norm_eps)
        self.lm_head = nn.Linear(width, shape.vocab_size, bias=False)
        if shape.vocab_size != target_vocab_size:
            self.register_buffer(OFFSETS, torch.zeros(shape.vocab_size, dtype=torch.int64))
            self.register_buffer(CHOSEN, torch.zeros(target_vocab_size, dtype=torch.bool))

    @property
    def layer(self) -> Layer:
        return cast(Layer, self.layers[0])

    def fast_weights(self, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]) -> LayerWeights:
        """A copy of the model, laid out for the training step."""
        return self.layer.self_attn.fast_type(self, device, dtype, matrix)

    @torch.inference_mode()
    def propose(self, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
        """[len(after), count] ids of the target's tokens. The arguments are those of `forward`."""
        device = self.fc.weight.device
        outputs = self(states.to(device), input_ids.to(device), after.to(device), count)
        ids = torch.cat([self.lm_head(part).argmax(-1) for part in outputs.flatten(0, 1).split(_ROWS)])
        if hasattr(self, OFFSETS):
            ids = ids + self.get_buffer(OFFSETS)[ids]
        return ids.view(-1, count)

    def forward(self, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
        """The head's input [len(after), count, H] for `count` draft positions.

        `states` is [T - 1, layers * H] and `input_ids` is [T]. `after` holds rising indices, from 1, of the
        newest known token. A proposal counts only while the ones before it were right. So each draft position
        is fed the answer's own token, and no decoding is needed.
        """
        layer = self.layer
        last = len(input_ids) - 1
        window = self.shape.window or last + count  # a query sees keys less than so many positions before it
        first = max(int(after[0]) - window, 0)  # no query sees an earlier row

        # The draft's cache: row t has read the target's state t and token t + 1. A server replaces a
        # rejected or accepted proposal's entry by this one before it drafts again.
        fused = torch.cat([self._fuse(part) for part in states[first:].split(_STATE_ROWS)])  # [cached, H]
        cached = torch.arange(first, last, device=states.device)
        parts = [self._read(fused[at - first], input_ids[at + 1], at)[2:] for at in cached.split(_STATE_ROWS)]
        keys, values = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))  # [KV, 1, cached, D]

        outputs = []
        for rows in (after - 1).split(_ROWS):
            near = slice(max(int(rows[0]) + 1 - window - first, 0), int(rows[-1]) + 1 - first)
            seen = near.stop - near.start
            behind = rows[:, None] - cached[near]
            hidden = fused[rows - first]
            own_keys: list[Tensor] = []  # of the rows' earlier draft positions
            own_values: list[Tensor] = []
            by_depth = []
            for depth in range(count):
                fed = input_ids[(rows + depth + 1).clamp(max=last)]
                residual, query, key, value = self._read(hidden, fed, rows + depth)
                if depth:
                    own_keys = [*own_keys, key][-window:]
                    own_values = [*own_values, value][-window:]
                unseen = (behind < 0) | (behind + depth >= window)
                scores = (query @ keys[:, :, near].mT).masked_fill(unseen, -torch.inf)
                own_scores = [(query * key).sum(-1, keepdim=True) for key in own_keys]
                scores = torch.cat([scores, *own_scores], dim=-1)  # [KV, G, rows, seen + own]
                shares = (scores * layer.self_attn.scaling).softmax(-1)
                mixed = shares[..., :seen] @ values[:, :, near]
                for number, value in enumerate(own_values):
                    mixed += shares[..., seen + number, None] * value
                hidden = residual + layer.self_attn.o_proj(mixed.permute(2, 0, 1, 3).flatten(1))
                hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
                normed = self.norm(hidden)
                hidden = normed if self.shape.norm_output else hidden
                by_depth.append(normed)
            outputs.append(torch.stack(by_depth, dim=1))
        return torch.cat(outputs)

    def _fuse(self, states: Tensor) -> Tensor:
        states = states.to(self.fc.weight.dtype)
        if self.shape.input_norm == "joint":
            states = self.input_norm(states)
        elif self.shape.input_norm == "per_layer":
            parts = zip(self.fc_norm, states.chunk(DRAFT_LAYERS, -1), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(states)

    def _read(self, hidden: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The residual, queries, keys and values."""
        layer = self.layer
        normed = layer.hidden_norm(hidden)
        joined = torch.cat([layer.input_layernorm(self.embed_tokens(tokens)), normed], dim=-1)
        residual = normed if self.shape.norm_before_residual else hidden
        return residual, *layer.self_attn.project(joined, positions)


def vocabulary_maps(token_ids: list[int], target_size: int) -> dict[str, Tensor]:
    """`d2t` holds offsets, not ids; `t2d` marks the chosen. A full vocabulary has neither."""
    if len(token_ids) == target_size:
        return {}
    ids = torch.tensor(token_ids)
    chosen = torch.zeros(target_size, dtype=torch.bool).index_fill_(0, ids, True)
    return {OFFSETS: ids - torch.arange(len(ids)), CHOSEN: chosen}


def mapped_ids(tensors: Mapping[str, Tensor], size: int, target_size: int) -> list[int]:
    """The target's id for each row of a stored draft's head. Raises ValueError if its maps are wrong."""
    if size == target_size:  # vLLM then ignores any map
        return list(range(size))
    if OFFSETS not in tensors or tensors[OFFSETS].shape != (size,):
        raise ValueError(f"it has no d2t of {size} entries, so the rows of its head name no tokens")
    ids: list[int] = (tensors[OFFSETS].long() + torch.arange(size)).tolist()
    if min(ids) < 0 or max(ids) >= target_size or len(set(ids)) < size:
        raise ValueError("its d2t does not hold offsets to distinct tokens of the target")
    if CHOSEN in tensors and tensors[CHOSEN].nonzero().flatten().tolist() != sorted(ids):
        raise ValueError("its d2t and t2d name different tokens")
    return ids
