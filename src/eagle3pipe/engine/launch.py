"""The commands that start a run's servers: to extract states, to write answers, and to measure a draft."""

import json
import shlex
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from eagle3pipe.engine.installed import engine_python, find_vllm
from eagle3pipe.engine.vllm_args import (
    CONNECTOR,
    LENGTH_MARGIN,
    Options,
    Speculation,
    as_arguments,
    json_object,
    overlay,
    speculation_options,
    target_options,
)
from eagle3pipe.settings import Settings
from eagle3pipe.store.peer_to_peer import with_peer_choice
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.processes import LOOPBACK, home, on_devices
from eagle3pipe.system.redaction import without_words
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import weights_folder

_EACH_STEP = {"--per-request-spec-decode-metrics": ["detailed"]}  # a reply tells what each draft yielded
# vLLM admits no request into this share of its cache, which is left for the running ones to grow into.
_HEADROOM = {"--watermark": ["0.05"]}
# Extraction counts as speculation, and would propose each last token again. That doubles a step's tokens.
_ONE_TOKEN_A_STEP = {"--speculative-config": ['{"num_speculative_tokens_per_batch_size": [[1, 65536, 0]]}']}
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # the workers' sockets stay on loopback too
    **LOOPBACK,
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",  # engine.load_timeout decides, not vLLM's ten minutes
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Launch:
    """How to start a server. The same settings give the same launch, by which a later run finds it.

    The starter appends `--host` and `--port`, and passes the key in `VLLM_API_KEY`.
    """

    command: list[str]
    env: dict[str, str] = field(default_factory=dict)  # on top of ours
    handover: Path | None = None  # where the server writes states, if it does
    secrets: list[str] = field(default_factory=list)  # words that its log must not have


def given_environment(settings: Settings) -> dict[str, str]:
    """Return what the settings put into the environment of either backend."""
    env = with_peer_choice(settings.hardware.env | settings.engine.env, settings.run_dir)
    return env | on_devices(settings.engine.devices)


def launch_for(settings: Settings, target: Target) -> Launch:
    """Return the launch of the run's engine. Its hand-over folder is its own, and goes when it stops."""
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir()
    base = Path(settings.engine.handover_dir or memory).expanduser().absolute()
    unnamed = extraction_launch(settings, target, base)
    name = fingerprint([str(home()), target.identity, unnamed.command, unnamed.env])
    return extraction_launch(settings, target, base / f"eagle3pipe-{name}")


def replica_command(settings: Settings, target: Target) -> str:
    """Return the shell line that starts a server for `engine.urls`."""
    if settings.engine.handover_dir is None:
        raise Refusal(
            "A replica hands its states over through files.",
            "Set engine.handover_dir to a folder that it and this machine see at the same path; on one "
            "machine, a folder in /dev/shm.",
        )
    handover = Path(settings.engine.handover_dir).expanduser().absolute()
    untried = with_peer_choice(settings.hardware.env | settings.engine.env, None)  # it runs elsewhere
    hardware = settings.hardware.model_copy(update={"env": untried})
    launch = extraction_launch(settings.model_copy(update={"hardware": hardware}), target, handover)
    env = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    line = " ".join([*env, shlex.join([*launch.command, "--host", "127.0.0.1", "--port", "8000"])])
    return without_words(line, launch.secrets)


def extraction_launch(settings: Settings, target: Target, handover: Path) -> Launch:
    """Return the launch of a server that writes each request's states into `handover`."""
    layer_ids = target.captured(settings.model).layer_ids
    if settings.engine.backend == "vllm":
        return _vllm_extraction_launch(settings, target, layer_ids, handover)
    command = [sys.executable, "-m", "eagle3pipe.engine.embedded.server", str(weights_folder(target))]
    command += ["--layer-ids", *map(str, layer_ids), "--handover", str(handover)]
    if settings.model.trust_remote_code:
        command.append("--trust-remote-code")
    return Launch(command, given_environment(settings), handover, settings.secrets())


def _vllm_extraction_launch(
    settings: Settings, target: Target, layer_ids: list[int], handover: Path
) -> Launch:
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}},
    }
    storage = {"shared_storage_path": str(handover), "use_synchronization_lock": True}
    connector = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": storage,
    }
    ours = {"--speculative-config": [json.dumps(extraction)], CONNECTOR: [json.dumps(connector)]}
    options = target_options(settings, target, _pipeline_options(settings) | ours)
    for option in ("--max-logprobs", "--logprobs-mode"):  # the canary needs the model's own log-probabilities
        options.pop(option, None)
    merged = json_object(options.get(CONNECTOR, [])) or {}
    kept = merged.get("kv_connector_extra_config")
    if not isinstance(kept, dict) or kept | storage != kept:
        raise Refusal(
            f"{CONNECTOR} in engine.args or engine.flags must be a JSON object that leaves "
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
    vllm = find_vllm(settings.engine)
    # The older of vLLM's two model runners fails an assertion at a step without a draft token.
    has_old_runner = vllm and vllm.read("v1/spec_decode/extract_hidden_states.py")
    tuning = _HEADROOM if has_old_runner else _HEADROOM | _ONE_TOKEN_A_STEP
    launch = _vllm_launch(settings, target, overlay(tuning, options))
    return replace(launch, env=launch.env | {"PYTORCH_CUDA_ALLOC_CONF": allocator}, handover=handover)


def answering_launch(settings: Settings, target: Target) -> Launch:
    """The target alone, to write answers. It has all of the cache, full CUDA graphs, and shared prefixes."""
    ours = _pipeline_options(settings) | _HEADROOM
    del ours["--no-enable-prefix-caching"]
    options = target_options(settings, target, ours)
    options.pop(CONNECTOR, None)
    return _vllm_launch(settings, target, options)


def serving_launch(settings: Settings, target: Target, draft: Speculation | None) -> Launch:
    """The target with its draft, or alone, for measuring."""
    ours = _pipeline_options(settings)
    if draft:
        ours |= speculation_options(settings, draft) | _EACH_STEP
    options = target_options(settings, target, ours)
    options.pop(CONNECTOR, None)
    options.pop("--disable-log-stats", None)  # it would turn the drafts' metrics off
    return _vllm_launch(settings, target, options)


def _pipeline_options(settings: Settings) -> Options:
    return {
        "--served-model-name": ["target"],
        "--max-model-len": [str(settings.data.max_length + LENGTH_MARGIN)],
        "--no-enable-prefix-caching": [],
        "--generation-config": ["vllm"],  # the model's own sampling defaults would alter the answers
        "--disable-uvicorn-access-log": [],
    }


def _vllm_launch(settings: Settings, target: Target, options: Options) -> Launch:
    vllm = find_vllm(settings.engine)
    if vllm is None or vllm.has_command:
        entry = ["vllm.entrypoints.cli.main", "serve"]
    else:
        entry = ["vllm.entrypoints.openai.api_server", "--model"]
    model = str(weights_folder(target))  # never a hub id: downloading is the fetch stage's work
    env = dict(_VLLM_ENVIRONMENT)
    if settings.data.max_length <= target.max_positions < settings.data.max_length + LENGTH_MARGIN:
        env["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # only the margin is beyond the model's context
    env |= given_environment(settings)
    if "VLLM_API_KEY" in env:
        raise Refusal(
            "engine.env or hardware.env has VLLM_API_KEY.", "Remove it: the engine's key is generated."
        )
    command = [engine_python(settings.engine), "-m", *entry, model, *as_arguments(options)]
    return Launch(command, env, secrets=settings.secrets())
