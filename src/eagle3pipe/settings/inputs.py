"""The settings that enter the ids of stored results, each by name.

A setting that is listed in `NEUTRAL` stays out of an id while it has the value given there, which is how
the releases before it behaved. So a new setting orphans nothing that is stored.
"""

import re
from typing import Any

from eagle3pipe.settings.fields import Section

TOKENIZING = ("thinking", "trust_remote_code")  # of `model`
READING = ("config", "split", "columns", "roles", "weight", "responses")  # of a source; the last two in a mix
PROMPTS = ("config", "split", "max_samples")  # of `evaluate`
SAMPLES = ("max_samples", "shuffle", "max_length", "responses", "held_out", "max_held_out")  # of `data`
GENERAL = ("general_share",)  # of `data`, where general prompts are mixed in
ANSWERS = ("max_length", "max_new_tokens", "temperature", "top_p", "seed")  # of `data`
STEPS = (  # of `train`
    "optimizer",
    "loss",
    "ttt_steps",
    "ttt_decay",
    "max_grad_norm",
    "weight_decay",
    "input_noise",
    "fp8",
    "epochs",
    "max_steps",
    "lr",
    "finetune",
    "warmup",
    "batch_tokens",
    "train_head",
    "seed",
)
SHAPE = (  # of `draft`
    "kind",
    "vocab_size",
    "heads",
    "kv_heads",
    "head_dim",
    "mlp_size",
    "rope_theta",
    "input_norm",
    "norm_before_residual",
    "norm_output",
    "window",
)
WARM_SHAPE = ("window",)  # those that apply to a warm start too

# Every setting above that came after format 1.
NEUTRAL: dict[str, Any] = {
    "data.general_share": 0.0,
    "data.mix.responses": None,
    "draft.kind": "llama",
    "draft.window": None,
    "engine.answer_first": False,
    "evaluate.config": None,
    "evaluate.split": None,
    "shards.dtype": "bfloat16",
    "train.finetune": False,
}


def named_inputs(section: Section, prefix: str, names: tuple[str, ...]) -> dict[str, Any]:
    """`prefix` is the section's place in the settings, such as `train` or `data.mix.0`."""
    values = section.model_dump(mode="json", include=set(names))
    unnumbered = re.sub(r"\.\d+", "", prefix)
    return {
        f"{prefix}.{name}": value
        for name, value in values.items()
        if (f"{unnumbered}.{name}", value) not in NEUTRAL.items()
    }
