"""From command-line overrides to typed settings. Hydra composes, and the schema validates."""

import difflib
import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from eagle3pipe.settings import Settings
from eagle3pipe.settings.effects import FIELDS
from eagle3pipe.settings.public import public_setting
from eagle3pipe.stage_names import STAGES
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.redaction import HIDDEN, hide
from flows.defaults import Defaults
from flows.presets import GROUPS, WHOLE_RUN, describe_presets, presets

# Hydra prefers our presets to the user's. But a dataset that we ship must not replace one of the same name.
_YIELDING = ("data/", "evaluate/")
_CONFIG_DIR_FIX = "Give one that holds presets, such as model/NAME.yaml or data/NAME.yaml."
_NOTIFY_FIX = """Write 'notify.urls=["ADDRESS","ADDRESS"]', with both kinds of quotes."""


def load_settings(overrides: list[str], config_dir: Path | None = None) -> Settings:
    """Over the defaults that their run folder keeps. `config_dir` holds the user's own presets."""
    present = Defaults.of_this_release()
    settings = _compose(overrides, config_dir, present)
    kept = Defaults.of_folder(settings.run_dir)
    if kept == present:
        return settings
    # A preset that was kept from before recipes lacks what they take from it. Nothing else depends on these.
    facts = {
        "model.public_draft": settings.model.public_draft,
        "data.general_path": settings.data.general_path,
    }
    return _compose(overrides, config_dir, replace(kept, settings=kept.settings | facts))


def sweep(overrides: list[str]) -> list[list[str]]:
    """Every combination of overrides such as `a=1,2` and `b=range(1,4)`, in Hydra's order."""
    return [list(each) for each in itertools.product(*map(_choices, overrides))]


def _choices(override: str) -> list[str]:
    key, value = _split(override)
    try:
        parsed = OverridesParser.create().parse_override(f"++{key}={value}")
    except HydraException:
        return [override]
    if not parsed.is_sweep_override():
        return [override]
    values = list(parsed.sweep_string_iterator()) if parsed.is_discrete_sweep() else []
    if not values:
        raise Refusal(f"{override} lists no values.", f"List them, as in {key}=1,2,3.")
    return [f"{override.partition('=')[0]}={each}" for each in dict.fromkeys(values)]


def public_argument(argument: str) -> str:
    """Return a word of a command as it may be stored: `NAME=***` for an override that may hold a secret."""
    if not re.match(r"\+*(engine|hardware|notify)\b[^=]*=", argument):
        return hide(argument)
    for key, text in map(_split, _choices(argument)):
        value = OverridesParser.create().parse_override(_as_hydra(key, text)).value()
        if public_setting(key, value) != value:
            return f"{argument.partition('=')[0]}={HIDDEN}"
    return argument


def newer_defaults(overrides: list[str], config_dir: Path | None, settings: Settings) -> list[str]:
    """What the same command would set otherwise in a new run folder, as overrides."""
    present = Defaults.of_this_release()
    if Defaults.of_folder(settings.run_dir) == present:
        return []
    kept = dict(_leaves(settings.public()))
    new = dict(_leaves(_compose(overrides, config_dir, present).public()))
    return [f"{name}={json.dumps(value)}" for name, value in new.items() if kept.get(name) != value]


def as_yaml(settings: Settings, package: str | None = None) -> str:
    """Without secrets. `package` is Hydra's word for a dotted part of the settings."""
    content: Any = settings.public()
    if package not in (None, "_global_"):
        for name in package.split("."):
            if not isinstance(content, dict) or name not in content:
                raise Refusal(f"There is no setting or section {package}.{_suggest(package, list(FIELDS))}")
            content = content[name]
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True).removesuffix("...\n")
    return f"# @package {package or '_global_'}\n{text}"


def _leaves(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _choose(pairs: list[tuple[str, str]], config_dir: Path | None) -> dict[str, Path]:
    """The file of each preset that the command names, by group."""
    if config_dir is not None and not config_dir.is_dir():
        raise Refusal(f"--config-dir {config_dir} is not a folder.", _CONFIG_DIR_FIX)
    names = dict(filter(_names_a_preset, pairs))
    if "model" not in names:
        raise Refusal(f"Choose a model with +model=NAME:\n{describe_presets('model', config_dir)}")
    files = {}
    for group in [group for group in GROUPS if group in names]:
        name = names[group]
        known = presets(group, config_dir)
        if "," in name and name not in known:
            raise Refusal(f"{group}={name} is several presets.", "To run with each, add --multirun.")
        if name not in known:
            fix = f"There are: {', '.join(known)}."
            if f"{group}.path" in FIELDS:
                fix += f" For a file, a folder or a hub id, write {group}.path={name}."
            if config_dir is None:
                fix += " For a preset of your own, add --config-dir DIR."
            raise Refusal(f"There is no {group} preset {name!r}.{_suggest(name, known)}", fix)
        if group in WHOLE_RUN and "@package" not in known[name].read_text():
            raise Refusal(f"{known[name]} must begin with the line `# @package _global_`, which Hydra reads.")
        files[group] = known[name]
    return files


def _names_a_preset(pair: tuple[str, str]) -> bool:
    """`data=gsm8k` does, and `data={path:x}` sets a value."""
    return pair[0] in GROUPS and not pair[1].startswith("{")


def _through_hydra(
    chosen: dict[str, str], pairs: list[tuple[str, str]], config_dir: Path | None, defaults: Defaults
) -> Any:
    arguments = [f"+{group}={name}" for group, name in chosen.items() if group != "hardware"]
    arguments.append(f"hardware={chosen.get('hardware', 'auto')}")
    arguments += [_as_hydra(*pair) for pair in pairs if not _names_a_preset(pair)]
    if config_dir is not None:
        arguments.append(f"hydra.searchpath=[{_quoted(f'file://{config_dir.absolute()}')}]")
    # A defaults list cannot read `${model}` from the command, since Hydra goes through it backwards.
    OmegaConf.register_new_resolver("chosen", lambda group: chosen[group], replace=True)
    try:
        with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as conf:
            for name, text in defaults.conf.items():
                if config_dir and name.startswith(_YIELDING) and (config_dir / name).exists():
                    continue
                Path(conf, name).parent.mkdir(parents=True, exist_ok=True)
                Path(conf, name).write_text(text)
            with initialize_config_dir(conf, version_base="1.3"):
                return OmegaConf.to_container(compose("config", arguments), resolve=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if any(key.startswith("notify") for key, _ in pairs) and re.search("notify|://", str(error)):
            raise Refusal(
                "notify.urls cannot be read, or names a variable that is not set.", _NOTIFY_FIX
            ) from None
        cause = f" {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise Refusal(f"The settings cannot be composed: {str(error).strip()}{cause}") from error


def _compose(overrides: list[str], config_dir: Path | None, defaults: Defaults) -> Settings:
    pairs = [_split(override) for override in overrides]
    files = _choose(pairs, config_dir)
    chosen = {group: file.stem for group, file in files.items()}
    content = _through_hydra(chosen, pairs, config_dir, defaults)
    if isinstance(content.get("model"), dict):
        content["model"]["name"] = chosen["model"]
    try:
        settings = Settings.model_validate(defaults.beneath(content))
    except ValidationError as error:
        problems = list(dict.fromkeys(_explain(each) for each in error.errors()))
        if config_dir is not None:
            sources = " and ".join(map(str, files.values()))
            problems.append(f"These settings come from the command and from {sources}.")
        raise Refusal("\n".join(problems)) from error
    settings = settings.chosen_with(chosen, [pair[0] for pair in pairs if not _names_a_preset(pair)])
    baseline = settings.evaluate.baseline
    optional = baseline == settings.model.public_draft and "evaluate.baseline" not in dict(pairs)
    evaluate = settings.evaluate.with_baseline(baseline, optional)
    return settings.model_copy(update={"evaluate": evaluate})


def _split(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if "://" in key:
        raise Refusal("An address stands alone in the command.", "Put a list that has spaces in quotes.")
    if not equals or not key.lstrip("+") or key.startswith(("-", "~")):
        raise Refusal(
            f"{override!r} is not a setting.", "Write NAME=VALUE, such as train.lr=1e-4; see --help."
        )
    return key.lstrip("+"), value


def _as_hydra(key: str, value: str) -> str:
    """Any key passes, since the schema judges it; a path with spaces or commas needs no second quoting."""
    try:
        plain = not OverridesParser.create().parse_override(f"++{key}={value}").is_sweep_override()
    except HydraException:
        if key == "notify.urls":  # Hydra takes no `?a=b` in a list, and Apprise splits addresses itself
            return f"++{key}={_quoted(value.strip('[]'))}"
        plain = value.startswith(("[", "{"))  # a broken list is an error, not a path
    return f"++{key}={value if plain else _quoted(value)}"


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _suggest(wrong: str, right: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(wrong, right, n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def _explain(error: ErrorDetails) -> str:
    name = ".".join(str(part) for part in error["loc"] if part != "[key]")
    value = error["input"]
    if error["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            key, value = next(iter(value.items()))
            name += f".{key}"
        namesakes = [each for each in FIELDS if each.split(".")[-1] == name.split(".")[-1]]
        hint = _suggest(name, namesakes, cutoff=0) or _suggest(name, FIELDS)
        return f"There is no setting {name}.{hint or ' --help lists the common ones, and --cfg job all.'}"
    if error["type"] == "missing":
        return f"{name} is not set. Add {name}=… to the command."
    problem = error["msg"].removeprefix("Value error, ")
    if "[key]" in error["loc"]:
        return f"There is no setting {name}.{_suggest(str(value), [*STAGES, 'stall'])}"
    if name.startswith("notify"):  # its value is a secret
        return f"{name}: {problem[0].lower()}{problem[1:]}. {_NOTIFY_FIX}"
    if error["type"] == "model_type":
        inner = next((each for each in FIELDS if each.startswith(f"{name}.")), None)
        fix = f"Name one of them, such as {inner}." if inner else f"Write it like {{path:{value}}}."
        return f"{name}={value} is one value, but {name} holds several settings. {fix}"
    if error["type"] == "list_type":
        return f"{name}={value} must be a list. Write '{name}=[{value}]'."
    if isinstance(value, dict):
        return f"{name}: {problem}."
    if "," in str(value) and error["type"].endswith(("_parsing", "literal_error")):
        return f"{name}={value} is several values. To train with each of them, add --multirun."
    return f"{name}={value}: {problem[0].lower()}{problem[1:]}."
