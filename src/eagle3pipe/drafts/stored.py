"""A draft as servers read it: a config.json beside safetensors."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.kind import Kind
from eagle3pipe.drafts.kinds import kind_reading
from eagle3pipe.drafts.tensor_names import HEAD, OFFSETS
from eagle3pipe.target.facts import Target

if TYPE_CHECKING:
    from torch import Tensor, nn

DRAFT_FILES = CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_ROWS = 256  # whose logits are held at once


def speculation_of(folder: Path, target: Target) -> dict[str, Any]:
    """See `Kind.speculation`."""
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    kind = kind_reading(config)
    return kind.speculation(kind.read_shape(config, target), folder, target)


@dataclass(frozen=True)
class Draft:
    """An exported draft, from its own files only."""

    kind: Kind[Any]
    config: dict[str, Any]
    model: nn.Module

    @staticmethod
    def load(folder: Path) -> Draft:
        from safetensors.torch import load_file

        config = json.loads((folder / CONFIG_FILE).read_bytes())
        kind = kind_reading(config)
        return Draft(
            kind, config, kind.load(config, load_file(folder / WEIGHTS_FILE)).requires_grad_(False).eval()
        )

    @property
    def head(self) -> Tensor:
        return self.model.get_parameter(HEAD)

    def propose(self, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
        """[len(after), count] ids of the target's tokens. The arguments are those of `Kind.forward`."""
        import torch

        device = self.head.device
        with torch.inference_mode():
            outputs = self.kind.forward(
                self.model, states.to(device), input_ids.to(device), after.to(device), count
            )
            rows = torch.cat([(part @ self.head.T).argmax(-1) for part in outputs.flatten(0, 1).split(_ROWS)])
        offsets = self.model.state_dict().get(OFFSETS)
        return (rows if offsets is None else rows + offsets[rows]).view(-1, count)
