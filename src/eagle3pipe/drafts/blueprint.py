"""What is fixed of a draft before its first step, and the model and weights that follow from that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.kind import Kind
from eagle3pipe.drafts.kinds import FIRST_KIND, KINDS
from eagle3pipe.drafts.shape import Shape
from eagle3pipe.drafts.tensor_names import EMBEDDING, FINAL_NORM, HEAD
from eagle3pipe.store.checkpoints import WEIGHTS
from eagle3pipe.system.files import read_json, write_json
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors

if TYPE_CHECKING:
    from torch import Tensor, nn

# In a checkpoint: a warm start's head where it is not trained, and so not among the weights.
FROZEN_HEAD_FILE = "head.safetensors"


@dataclass(frozen=True)
class DraftSpec:
    """A draft's shape, layers and vocabulary. Every checkpoint carries it."""

    shape: Shape
    layer_ids: list[int]  # that feed the draft, from the shards' metadata
    token_ids: list[int]  # the target's id for each row of the head, rising

    @property
    def kind(self) -> Kind[Any]:
        return KINDS[self.shape.kind]

    def save(self, checkpoint: Path) -> None:
        write_json(checkpoint / "draft.json", {"kind": self.shape.kind, **asdict(self)})

    @staticmethod
    def load(checkpoint: Path) -> DraftSpec:
        content = read_json(checkpoint / "draft.json")
        shape = KINDS[content.get("kind", FIRST_KIND)].shape_type(**content["shape"])
        return DraftSpec(shape, content["layer_ids"], content["token_ids"])

    def tensors(self, weights: Mapping[str, Tensor], frozen: TargetTensors) -> dict[str, Tensor]:
        """All tensors of the draft. The target supplies the embedding and the head if `weights` lack them."""
        from eagle3pipe.drafts.vocabulary import vocabulary_maps

        borrowed = {HEAD: frozen.head_rows(self.token_ids), EMBEDDING: frozen.embedding}
        return {**borrowed, **weights, **vocabulary_maps(self.token_ids, len(frozen.head))}

    def build(
        self, target: Target, frozen: TargetTensors, weights: Mapping[str, Tensor], train_head: bool
    ) -> nn.Module:
        """A model to train, on the CPU, with the trained tensors in float32."""
        import torch

        tensors = self.tensors(weights, frozen)
        trained = {*weights, HEAD} if train_head else weights.keys() - {HEAD}
        target_head = frozen.head_rows(self.token_ids) if HEAD in weights else tensors[HEAD]
        tensors |= {name: tensors[name].to(torch.float32, copy=True) for name in trained}
        model = self.kind.build(self.shape, target, self.layer_ids, tensors, frozen.norm, target_head)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trained)
        return model

    def as_served(self, weights: Mapping[str, Tensor], frozen: TargetTensors) -> dict[str, Tensor]:
        """All of its tensors, in the type in which a server runs them: the target's."""
        return {
            name: tensor.to(frozen.embedding.dtype) if tensor.is_floating_point() else tensor
            for name, tensor in self.tensors(weights, frozen).items()
        }

    def build_as_served(
        self, target: Target, frozen: TargetTensors, weights: Mapping[str, Tensor]
    ) -> nn.Module:
        tensors = self.as_served(weights, frozen)
        model = self.kind.build(self.shape, target, self.layer_ids, tensors, frozen.norm, tensors[HEAD])
        return model.requires_grad_(False).eval()


def checkpoint_weights(checkpoint: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    frozen = checkpoint / FROZEN_HEAD_FILE
    return load_file(checkpoint / WEIGHTS) | (load_file(frozen) if frozen.exists() else {})


def first_weights(shape: Shape, frozen: TargetTensors, seed: int) -> dict[str, Tensor]:
    """Initial weights for all but the head, which starts as the target's.

    Matrices scale with their input's width: at Kimi's, the usual fixed 0.02 saturates the attention.
    The final norm starts at half the target's, since a draft that knows nothing should not be confident.
    """
    import torch

    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, size in shape.tensors(len(frozen.norm)).items():
        if len(size) == 1:
            weights[name] = torch.ones(size)
        elif name != HEAD:
            weights[name] = torch.empty(size).normal_(std=0.5 * size[1] ** -0.5, generator=generator)
    weights[FINAL_NORM] = frozen.norm.float() / 2
    return weights
