"""Every kind of draft."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eagle3pipe.drafts.eagle3.config import Config
from eagle3pipe.drafts.eagle3.llama import LlamaShape
from eagle3pipe.drafts.eagle3.mla import MlaShape
from eagle3pipe.drafts.eagle3.shape import Shape
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target

if TYPE_CHECKING:
    from eagle3pipe.drafts.eagle3.model import Attention

KINDS: dict[str, type[Shape]] = {"mla": MlaShape, "llama": LlamaShape}


def attention_of(shape: Shape) -> type[Attention]:
    """The class of a kind's attention. It is imported only now, since it needs torch."""
    if isinstance(shape, MlaShape):
        from eagle3pipe.drafts.eagle3.mla_attention import MlaAttention

        return MlaAttention
    from eagle3pipe.drafts.eagle3.llama_attention import LlamaAttention

    return LlamaAttention


def shape_of(draft: DraftSettings, target: Target) -> Shape:
    """The shape of a new draft, from the settings."""
    return KINDS[draft.kind].from_settings(draft, target)


def kind_reading(config: Config) -> type[Shape]:
    """The kind of the stored draft that has this config.json."""
    for kind in KINDS.values():
        if kind.reads(config):
            return kind
    formats = " nor ".join(kind.formats for kind in KINDS.values())
    found = config.get("speculators_model_type") or config.get("architectures")
    raise Refusal(
        f"it is neither {formats}, but {found!r}.", "Choose an EAGLE-3 draft of one Llama or MLA layer."
    )
