"""A draft in a checkpoint, and a draft as servers read it: a config.json beside safetensors."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.eagle3.config import Config
from eagle3pipe.drafts.eagle3.kinds import KINDS, attention_of, kind_reading
from eagle3pipe.drafts.eagle3.shape import EMBEDDING, FINAL_NORM, HEAD, Shape
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.checkpoints import WEIGHTS
from eagle3pipe.system.files import read_json, write_json
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors

if TYPE_CHECKING:
    from torch import Tensor

    from eagle3pipe.drafts.eagle3.model import DraftModel

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
DRAFT_FILES = CONFIG_FILE, WEIGHTS_FILE
# In a checkpoint: a warm start's head where it is not trained, and so not among the weights.
FROZEN_HEAD_FILE = "head.safetensors"


def assemble(shape: Shape, tensors: Mapping[str, Tensor], max_positions: int) -> DraftModel:
    """A frozen model around these tensors. It allocates none of its own, which at Kimi's size saves 16 GB."""
    import torch

    from eagle3pipe.drafts.eagle3.model import DraftModel

    target_vocab_size, width = tensors[EMBEDDING].shape
    with torch.device("meta"):
        attention = attention_of(shape)(shape, target_vocab_size, width, max_positions)
        model = DraftModel(shape, attention, target_vocab_size, width)
    model.load_state_dict(tensors, assign=True)
    return model.requires_grad_(False)


@dataclass(frozen=True)
class DraftSpec:
    """A draft's shape, layers and vocabulary, which are fixed before its first step."""

    shape: Shape
    layer_ids: list[int]  # that feed the draft, from the shards' metadata
    token_ids: list[int]  # the target's id for each row of the head, rising

    def save(self, checkpoint: Path) -> None:
        write_json(checkpoint / "draft.json", {"kind": self.shape.kind, **asdict(self)})

    @staticmethod
    def load(checkpoint: Path) -> DraftSpec:
        content = read_json(checkpoint / "draft.json")
        kind = KINDS[content.get("kind", "llama")]  # the first release names none
        return DraftSpec(kind(**content["shape"]), content["layer_ids"], content["token_ids"])

    def tensors(self, weights: Mapping[str, Tensor], frozen: TargetTensors) -> dict[str, Tensor]:
        """All tensors of the draft. The target supplies the embedding and the head if `weights` lack them."""
        from eagle3pipe.drafts.eagle3.model import vocabulary_maps

        borrowed = {HEAD: frozen.head_rows(self.token_ids), EMBEDDING: frozen.embedding}
        return {**borrowed, **weights, **vocabulary_maps(self.token_ids, len(frozen.head))}

    def build(
        self, target: Target, frozen: TargetTensors, weights: Mapping[str, Tensor], train_head: bool
    ) -> DraftModel:
        """A model to train, on the CPU, with the trained tensors in float32."""
        import torch

        tensors = self.tensors(weights, frozen)
        trained = {*weights, HEAD} if train_head else weights.keys() - {HEAD}
        copies = {name: tensors[name].to(torch.float32, copy=True) for name in trained}
        model = assemble(self.shape, tensors | copies, target.max_positions)
        model.target_norm = frozen.norm
        model.target_head = frozen.head_rows(self.token_ids) if HEAD in weights else tensors[HEAD]
        for name in trained:
            model.get_parameter(name).requires_grad_()
        return model

    def as_served(self, weights: Mapping[str, Tensor], frozen: TargetTensors) -> dict[str, Tensor]:
        """All of its tensors, in the type in which a server runs them: the target's."""
        return {
            name: tensor.to(frozen.embedding.dtype) if tensor.is_floating_point() else tensor
            for name, tensor in self.tensors(weights, frozen).items()
        }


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


def checkpoint_weights(checkpoint: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    weights = load_file(checkpoint / WEIGHTS)
    if (checkpoint / FROZEN_HEAD_FILE).exists():
        weights |= load_file(checkpoint / FROZEN_HEAD_FILE)
    return weights


def checkpoint_bytes(shape: Shape, train: TrainSettings, width: int) -> int:
    """The size of all the checkpoints that are kept, of the one being written, and of the best weights."""
    weights = moments = 0
    for name, size in shape.tensors(width).items():
        count = math.prod(size)
        if name != HEAD or train.train_head:
            by_muon = train.optimizer == "muon" and len(size) == 2 and name != HEAD
            weights += count
            moments += count if by_muon else 2 * count
        elif train.init_from is not None:  # its frozen head
            weights += count
    return 4 * ((weights + moments) * (train.keep_checkpoints + 1) + weights)


@dataclass(frozen=True)
class Draft:
    """A draft as a server runs it."""

    config: Config
    model: DraftModel

    @staticmethod
    def load(folder: Path) -> Draft:
        """An export, from its own files only."""
        from safetensors.torch import load_file

        config = json.loads((folder / CONFIG_FILE).read_bytes())
        tensors = load_file(folder / WEIGHTS_FILE)
        kind = kind_reading(config)
        shape = kind.from_config(config, *tensors[EMBEDDING].shape)
        return Draft(config, assemble(shape, tensors, kind.max_positions(config)))

    @property
    def head(self) -> Tensor:
        return self.model.lm_head.weight


def speculation_of(folder: Path, target: Target) -> dict[str, Any]:
    """`Shape.speculation` of the draft in a folder."""
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    return kind_reading(config).read_shape(config, target).speculation(folder, target)
