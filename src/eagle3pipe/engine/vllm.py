"""The vLLM commands of a run: to extract states, to write answers, and to serve the target with a draft."""

import json
from pathlib import Path
from typing import Any

from eagle3pipe.engine.installed import engine_python, find_vllm
from eagle3pipe.engine.kv_cache import kv_cache_dtype
from eagle3pipe.engine.launch import SERVED_NAME, Launch, given_environment, pasted_command
from eagle3pipe.engine.vllm_args import Options, as_arguments, json_object, overlay, read_number, user_options
from eagle3pipe.settings import Settings
from eagle3pipe.system.children import LOOPBACK
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import weights_folder

Speculation = dict[str, Any]  # what a draft asks for: keys of --speculative-config, and further --options

# vLLM skips its drafter, which is what records the states, for a batch that is about to reach the limit.
_LENGTH_MARGIN = 16
_CONNECTOR = "--kv-transfer-config"
_EACH_STEP = {"--per-request-spec-decode-metrics": ["detailed"]}  # a reply tells what each draft yielded
# vLLM admits no request into this share of its cache, which is left for the running ones to grow into.
_HEADROOM = {"--watermark": ["0.05"]}
# Extraction counts as speculation, and would propose each last token again. That doubles a step's tokens.
_ONE_TOKEN_A_STEP = {"--speculative-config": ['{"num_speculative_tokens_per_batch_size": [[1, 65536, 0]]}']}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # the workers' sockets stay on loopback too
    **LOOPBACK,
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",  # engine.load_timeout decides, not vLLM's ten minutes
    "PYTHONUNBUFFERED": "1",
}


def extraction_launch(settings: Settings, target: Target, handover: Path) -> Launch:
    """The same settings give the same launch, which is how a later run finds the loaded engine."""
    layers = {"eagle_aux_hidden_state_layer_ids": target.captured(settings.model).layer_ids}
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": layers},
    }
    storage = {"shared_storage_path": str(handover), "use_synchronization_lock": True}
    connector = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": storage,
    }
    ours = {"--speculative-config": [json.dumps(extraction)], _CONNECTOR: [json.dumps(connector)]}
    options = _options(settings, target, _pipeline_options(settings) | ours)
    for option in ("--max-logprobs", "--logprobs-mode"):  # the canary needs the model's own log-probabilities
        options.pop(option, None)
    kept = (json_object(options.get(_CONNECTOR, [])) or {}).get("kv_connector_extra_config")
    if not isinstance(kept, dict) or kept | storage != kept:
        raise Refusal(
            f"{_CONNECTOR} in engine.args or engine.flags must be a JSON object that leaves "
            f"{' and '.join(storage)} alone.",
            "To move the files, set engine.handover_dir.",
        )
    # Training likes expandable segments, so they may be in the shell or in hardware.env.
    allocator = settings.engine.env.get("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    if "expandable_segments:True" in allocator:
        raise Refusal(
            f"engine.env has PYTORCH_CUDA_ALLOC_CONF={allocator}, with which vLLM refuses to hand states "
            "over.",
            "Remove it; hardware.env can give it to the training ranks.",
        )
    env = _environment(settings, target) | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    vllm = find_vllm(settings.engine)
    # The older of vLLM's two model runners fails an assertion at a step without a draft token.
    one_token = {} if vllm and vllm.read("v1/spec_decode/extract_hidden_states.py") else _ONE_TOKEN_A_STEP
    return Launch(_command(settings, target, overlay(_HEADROOM | one_token, options)), env, handover)


def answering_launch(settings: Settings, target: Target) -> Launch:
    """The target alone, to write answers. It has all of the cache, full CUDA graphs, and shared prefixes."""
    ours = _pipeline_options(settings) | _HEADROOM
    del ours["--no-enable-prefix-caching"]
    options = _options(settings, target, ours)
    options.pop(_CONNECTOR, None)
    return Launch(_command(settings, target, options), _environment(settings, target))


def serving_launch(settings: Settings, target: Target, draft: Speculation | None) -> Launch:
    """The target with its draft, or alone, for measuring."""
    ours = _pipeline_options(settings) | (_speculating(settings, draft) | _EACH_STEP if draft else {})
    options = _options(settings, target, ours)
    options.pop(_CONNECTOR, None)
    options.pop("--disable-log-stats", None)  # it would turn the drafts' metrics off
    return Launch(_command(settings, target, options), _environment(settings, target))


def serve_command(settings: Settings, target: Target, draft: Speculation) -> str:
    """What the user pastes. It is stored with the draft, so it leaves out anything that may be a secret."""
    options = _options(settings, target, _speculating(settings, draft))
    for private in (_CONNECTOR, "--hf-token"):
        options.pop(private, None)
    if not target.local:
        options["--revision"] = [target.revision]
    if target.max_positions > 32768:  # the cache for Kimi's whole context does not fit beside its weights
        options.setdefault("--max-model-len", ["auto"])
    return pasted_command(settings, "vllm serve", target.path, options)


def served_length(settings: Settings, target: Target) -> int:
    """The longest context that the server of `serve_command` may take."""
    given = "".join(user_options(settings.engine).get("--max-model-len", []))
    return int(read_number(given, target.max_positions))


def _speculating(settings: Settings, draft: Speculation) -> Options:
    # The keys' order is part of the command, and so of the ids of a resident engine and of its measurement.
    config = {"method": None, "model": None, "num_speculative_tokens": settings.evaluate.draft_tokens} | draft
    options = {name: draft[name] for name in draft if name.startswith("--")}
    config = {key: value for key, value in config.items() if key not in options}
    return {"--speculative-config": [json.dumps(config)], **options}


def _pipeline_options(settings: Settings) -> Options:
    return {
        "--served-model-name": [SERVED_NAME],
        "--max-model-len": [str(settings.data.max_length + _LENGTH_MARGIN)],
        "--no-enable-prefix-caching": [],
        "--generation-config": ["vllm"],  # the model's own sampling defaults would alter the answers
        "--disable-uvicorn-access-log": [],
    }


def _options(settings: Settings, target: Target, more: Options) -> Options:
    """What the target needs whatever it is served for, then `more`, then the user's."""
    options = {"--tensor-parallel-size": [str(settings.engine.tensor_parallel_size)]}
    if settings.model.trust_remote_code:
        options["--trust-remote-code"] = []
    if "vision_config" in target.config:
        options["--language-model-only"] = []
    if dtype := kv_cache_dtype(target):
        options["--kv-cache-dtype"] = [dtype]
    options = overlay(options | more, user_options(settings.engine))
    length, needed = "".join(options.get("--max-model-len", [])), settings.data.max_length + _LENGTH_MARGIN
    if read_number(length, needed) < needed:
        raise Refusal(
            f"--max-model-len {length} in engine.args or engine.flags is below the {needed} that "
            f"data.max_length={settings.data.max_length} needs.",
            "Remove it, or lower data.max_length.",
        )
    return options


def _command(settings: Settings, target: Target, options: Options) -> list[str]:
    """vLLM gets a folder, never a hub id: downloading is the fetch stage's work."""
    vllm = find_vllm(settings.engine)
    if vllm is None or vllm.has_command:
        entry = ["vllm.entrypoints.cli.main", "serve"]
    else:
        entry = ["vllm.entrypoints.openai.api_server", "--model"]
    return [engine_python(settings.engine), "-m", *entry, str(weights_folder(target)), *as_arguments(options)]


def _environment(settings: Settings, target: Target) -> dict[str, str]:
    env = dict(_ENVIRONMENT)
    if settings.data.max_length <= target.max_positions < settings.data.max_length + _LENGTH_MARGIN:
        env["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # only the margin is beyond the model's context
    env |= given_environment(settings)
    if "VLLM_API_KEY" in env:
        raise Refusal(
            "engine.env or hardware.env has VLLM_API_KEY.", "Remove it: the engine's key is generated."
        )
    return env
