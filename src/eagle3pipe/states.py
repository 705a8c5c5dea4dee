"""The target's hidden states: which layers they come from, and how they are laid out."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

States = npt.NDArray[np.uint16]  # [T, layers, H], the bits of bfloat16

DRAFT_LAYERS = 3  # of the target, that feed an EAGLE-3 draft


@dataclass(frozen=True)
class Layout:
    """The states of one token. A store of shards keeps its own, and whoever reads the shards follows that."""

    layer_ids: list[int]  # those that feed the draft, then the last one, which teaches it
    hidden_size: int
    dtype: str = "bfloat16"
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
        return len(self.layer_ids) * self.hidden_size * {"bfloat16": 2}[self.dtype]

    def places_of(self, part: "Layout") -> list[int]:
        """Where the layers of another layout lie among these."""
        return [self.layer_ids.index(layer) for layer in part.layer_ids]


def to_float(states: States) -> npt.NDArray[np.float32]:
    return (states.astype(np.uint32) << 16).view(np.float32)
