"""The commands that the user pastes to serve the target with a draft, in vLLM or SGLang."""

import shlex
from pathlib import Path

from eagle3pipe.engine.launch import given_environment
from eagle3pipe.engine.vllm_args import (
    CONNECTOR,
    Options,
    Speculation,
    read_number,
    speculation_options,
    target_options,
    user_options,
)
from eagle3pipe.settings import Settings
from eagle3pipe.settings.public import public_value
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target


def serve_command(settings: Settings, target: Target, draft: Speculation) -> str:
    """vLLM's command. It is stored with the draft, so it leaves out anything that may be a secret."""
    options = target_options(settings, target, speculation_options(settings, draft))
    for private in (CONNECTOR, "--hf-token"):
        options.pop(private, None)
    for name in options.keys() & user_options(settings.engine).keys():
        options[name] = [public_value(name, value) for value in options[name]]
    if not target.local:
        options["--revision"] = [target.revision]
    if target.max_positions > 32768:  # the cache for Kimi's whole context does not fit beside its weights
        options.setdefault("--max-model-len", ["auto"])
    return _for_a_shell(settings, "vllm serve", target.path, options)


def served_length(settings: Settings, target: Target) -> int:
    """The longest context that the server of `serve_command` may take."""
    given = "".join(user_options(settings.engine).get("--max-model-len", []))
    return int(read_number(given, target.max_positions))


def sglang_command(
    settings: Settings, target: Target, folder: Path, uses_mla: bool, window: int | None
) -> str:
    """SGLang's command, by the source of its 1.0.1. engine.args and engine.flags are vLLM's alone."""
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
    return _for_a_shell(settings, "sglang serve --model-path", target.path, options)


def _for_a_shell(settings: Settings, program: str, model: str, options: Options) -> str:
    """An option on each line. Of the environment it has only NCCL's, which holds no secret."""
    env = given_environment(settings)
    nccl = [f"{name}={shlex.quote(value)}" for name, value in env.items() if name.startswith("NCCL_")]
    lines = [" ".join([*nccl, program, shlex.quote(model)])]
    lines += [shlex.join([name, *values]) for name, values in options.items()]
    return " \\\n  ".join(lines)
