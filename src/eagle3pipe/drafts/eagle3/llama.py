"""The draft of one Llama layer: its shape, and its config in speculators' layout or the flat one."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from eagle3pipe.drafts.eagle3.config import Config, reading, require_above, require_plain, rope_of, served_as
from eagle3pipe.drafts.eagle3.layer_ids import eagle_config
from eagle3pipe.drafts.eagle3.shape import InputNorm, Shape, Sizes
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target

_QWEN3 = "Eagle3Qwen3ForCausalLM"
# vLLM runs all but the first as a plain Llama layer, whatever their `model_type`.
_ARCHITECTURES = {
    _QWEN3,
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3MiniMaxM2ForCausalLM",
    "Eagle3Qwen2_5vlForCausalLM",
    "Eagle3Qwen3vlForCausalLM",
}
_YARN_OPTIONS = {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"}
_NO_BIASES = dict.fromkeys(["attention_bias", "qkv_bias", "mlp_bias", "bias"], False)
_TYPED = ("rms_norm_eps", "rope_parameters", "head_dim", "hidden_act", "layer_types", "sliding_window")
# Supported RoPE types, with the numbers that each needs. Other types depend on the server's context length.
_ROPES = {
    "default": [],
    "linear": ["factor"],
    "dynamic": ["factor"],  # which vLLM never applies, unless `alpha` or `max_trained_positions` is there
    "llama3": ["factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor", "original_max_position_embeddings"],
}


@dataclass(frozen=True)
class LlamaShape(Shape):
    kind = "llama"
    formats = "speculators' eagle3 nor a LlamaForCausalLMEagle3"
    library = "speculators"
    takes_window = True

    kv_heads: int
    head_dim: int
    qk_norm: bool = False  # Qwen3's norm of each query and key; only a draft from elsewhere has it

    @classmethod
    def from_settings(cls, draft: DraftSettings, target: Target) -> Self:
        config = target.text_config
        width = target.hidden_size
        heads = draft.heads or _divisor(width, target.num_heads)
        kv_heads = draft.kv_heads or _divisor(heads, min(config.get("num_key_value_heads") or heads, 8))
        if width % heads:
            raise Refusal(
                f"draft.heads={heads} does not divide the target's width of {width}.",
                f"Use {_divisor(width, heads)}, or leave it unset.",
            )
        if heads % kv_heads:
            raise Refusal(
                f"draft.kv_heads={kv_heads} does not divide the draft's {counted(heads, 'head')}.",
                f"Use {_divisor(heads, kv_heads)}, or leave it unset.",
            )
        head_dim = 128 if target.uses_mla else config.get("head_dim") or width // target.num_heads
        return cls(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=draft.head_dim or head_dim,
            rope={"rope_type": "default", "rope_theta": draft.rope_theta},
            **cls._common_fields(draft, target),
        )

    @staticmethod
    def reads(config: Config) -> bool:
        if not _is_speculators(config):
            return bool(_ARCHITECTURES & served_as(config))
        has_layer = isinstance(config.get("transformer_layer_config"), dict)
        return has_layer and config["speculators_model_type"] == "eagle3"

    @classmethod
    def from_config(cls, config: Config, target_vocab_size: int, width: int) -> Self:
        stored = _layer_of(config)
        layer = _with_defaults(stored)
        heads = int(layer["num_attention_heads"])
        return cls(
            vocab_size=int(config.get("draft_vocab_size") or target_vocab_size),
            heads=heads,
            kv_heads=int(layer.get("num_key_value_heads") or heads),
            head_dim=int(layer.get("head_dim") or width // heads),
            qk_norm=_is_qwen3(config),
            mlp_size=int(layer["intermediate_size"]),
            rope=_rope(layer),
            norm_eps=float(layer.get("rms_norm_eps", 1e-6)),
            input_norm=_input_norm(config),
            # Where the key is absent, this is what vLLM assumes for each format.
            norm_before_residual=bool(config.get("norm_before_residual", _is_speculators(config))),
            norm_output=bool(config.get("norm_output")),
            window=window_in(stored if _is_speculators(config) else layer),  # that layout gets no defaults
        )

    @classmethod
    def read_shape(cls, config: Config, target: Target) -> Self:
        with reading():
            layer = _layer_of(config)
            if _is_speculators(config):  # only there does the type choose the layer
                require_plain(config | layer, target, model_type="qwen3" if _is_qwen3(config) else "llama")
            require_plain(_with_defaults(layer), target, is_causal=True, **_NO_BIASES)
            return cls.from_config(config, target.vocab_size, target.hidden_size)

    @staticmethod
    def max_positions(config: Config) -> int:
        return int(_layer_of(config)["max_position_embeddings"])

    def flat_config(self, target: Target, dtype: str) -> Config:
        return {
            "architectures": [_QWEN3 if self.qk_norm else "LlamaForCausalLMEagle3"],
            "model_type": "qwen3" if self.qk_norm else "llama",
            **self._common_keys(target, dtype),
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "norm_before_fc": self.input_norm == "joint",
            **self._window_keys(),
        }

    def layer_config(self, target_vocab_size: int, width: int, max_positions: int) -> Any:
        """transformers' config of the layer."""
        from transformers import LlamaConfig, Qwen3Config

        config_type = Qwen3Config if self.qk_norm else LlamaConfig
        return config_type(
            vocab_size=target_vocab_size,
            hidden_size=width,
            intermediate_size=self.mlp_size,
            num_hidden_layers=1,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            max_position_embeddings=max_positions,
            rms_norm_eps=self.norm_eps,
            rope_parameters=dict(self.rope),
            tie_word_embeddings=False,
            attn_implementation="sdpa",
            **self._window_keys(),
        )

    def speculators_config(self, target: Target, layer_ids: list[int]) -> Any:
        from speculators.config import SpeculatorsConfig, VerifierConfig
        from speculators.models.eagle3 import Eagle3SpeculatorConfig
        from speculators.proposals.greedy import GreedyTokenProposalConfig

        layer = self.layer_config(target.vocab_size, target.hidden_size, target.max_positions)
        return Eagle3SpeculatorConfig(
            architectures=["Eagle3DraftModel"],
            transformer_layer_config=layer,
            draft_vocab_size=self.vocab_size,
            eagle_aux_hidden_state_layer_ids=layer_ids,
            fc_norm=self.input_norm == "per_layer",
            norm_before_fc=self.input_norm == "joint",
            norm_before_residual=self.norm_before_residual,
            norm_output=self.norm_output,
            speculators_config=SpeculatorsConfig(
                algorithm="eagle3",
                proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
                default_proposal_method="greedy",
                verifier=VerifierConfig(name_or_path=target.path, architectures=[target.architecture]),
            ),
        )

    def write_config(self, target: Target, layer_ids: list[int], dtype: str, path: Path) -> None:
        config = self.speculators_config(target, layer_ids)
        config.dtype = config.transformer_layer_config.dtype = dtype
        config.to_json_file(path)  # `save_pretrained` would add Python code to trust

    def _window_keys(self) -> Config:
        if self.window is None:
            return {}
        switch = {"use_sliding_window": True} if self.qk_norm else {}  # else Qwen3's config drops the size
        return {"layer_types": ["sliding_attention"], "sliding_window": self.window, **switch}

    def speculation(self, folder: Path, target: Target) -> dict[str, Any]:
        speculation = super().speculation(folder, target)
        # vLLM would give the draft the target's attention backend, and those for MLA crash on a Llama layer.
        if target.uses_mla:
            speculation["attention_backend"] = "TRITON_ATTN"
        # For one layer with a window, that manager splits the target's cache into a group for each
        # layer. Beside Kimi the cache then holds half as much, and vLLM 0.22 cannot make the pages fit.
        if self.window and not _needs_hybrid_cache(target):
            speculation["--disable-hybrid-kv-cache-manager"] = []
        return speculation

    def oldest_vllm(self) -> str:
        if self.qk_norm:
            return super().oldest_vllm()
        # Until 0.24 these two were dropped from speculators' config. No release before 0.22 was looked at.
        return "0.25.0" if self.input_norm == "per_layer" or self.norm_output else "0.22.0"

    def unknown_to_sglang(self) -> str | None:
        return "Qwen3's norms of queries and keys" if self.qk_norm else super().unknown_to_sglang()

    def describe(self) -> str:
        window = f", window of {self.window:,}" if self.window else ""
        return (
            f"one {'Qwen3' if self.qk_norm else 'Llama'} layer, {counted(self.heads, 'head')} "
            f"({self.kv_heads} for keys and values) of {self.head_dim}, MLP of {self.mlp_size:,}{window}"
        )

    def attention_modules(self, width: int) -> Sizes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        modules: Sizes = {
            "q_proj": (queries, 2 * width),
            "k_proj": (keys, 2 * width),
            "v_proj": (keys, 2 * width),
            "o_proj": (width, queries),
        }
        if self.qk_norm:
            modules["q_norm"] = modules["k_norm"] = (self.head_dim,)
        return modules


def _divisor(number: int, at_most: int) -> int:
    return max(candidate for candidate in range(1, at_most + 1) if number % candidate == 0)


def _needs_hybrid_cache(target: Target) -> bool:
    """Whether it has windowed or recurrent layers of its own, and so needs vLLM's hybrid cache manager."""
    config = target.text_config
    if layer_types := config.get("layer_types"):
        return set(layer_types) != {"full_attention"}
    windowed = config.get("sliding_window") and config.get("use_sliding_window", True)
    return bool(windowed) or any(re.search("mamba|linear_|hybrid|conv_|chunk", key) for key in config)


def _is_speculators(config: Config) -> bool:
    return "speculators_model_type" in config


def _layer_of(config: Config) -> Config:
    """The part of a config that describes the layer."""
    return config["transformer_layer_config"] if _is_speculators(config) else config


def _is_qwen3(config: Config) -> bool:
    if _is_speculators(config):
        return _layer_of(config).get("model_type") == "qwen3"
    return _QWEN3 in served_as(config)


def _input_norm(config: Config) -> InputNorm:
    joint = eagle_config(config).get("norm_before_fc", config.get("norm_before_fc"))
    if joint and config.get("fc_norm"):
        raise Refusal("it has both fc_norm and norm_before_fc.", "Choose a draft with at most one of them.")
    if joint:
        return "joint"
    return "per_layer" if config.get("fc_norm") else "none"


def window_in(layer: Config) -> int | None:
    """The layer's window. vLLM ignores `sliding_window` unless the layer's type asks for it."""
    layer_types = layer.get("layer_types")
    if not layer_types or layer_types[0] != "sliding_attention":
        return None
    window = layer["sliding_window"]
    if window is not None and (type(window) is not int or window < 1):
        raise Refusal(
            f"it has sliding_window={window!r}, and a whole number above 0 is needed.",
            "Download it again, or correct its config.json.",
        )
    return window


def _with_defaults(layer: Config) -> Config:
    """The layer's config with the defaults of its `model_type` filled in, as vLLM gets it."""
    if layer.get("model_type", "llama") == "llama":
        return layer
    from transformers import CONFIG_MAPPING

    if str(layer["model_type"]) not in CONFIG_MAPPING:
        return layer
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])  # it would warn of its own
    try:
        typed = CONFIG_MAPPING[layer["model_type"]].from_dict(copy.deepcopy(layer) | no_tokens).to_dict()
    except Exception as error:  # its validators have errors of their own
        cause = one_line(str(error), 300)
        raise Refusal(f"transformers refuses its config.json ({cause}).", "Download it again.") from error
    return layer | {"rope_scaling": None} | {key: typed[key] for key in _TYPED if key in typed}


def _rope(layer: Config) -> dict[str, Any]:
    rope = rope_of(layer)
    if rope["rope_type"] not in _ROPES or rope.keys() & {"alpha", "max_trained_positions"}:
        raise Refusal(f"its RoPE is {rope}.", "Choose a draft with plain, linear, Llama 3 or YaRN scaling.")
    if rope["rope_type"] in ("llama3", "yarn"):  # else it would follow the positions that an export gets
        rope.setdefault("original_max_position_embeddings", layer.get("max_position_embeddings") or 2048)
    require_above(1, rope, "rope_theta")
    require_above(0, rope, *_ROPES[rope["rope_type"]])
    require_above(-1, rope, *(key for key in _YARN_OPTIONS if rope.get(key)))
    return rope
