"""A draft as SGLang 1.0.1 reads it.

Its loader skips tensors and keys that it does not know, and takes defaults for those that it misses. So the
export is written anew from the draft as it was measured, and what SGLang cannot be told is refused.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from eagle3pipe.drafts.eagle3.draft import CONFIG_FILE, WEIGHTS_FILE
from eagle3pipe.drafts.eagle3.layer_ids import sglang_layer_ids, with_layer_ids
from eagle3pipe.drafts.eagle3.shape import EMBEDDING, OFFSETS
from eagle3pipe.drafts.io.copies import Contents, config_bytes
from eagle3pipe.drafts.io.given import GivenDraft
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors

if TYPE_CHECKING:
    from torch import Tensor

SGLANG_VERSION = "1.0.1"

# Of YaRN: SGLang ignores the first, and only SGLang reads the others. With these values they do nothing.
_UNLIKE_ROPE_KEYS = {"attention_factor": None, "attn_factor": 1, "extrapolation_factor": 1}
_ROWS = 4096  # of an embedding, compared at once


def for_sglang(draft: GivenDraft, target: Target) -> Contents:
    """One file of weights in the target's type, with whatever the draft borrows from the target filled in."""
    from safetensors.torch import save

    shape = draft.shape(target)
    layer_ids = draft.layer_ids(target)
    if option := shape.unknown_to_sglang():
        raise _refusal(
            draft,
            f"it has {option}, which SGLang ignores",
            "train one from nothing with draft.norm_before_residual=false, which suits both servers",
        )
    for key, neutral in _UNLIKE_ROPE_KEYS.items():
        if shape.rope.get(key, neutral) != neutral:
            problem = f"its RoPE has {key}={shape.rope[key]}, which SGLang reads in another way"
            raise _refusal(draft, problem, "train one from nothing")
    if not target.has_tensors:
        raise Refusal(
            f"{target.folder} no longer has the target's embedding and head.",
            "Repeat the run's command with until=fetch.",
        )
    frozen = TargetTensors.load(target)
    flat = shape.flat_config(target, frozen.dtype_name)
    config = with_layer_ids(flat, layer_ids, target)
    if sglang_layer_ids(config, target) != layer_ids:
        raise _refusal(
            draft,
            f"it reads layers {layer_ids}, and no ids make SGLang take those from this target",
            "train one with model.layer_ids that do not begin with 1",
        )
    tensors = draft.load(target).model.state_dict()
    if not _same_but_for_rounding(tensors[EMBEDDING], frozen.embedding):
        raise _refusal(
            draft,
            "it has an embedding of its own, which SGLang replaces with the target's",
            "fine-tune it with train.init_from, which trains on the target's",
        )
    names = {*shape.tensors(target.hidden_size), EMBEDDING, OFFSETS} & tensors.keys()
    weights = save({name: tensors[name] for name in names}, {"format": "pt"})
    return {WEIGHTS_FILE: weights, CONFIG_FILE: config_bytes(config)}


def _refusal(draft: GivenDraft, problem: str, fix: str) -> Refusal:
    return Refusal(
        f"SGLang would load {draft.title} and run it wrongly: {problem}. Nothing was written.",
        f"Export it with --format vllm, or {fix}.",
    )


def _same_but_for_rounding(own: Tensor, theirs: Tensor) -> bool:
    """Not an exact comparison, because a copy that was stored in float16 has lost small values."""
    return all(
        ours.float().allclose(others.float(), rtol=2**-7, atol=1e-6)
        for ours, others in zip(own.split(_ROWS), theirs.split(_ROWS), strict=True)
    )
