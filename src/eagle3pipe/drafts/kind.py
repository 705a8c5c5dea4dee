"""What the rest of the code may know of a draft. Only its kind's folder knows its layers and its formats."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from eagle3pipe.drafts.shape import Shape
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.target.facts import Target

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from eagle3pipe.drafts.step.matrix import Matrix
    from eagle3pipe.drafts.step.weights import Weights

OwnShape = TypeVar("OwnShape", bound=Shape)


class Kind(ABC, Generic[OwnShape]):
    """Asking a kind for shapes and configs imports no torch. A config is the content of a config.json."""

    shape_type: type[OwnShape]
    readable: str  # the formats that it reads, in words
    library: str | None  # that loads its exports, for the model card

    @abstractmethod
    def shape(self, draft: DraftSettings, target: Target) -> OwnShape:
        """The shape of a new draft, from the settings."""

    @abstractmethod
    def reads(self, config: dict[str, Any]) -> bool:
        """Whether this is the config of a draft of this kind."""

    @abstractmethod
    def read_shape(self, config: dict[str, Any], target: Target) -> OwnShape:
        """The shape of a stored draft. Refuses one that cannot be trained for this target."""

    @abstractmethod
    def flat_config(self, shape: OwnShape, target: Target, dtype: str) -> dict[str, Any]:
        """A config in the layout that both vLLM and SGLang read, without the layer ids."""

    @abstractmethod
    def write_config(
        self, shape: OwnShape, target: Target, layer_ids: list[int], dtype: str, path: Path
    ) -> None:
        """Write the config.json of an export."""

    def mended_for_vllm(self, config: dict[str, Any]) -> dict[str, Any]:
        """Correct what vLLM would misread in a config from elsewhere, except for the layer ids."""
        return config

    @abstractmethod
    def speculation(self, shape: OwnShape, folder: Path, target: Target) -> dict[str, Any]:
        """What vLLM needs to serve an export: keys of its --speculative-config, and any further --options."""

    @abstractmethod
    def oldest_vllm(self, shape: OwnShape) -> str:
        """The first release whose source reads all of such a draft's options."""

    @abstractmethod
    def max_positions(self, config: dict[str, Any]) -> int: ...

    @abstractmethod
    def build(
        self,
        shape: OwnShape,
        target: Target,
        layer_ids: list[int],
        tensors: Mapping[str, Tensor],
        target_norm: Tensor,
        target_head: Tensor,
    ) -> nn.Module:
        """A model to train, which takes the tensors as they are."""

    @abstractmethod
    def load(self, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
        """An export, as a model that can propose tokens."""

    @abstractmethod
    def forward(self, model: Any, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
        """The head's input [len(after), count, H] for `count` draft positions, each fed the right token.

        `states` is [T - 1, layers * H] and `input_ids` is [T]. `after` holds rising indices, from 1, of the
        newest known token. This is the readable pass: it proposes tokens, and the fast step must equal it.
        """

    @abstractmethod
    def fast_step(
        self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]
    ) -> Weights:
        """A copy of the model, laid out for training."""
