"""The target as a run folder keeps it: its small files, and the facts read from them."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.states import DRAFT_LAYERS, Dtype, Layout
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import has_content

TENSORS_FILE = "tensors.safetensors"
SMALL_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".py")


@dataclass(frozen=True)
class Target:
    path: str  # hub id, or absolute local folder, which may be absent on this machine
    revision: str  # hub commit; for a local model, a fingerprint of its weights and configs
    fingerprint: str  # of all that `folder` keeps, too
    folder: Path  # in the run folder: configs, index, tokenizer and remote code, but no weight files
    weight_files: dict[str, int]  # name to bytes, as the hub lists them or as found locally

    @property
    def local(self) -> bool:
        return Path(self.path).is_absolute()

    @property
    def identity(self) -> str:
        """What decides answers and states. A new chat template or a note in the model's folder does not."""
        return self.revision if self.local else self.fingerprint

    @property
    def tensors(self) -> Path:
        """The file that the fetch stage writes: `embed_tokens` [V, H], `lm_head` [V, H] and `norm` [H].

        `norm` is the plain multiplier of an RMS norm, and includes any factor on the logits.
        """
        return self.folder / TENSORS_FILE

    @property
    def has_tensors(self) -> bool:
        return has_content(self.tensors)

    @property
    def small_files(self) -> list[Path]:
        """The copies of the model's own files in `folder`, without anything that we wrote there."""
        found = sorted(self.folder.iterdir())
        return [path for path in found if path.suffix in SMALL_SUFFIXES and path.name != "target.json"]

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_model_json(self.folder / "config.json", self.path)

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The language model's part, which multimodal models such as Kimi-K2.5 nest."""
        return {**self.config, **(self.config.get("text_config") or {})}

    def dimension(self, key: str) -> int:
        value = self.text_config.get(key)
        if not isinstance(value, int) or value < 1:
            raise Refusal(
                f"config.json of {self.path} has {key}={value!r}, and a positive number is needed.",
                "model.path must be a decoder-only model of the Llama kind (RMS norm, separate head).",
            )
        return value

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def hidden_size(self) -> int:
        return self.dimension("hidden_size")

    @property
    def num_layers(self) -> int:
        return self.dimension("num_hidden_layers")

    @property
    def num_heads(self) -> int:
        return self.dimension("num_attention_heads")

    @property
    def vocab_size(self) -> int:
        return self.dimension("vocab_size")

    @property
    def max_positions(self) -> int:
        return self.dimension("max_position_embeddings")

    @property
    def experts(self) -> int:
        """The number of experts in a layer, or 0 in a dense model. Families name it differently."""
        counts = [value for key, value in self.text_config.items() if key.endswith("experts")]
        return max((count for count in counts if isinstance(count, int) and count > 1), default=0)

    @property
    def dense_layers(self) -> int:
        """How many layers come before the first with experts."""
        return int(self.text_config.get("first_k_dense_replace") or 0) if self.experts else self.num_layers

    @property
    def uses_mla(self) -> bool:
        """Whether its attention is latent, as Kimi's and DeepSeek's is."""
        return bool(self.text_config.get("kv_lora_rank"))

    @property
    def norm_eps(self) -> float:
        return float(self.text_config.get("rms_norm_eps", 1e-6))

    def bytes_per_token(self, dtype: Dtype = "bfloat16") -> int:
        """The size of one token's stored states, whichever layers are chosen."""
        return Layout([0] * (DRAFT_LAYERS + 1), self.hidden_size, dtype).bytes_per_token

    @property
    def default_layer_ids(self) -> list[int]:
        """What vLLM and SGLang give a draft that names no layers."""
        return [2, self.num_layers // 2, self.num_layers - 3]

    def layout(self, chosen: list[int] | None) -> Layout:
        """The three layers that feed the draft, then the last, all counted as vLLM counts them."""
        count = self.num_layers
        ids = chosen or self.default_layer_ids
        if len(ids) != DRAFT_LAYERS or not all(low < high for low, high in pairwise([-1, *ids, count])):
            what = f"model.layer_ids={ids} are" if chosen else f"the default layers {ids} are"
            raise Refusal(
                f"{what} not three rising ids below the model's {count} layers.",
                f"Set model.layer_ids to three rising ids from 0 to {count - 1}; the last layer is added.",
            )
        return Layout([*ids, count], self.hidden_size)

    def captured(self, model: ModelSettings) -> Layout:
        """What the engine hands over: the layers of every draft that is trained or measured."""
        return Layout(
            sorted({*self.layout(model.layer_ids).layer_ids, *model.more_layer_ids}), self.hidden_size
        )


def read_model_json(path: Path, model: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else f"is unreadable ({error})"
        raise Refusal(
            f"{path.name} of {model} {cause}.", "Download it again, or check model.path."
        ) from error
    if not isinstance(content, dict):
        raise Refusal(f"{path.name} of {model} is not a JSON object.", "Download it again.")
    return content
