"""The draft's shape, every number spelled out: a config derived from Kimi's would get a wrong one."""

from dataclasses import dataclass

from eagle3pipe.drafts.shape import Shape, Sizes, common_sizes
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target


@dataclass(frozen=True)
class LlamaShape(Shape):
    kind, takes_window = "llama", True
    kv_heads: int
    head_dim: int
    qk_norm: bool = False  # Qwen3's norm of each query and key; only a draft from elsewhere has it

    def describe(self) -> str:
        return (
            f"one {'Qwen3' if self.qk_norm else 'Llama'} layer, "
            f"{counted(self.heads, 'head')} ({self.kv_heads} for keys and values) "
            f"of {self.head_dim}, MLP of {self.mlp_size:,}"
        ) + (f", window of {self.window:,}" if self.window else "")

    def unknown_to_sglang(self) -> str | None:
        return "Qwen3's norms of queries and keys" if self.qk_norm else super().unknown_to_sglang()

    def attention_modules(self, width: int) -> Sizes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "q_proj": (queries, 2 * width),
            "k_proj": (keys, 2 * width),
            "v_proj": (keys, 2 * width),
            "o_proj": (width, queries),
            **dict.fromkeys(["q_norm", "k_norm"] if self.qk_norm else [], (self.head_dim,)),
        }


def sized_for(draft: DraftSettings, target: Target) -> LlamaShape:
    config, width = target.text_config, target.hidden_size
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
    return LlamaShape(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=draft.head_dim or head_dim,
        rope={"rope_type": "default", "rope_theta": draft.rope_theta},
        **common_sizes(draft, target),
    )


def _divisor(number: int, at_most: int) -> int:
    return max(candidate for candidate in range(1, at_most + 1) if number % candidate == 0)
