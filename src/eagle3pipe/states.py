"""The target's hidden states: which layers they come from, and how they are laid out."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

States = npt.NDArray[np.uint16]  # [T, layers, H], the bits of bfloat16
Dtype = Literal["bfloat16", "fp8"]  # of stored states; an engine always gives bfloat16

DRAFT_LAYERS = 3  # of the target, that feed an EAGLE-3 draft


@dataclass(frozen=True)
class Layout:
    """The states of one token. A store of shards keeps its own, and whoever reads the shards follows that."""

    layer_ids: list[int]  # those that feed the draft, then the last one, which teaches it
    hidden_size: int
    dtype: Dtype = "bfloat16"
    layer_convention: str = (
        "id i is the input of layer i; the last id is the final output before the final norm"
    )

    @property
    def draft_layers(self) -> list[int]:
        return self.layer_ids[:-1]

    @property
    def last_layer(self) -> int:
        return self.layer_ids[-1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layer_ids), self.hidden_size

    @property
    def bytes_per_token(self) -> int:
        vector = self.hidden_size + 2 if self.dtype == "fp8" else 2 * self.hidden_size  # FP8 has a scale
        return len(self.layer_ids) * vector

    def places_of(self, part: "Layout") -> list[int]:
        """Where the layers of another layout lie among these."""
        return [self.layer_ids.index(layer) for layer in part.layer_ids]


def to_float(states: States) -> npt.NDArray[np.float32]:
    return np.left_shift(states, 16, dtype=np.uint32).view(np.float32)
