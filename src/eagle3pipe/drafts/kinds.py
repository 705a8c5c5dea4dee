"""Every kind of draft."""

from typing import Any

from eagle3pipe.drafts.kind import Kind
from eagle3pipe.drafts.llama.kind import LLAMA
from eagle3pipe.drafts.mla.kind import MLA
from eagle3pipe.drafts.shape import Shape
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target

KINDS: dict[str, Kind[Any]] = {each.shape_type.kind: each for each in (MLA, LLAMA)}
FIRST_KIND = "llama"  # the kind of a checkpoint that names none


def shape_of(draft: DraftSettings, target: Target) -> Shape:
    """The shape of a new draft, from the settings."""
    shape: Shape = KINDS[draft.kind].shape(draft, target)
    return shape


def kind_reading(config: dict[str, Any]) -> Kind[Any]:
    """The kind of the stored draft that has this config.json."""
    for kind in KINDS.values():
        if kind.reads(config):
            return kind
    formats = " nor ".join(kind.readable for kind in KINDS.values())
    found = config.get("speculators_model_type") or config.get("architectures")
    raise Refusal(
        f"it is neither {formats}, but {found!r}.", "Choose an EAGLE-3 draft of one Llama or MLA layer."
    )
