"""Attention over a packed row of many requests, with a key-value cache that is written in place.

It replaces the model's attention function, so any model that takes one can batch without padding.
transformers' own cache copies itself at every step, which on a CPU costs as much as the model.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class PackedAttention:
    """Requests that are decoding fill the cache's first slots; `plan` describes the next forward."""

    def __init__(self) -> None:
        self._cache: dict[int, list[Tensor]] = {}  # layer to keys and values, [slots, kv heads, length, D]
        self._size = (0, 0)
        self._positions = torch.empty(0, dtype=torch.long)
        self._seen = 0
        self._prompts: list[tuple[int, int | None]] = []

    def plan(self, positions: Tensor, prompts: list[tuple[int, int | None]], size: tuple[int, int]) -> None:
        """The row holds one token for each decoding slot, at `positions`, and then whole prompts.

        A prompt is its length, and its slot if it will go on to decode. `size` is slots by length.
        """
        self._positions = positions
        self._prompts = prompts
        self._seen = int(positions.max()) + 1 if len(positions) else 0
        if size[0] > self._size[0] or size[1] > self._size[1]:
            self._size = size

    @property
    def bytes_per_token(self) -> int:
        """What a token takes in the cache. It is known after the first forward."""
        tensors = [tensor for pair in self._cache.values() for tensor in pair]
        return sum(tensor.shape[1] * tensor.shape[3] * tensor.itemsize for tensor in tensors)

    def move(self, source: int, destination: int, length: int) -> None:
        for tensors in self._cache.values():
            for tensor in tensors:
                tensor[destination, :, :length] = tensor[source, :, :length]

    def __call__(
        self,
        module: Any,
        query: Tensor,  # [1, heads, N, D]
        key: Tensor,  # [1, kv heads, N, D]
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        if options.get("softcap") or options.get("s_aux") is not None:
            raise NotImplementedError("attention with sinks or capped scores is not implemented")
        keys, values = self._layer(module.layer_idx, key, value)
        parts = []
        at = len(self._positions)  # in the row, where the next prompt begins
        if at:
            slots = torch.arange(at, device=key.device)
            now = self._positions
            keys[slots, :, now] = key[0, :, :at].transpose(0, 1)
            values[slots, :, now] = value[0, :, :at].transpose(0, 1)
            # The query heads of a group stand in for positions, so keys need no repeating.
            grouped = query[0, :, :at].transpose(0, 1).unflatten(1, (key.shape[1], -1))
            mask = _visible(now, self._seen, sliding_window)[:, None, None]
            past = keys[:at, :, : self._seen], values[:at, :, : self._seen]
            parts.append(scaled_dot_product_attention(grouped, *past, mask, scale=scaling).flatten(1, 2))
        for length, slot in self._prompts:
            q, k, v = (tensor[:, :, at : at + length] for tensor in (query, key, value))
            if slot is not None:
                keys[slot, :, :length], values[slot, :, :length] = k[0], v[0]
            window = None
            if sliding_window and length > sliding_window:
                window = _visible(torch.arange(length, device=q.device), length, sliding_window)
            out = scaled_dot_product_attention(
                q, k, v, window, is_causal=window is None, scale=scaling, enable_gqa=True
            )
            parts.append(out[0].transpose(0, 1))
            at += length
        return torch.cat(parts)[None], None  # [1, N, heads, D]

    def _layer(self, layer: int, *examples: Tensor) -> list[Tensor]:
        slots, length = self._size
        old = self._cache.get(layer)
        if old is None or (old[0].shape[0], old[0].shape[2]) != self._size:
            self._cache[layer] = [
                each.new_zeros(slots, each.shape[1], length, each.shape[3]) for each in examples
            ]
            for before, after in zip(old or [], self._cache[layer], strict=False):
                kept = before[:slots, :, :length]
                after[: kept.shape[0], :, : kept.shape[2]] = kept
        return self._cache[layer]


def _visible(positions: Tensor, length: int, window: int | None) -> Tensor:
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    return (distance >= 0) & (distance < (window or length))
