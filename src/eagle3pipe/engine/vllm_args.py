"""The arguments of `vllm serve`: what the target and a draft need, with the user's laid over them."""

import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from eagle3pipe.settings import Settings
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target, read_model_json

Options = dict[str, list[str]]  # each option as vLLM spells it, to its values; none for a switch
Speculation = dict[str, Any]  # what a draft asks for: keys of --speculative-config, and further --options

CONNECTOR = "--kv-transfer-config"
# vLLM skips its drafter, which is what records the states, for a batch that is about to reach the limit.
LENGTH_MARGIN = 16
_SHORT = {"-tp": "--tensor-parallel-size", "-sc": "--speculative-config", "-q": "--quantization"}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_ADDRESS = "the engine listens on loopback only, on a port that the pipeline picks"
_LAYERS = "the pipeline configures speculation; choose layers with model.layer_ids"
_RESERVED = {
    "--host": _ADDRESS,
    "--port": _ADDRESS,
    "--uds": _ADDRESS,
    "--grpc": "the pipeline speaks HTTP",
    "--headless": "the pipeline speaks HTTP",
    "--ssl-keyfile": "the pipeline speaks plain HTTP, on loopback",
    "--ssl-certfile": "the pipeline speaks plain HTTP, on loopback",
    "--api-key": "the engine gets a generated key, which stays off the command line",
    "--model": "set model.path instead",
    "--revision": "set model.revision instead",
    "--served-model-name": "the pipeline finds the model under a fixed name",
    "--tensor-parallel-size": "set engine.tensor_parallel_size instead, which preflight checks",
    "--enable-prefix-caching": "the states of a cached prefix are not computed again",
    "--speculative-config": _LAYERS,
    "--spec-method": _LAYERS,
    "--spec-model": _LAYERS,
    "--spec-tokens": _LAYERS,
    "--config": "a file's arguments cannot be checked; list them in engine.args",
}


def target_options(settings: Settings, target: Target, more: Options) -> Options:
    """Return what the target needs whatever it is served for, then `more`, then the user's options."""
    options = {"--tensor-parallel-size": [str(settings.engine.tensor_parallel_size)]}
    if settings.model.trust_remote_code:
        options["--trust-remote-code"] = []
    if "vision_config" in target.config:
        options["--language-model-only"] = []
    if dtype := kv_cache_dtype(target):
        options["--kv-cache-dtype"] = [dtype]
    options = overlay(options | more, user_options(settings.engine))
    length = "".join(options.get("--max-model-len", []))
    needed = settings.data.max_length + LENGTH_MARGIN
    if read_number(length, needed) < needed:
        raise Refusal(
            f"--max-model-len {length} in engine.args or engine.flags is below the {needed} that "
            f"data.max_length={settings.data.max_length} needs.",
            "Remove it, or lower data.max_length.",
        )
    return options


def speculation_options(settings: Settings, draft: Speculation) -> Options:
    # The keys' order is part of the command, and so of the ids of a resident engine and of its measurement.
    config = {"method": None, "model": None, "num_speculative_tokens": settings.evaluate.draft_tokens} | draft
    options = {name: draft[name] for name in draft if name.startswith("--")}
    config = {key: value for key, value in config.items() if key not in options}
    return {"--speculative-config": [json.dumps(config)], **options}


def kv_cache_dtype(target: Target) -> str | None:
    """Return our value for `--kv-cache-dtype`, or None where the checkpoint's own choice can stand.

    SM120 has one attention backend for MLA models such as Kimi, TRITON_MLA. Old releases refuse FP8 there.
    Later ones accept it, but their decode kernel may then need more shared memory than the card has, which
    shows only after the load. So a flag overrides the checkpoint's choice; its files are never edited.
    """
    return "bfloat16" if target.uses_mla and fp8_kv_settings(target) else None


def fp8_kv_settings(target: Target) -> list[str]:
    """Where an FP8 cache is asked for, such as `config.json: quantization_config.kv_cache_scheme`."""
    return [
        f"{name}: {key}"
        for name in ("config.json", "hf_quant_config.json")
        if (target.folder / name).exists()
        for key in _fp8_keys(read_model_json(target.folder / name, target.path))
    ]


def _fp8_keys(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if key in ("kv_cache_scheme", "kv_cache_quant_algo") and _is_fp8(value):
            yield prefix + key
        elif isinstance(value, dict):
            yield from _fp8_keys(value, f"{prefix}{key}.")


def _is_fp8(scheme: object) -> bool:
    if isinstance(scheme, dict):
        return scheme.get("type") == "float" and scheme.get("num_bits") == 8
    return str(scheme).lower().startswith("fp8")


def user_options(engine: EngineSettings) -> Options:
    """`engine.flags`, then `engine.args`. Refuses those that would break extraction or expose the engine."""
    flags: Options = {}
    for key, value in engine.flags.items():
        name = _spelled("--" + key.lstrip("-"))
        if isinstance(value, bool):
            flags[name if value else _opposite(name)] = []
        elif value is not None:
            flags[name] = [value if isinstance(value, str) else json.dumps(value)]
    args = _parse(engine.args)
    _refuse_reserved("engine.flags", flags)
    _refuse_reserved("engine.args", args)
    return overlay(flags, args)


def overlay(below: Options, above: Options) -> Options:
    """The options above win. JSON objects are merged key by key, where vLLM would keep only the last."""
    merged = dict(below)
    for name, values in above.items():
        merged.pop(_opposite(name), None)
        old = json_object(merged.get(name, []))
        new = json_object(values)
        merged[name] = [json.dumps(_merge(old, new))] if old and new is not None else values
    return merged


def as_arguments(options: Options) -> list[str]:
    return [word for name, values in options.items() for word in (name, *values)]


def json_object(values: list[str]) -> dict[str, Any] | None:
    value = _decoded(values[0]) if len(values) == 1 else None
    return value if isinstance(value, dict) else None


def read_number(text: str | None, otherwise: float) -> float:
    """As vLLM reads one: 4k is 4,000 and 4K is 4,096. `otherwise` is for any other value, such as `auto`."""
    match = re.fullmatch(r"(\d*\.?\d+)([kmgKMG]?)", text or "")
    if not match:
        return otherwise
    return float(match[1]) * _UNITS[match[2]]


def _parse(args: list[str]) -> Options:
    groups: list[list[str]] = []
    for word in args:
        if re.match(r"--?[A-Za-z]", word):
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise Refusal(
                f"engine.args starts with {word!r}, which is not an option such as --dtype.",
                "Put the option first.",
            )
    options: Options = {}
    for written, *values in groups:
        if " " in written:
            raise Refusal(
                f"engine.args has an option and its value in one item, {written.split()[0]!r}.",
                "Join them with `=`, or make them two items.",
            )
        first, *keys = written.split(".")
        if keys and len(values) == 1:  # vLLM's `--a.b 1` for `--a '{"b": 1}'`
            value = _decoded(values[0])
            for key in reversed(keys):
                value = {key.rstrip("+"): values[0].split(",") if key.endswith("+") else value}
            values = [json.dumps(value)]
        options = overlay(options, {_spelled(first): values})
    return options


def _refuse_reserved(setting: str, options: Options) -> None:
    for name, (reserved, reason) in product(options, _RESERVED.items()):
        if reserved.startswith(name):  # vLLM's parser takes abbreviations
            raise Refusal(f"{setting} has {name}.", f"Remove it: {reason}.")


def _spelled(name: str) -> str:
    return _SHORT.get(name, name.replace("_", "-"))


def _opposite(name: str) -> str:
    return "--" + name.removeprefix("--no-") if name.startswith("--no-") else "--no-" + name[2:]


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merge(old.get(key), value) for key, value in new.items()}
    return new
