"""The command that serves the target with a draft in SGLang. It follows the source of SGLang 1.0.1."""

from pathlib import Path

from eagle3pipe.engine.launch import pasted_command
from eagle3pipe.settings import Settings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target


def sglang_command(
    settings: Settings, target: Target, folder: Path, uses_mla: bool, window: int | None
) -> str:
    """What the user pastes, for a draft of that attention. engine.args and engine.flags are vLLM's alone."""
    if all(word in str(folder).lower() for word in ("eagle", "mistral")):
        raise Refusal(
            f"SGLang would not load {folder}: by such a path it expects Mistral's own format.",
            "Give a path without one of the words eagle and mistral.",
        )
    steps = settings.evaluate.draft_tokens
    options = {"--host": ["127.0.0.1"], "--tp-size": [str(settings.engine.tensor_parallel_size)]}
    if settings.model.trust_remote_code:
        options["--trust-remote-code"] = []
    if not target.local:
        options["--revision"] = [target.revision]
    rope = target.text_config.get("rope_parameters") or target.text_config.get("rope_scaling") or {}
    if "factor" in rope and "original_max_position_embeddings" not in rope:
        # SGLang would multiply the target's positions by the factor, and then find the draft's too few.
        options["--context-length"] = [str(target.max_positions)]
    options |= {
        "--speculative-algorithm": ["EAGLE3"],
        "--speculative-draft-model-path": [str(folder)],
        "--speculative-num-steps": [str(steps)],
        "--speculative-eagle-topk": ["1"],  # a chain, as the draft was measured
        "--speculative-num-draft-tokens": [str(steps + 1)],  # it counts the target's own token
        "--speculative-draft-model-quantization": ["unquant"],  # the default is the target's
    }
    if window:  # it does not read that from the config
        options["--speculative-draft-window-size"] = [str(window)]
    if uses_mla != target.uses_mla:
        # The default is the target's backend, which may know only one kind of attention.
        options["--speculative-draft-attention-backend"] = ["triton"]
    return pasted_command(settings, "sglang serve --model-path", target.path, options)
