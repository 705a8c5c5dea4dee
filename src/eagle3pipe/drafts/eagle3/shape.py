"""A draft's sizes and the names of its tensors. Each kind of draft is a subclass of `Shape`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from eagle3pipe.drafts.eagle3.config import Config
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.states import DRAFT_LAYERS
from eagle3pipe.target.facts import Target

EMBEDDING = "embed_tokens.weight"
FINAL_NORM = "norm.weight"
HEAD = "lm_head.weight"
# The maps of a draft whose vocabulary is a part of the target's.
OFFSETS = "d2t"
CHOSEN = "t2d"
_NEVER_READ = ("verifier_", "rotary_emb", "mask_hidden")

# A sequence has so many fewer training positions than tokens. Each position pairs state t with token t + 1
# and learns from state t + 1, and the last token has no state.
UNTRAINED_TOKENS = 2

Sizes = dict[str, tuple[int, ...]]
InputNorm = Literal["per_layer", "joint", "none"]


def our_name(stored: str) -> str | None:
    """Our name for a tensor of a stored draft. None if no server reads it."""
    name = stored.removeprefix("model.").replace("midlayer.", "layers.0.")
    return None if any(part in name for part in _NEVER_READ) else name


@dataclass(frozen=True)
class Shape(ABC):
    """A draft's sizes and options, every one spelled out. A kind adds those of its attention."""

    kind: ClassVar[str]
    formats: ClassVar[str]  # that it reads, in words
    library: ClassVar[str | None] = None  # that loads its exports, for the model card
    uses_mla: ClassVar[bool] = False
    takes_window: ClassVar[bool] = False  # whether the servers can give it one

    vocab_size: int
    heads: int
    mlp_size: int
    rope: dict[str, Any]  # transformers' `rope_parameters`
    norm_eps: float
    input_norm: InputNorm
    norm_before_residual: bool
    norm_output: bool
    window: int | None = field(default=None, kw_only=True)  # tokens that it attends to, its newest included

    @classmethod
    @abstractmethod
    def from_settings(cls, draft: DraftSettings, target: Target) -> Self:
        """The shape of a new draft."""

    @staticmethod
    @abstractmethod
    def reads(config: Config) -> bool:
        """Whether this is the config of a draft of this kind."""

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config, target_vocab_size: int, width: int) -> Self:
        """The shape in a config, as vLLM reads it."""

    @classmethod
    @abstractmethod
    def read_shape(cls, config: Config, target: Target) -> Self:
        """Like `from_config`, but refuses a draft that we cannot run for this target."""

    @staticmethod
    @abstractmethod
    def max_positions(config: Config) -> int: ...

    @staticmethod
    def corrected_for_vllm(config: Config) -> Config:
        """Correct what vLLM would misread in a config from elsewhere, except for the layer ids."""
        return config

    @abstractmethod
    def flat_config(self, target: Target, dtype: str) -> Config:
        """A config in the layout that both vLLM and SGLang read, without the layer ids."""

    @abstractmethod
    def write_config(self, target: Target, layer_ids: list[int], dtype: str, path: Path) -> None:
        """Write the config.json of an export."""

    def speculation(self, folder: Path, target: Target) -> dict[str, Any]:
        """What vLLM needs to serve an export: keys of its --speculative-config, and any further --options."""
        return {"method": "eagle3", "model": str(folder)}

    def oldest_vllm(self) -> str:
        """The first release whose source reads all of the draft's options."""
        return "0.32.0"  # no earlier release was looked at

    def unknown_to_sglang(self) -> str | None:
        """An option that SGLang's draft classes ignore, in words."""
        return "norm_before_residual" if self.norm_before_residual else None

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def attention_modules(self, width: int) -> Sizes:
        """The weight shape of each attention module. Its input is the embedding and the state, joined."""

    def tensors(self, width: int) -> Sizes:
        """The draft's own weights: all but the embedding and the vocabulary maps."""
        input_norms: dict[str, Sizes] = {
            "per_layer": {f"fc_norm.{layer}": (width,) for layer in range(DRAFT_LAYERS)},
            "joint": {"input_norm": (DRAFT_LAYERS * width,)},
            "none": {},
        }
        modules = {
            **input_norms[self.input_norm],
            "fc": (width, DRAFT_LAYERS * width),
            "layers.0.input_layernorm": (width,),
            "layers.0.hidden_norm": (width,),
            **{f"layers.0.self_attn.{name}": size for name, size in self.attention_modules(width).items()},
            "layers.0.post_attention_layernorm": (width,),
            "layers.0.mlp.gate_proj": (self.mlp_size, width),
            "layers.0.mlp.up_proj": (self.mlp_size, width),
            "layers.0.mlp.down_proj": (width, self.mlp_size),
            "norm": (width,),
            "lm_head": (self.vocab_size, width),
        }
        return {f"{module}.weight": size for module, size in modules.items()}

    def parameters(self, width: int) -> int:
        return sum(map(math.prod, self.tensors(width).values()))

    @staticmethod
    def _common_fields(draft: DraftSettings, target: Target) -> dict[str, Any]:
        """The fields that every kind chooses alike for a new draft."""
        width = target.hidden_size
        target_mlp_size = target.text_config.get("intermediate_size") or 3 * width
        return {
            "vocab_size": min(draft.vocab_size or target.vocab_size, target.vocab_size),
            "mlp_size": draft.mlp_size or min(target_mlp_size, 4 * width),
            "norm_eps": target.norm_eps,
            "input_norm": draft.input_norm,
            "norm_before_residual": draft.norm_before_residual,
            "norm_output": draft.norm_output,
        }

    def _common_keys(self, target: Target, dtype: str) -> Config:
        """The keys of every kind's flat config. RoPE is in the older spelling, which every server reads."""
        scaling = {key: value for key, value in self.rope.items() if key != "rope_theta"}
        return {
            "hidden_size": target.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm_eps,
            "max_position_embeddings": target.max_positions,
            "rope_theta": self.rope["rope_theta"],
            "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
            "vocab_size": target.vocab_size,
            "draft_vocab_size": self.vocab_size,
            "tie_word_embeddings": False,
            "fc_norm": self.input_norm == "per_layer",
            "norm_before_residual": self.norm_before_residual,
            "norm_output": self.norm_output,
            "dtype": dtype,
        }
