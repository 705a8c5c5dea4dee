"""The user's arguments for `vllm serve`, read so that they can be checked and laid over ours."""

import json
import re
from typing import Any

from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.system.errors import Refusal

Options = dict[str, list[str]]  # each option as vLLM spells it, to its values; none for a switch

_SHORT = {"-tp": "--tensor-parallel-size", "-sc": "--speculative-config", "-q": "--quantization"}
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
    for setting, options in (("engine.flags", flags), ("engine.args", args)):
        for name in options:
            _refuse_reserved(setting, name)
    return overlay(flags, args)


def overlay(below: Options, above: Options) -> Options:
    """The options above win. JSON objects are merged key by key, where vLLM would keep only the last."""
    merged = dict(below)
    for name, values in above.items():
        merged.pop(_opposite(name), None)
        old, new = json_object(merged.get(name, [])), json_object(values)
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
    return float(match[1]) * (1024 if match[2].isupper() else 1000) ** " kmg".index(match[2].lower())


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


def _refuse_reserved(setting: str, name: str) -> None:
    for reserved, reason in _RESERVED.items():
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
