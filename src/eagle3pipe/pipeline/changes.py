"""What the user changed between two commands, in the user's own terms.

Stored settings are complete: they also hold what a recipe or a starting draft filled in. Those are traced
back to the choice that caused them, so that no message names a setting that the user never touched.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from eagle3pipe.settings import Settings
from eagle3pipe.settings.inputs import (
    ANSWERS,
    GENERAL,
    NEUTRAL,
    PROMPTS,
    READING,
    SAMPLES,
    SHAPE,
    STEPS,
    TOKENIZING,
)

Values = dict[str, Any]  # settings by dotted name
Changes = dict[str, tuple[Any, Any]]  # by dotted name, the old value and the new

FINETUNE, INIT_FROM, RECIPE = "train.finetune", "train.init_from", "+recipe=finetune"
PUBLIC = "model.public_draft"
SET_BY_RECIPE = {  # in conf/recipe/, for any model
    FINETUNE,
    "model.layer_ids",
    "data.max_length",
    "data.general_share",
    "train.optimizer",
    "train.ttt_steps",
    "train.batch_tokens",
    "evaluate.baseline",
}


def _dotted(section: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names)


# The settings that decide each kind of result.
OF_TARGET = _dotted("model", "path", "revision")
OF_SAMPLES = (
    *_dotted("model", *TOKENIZING),
    *_dotted("data", "path", "mix", *SAMPLES, *GENERAL, "general_path"),
    *_dotted("data", *(name for name in READING if name != "weight")),  # only a mix has weights
)
OF_PROMPTS = _dotted("evaluate", "path", *PROMPTS)
OF_STATES = (*_dotted("data", *ANSWERS, "responses"), "model.layer_ids")
OF_WEIGHTS = (*_dotted("train", *STEPS, "init_from"), *_dotted("draft", *SHAPE))
CAUSES = (FINETUNE, INIT_FROM, PUBLIC, "data.general_share")  # that `changed_by_user` reads


def values_of(settings: Mapping[str, Any], names: Iterable[str]) -> Values:
    """From settings as they are stored. An older release lacks some, and behaved as their neutral values."""
    values = {}
    for name in names:
        section, key = name.split(".")
        schema: Any = Settings.model_fields[section].annotation
        values[name] = settings.get(section, {}).get(key, NEUTRAL.get(name, schema.model_fields[key].default))
    return values


def changed_by_user(then: Values, now: Values, names: Iterable[str]) -> Changes:
    """The choices that made these settings differ. One that either side lacks is not compared."""
    changes = Changes()
    for name in names:
        if name in then and name in now and (cause := _cause(name, then, now)):
            changes |= _differences(cause, then.get(cause), now.get(cause))
    return changes


def _cause(name: str, then: Values, now: Values) -> str | None:
    def differs(setting: str) -> bool:
        return bool(_differences(setting, then.get(setting), now.get(setting)))

    if not differs(name):
        return None
    if differs(FINETUNE):
        plain, tuned = (then, now) if now.get(FINETUNE) else (now, then)
        public = not plain.get(INIT_FROM) and tuned.get(INIT_FROM) == tuned.get(PUBLIC)
        if name in SET_BY_RECIPE or (name == INIT_FROM and public):
            return FINETUNE
    if name == "data.general_path" and not (then.get("data.general_share") and now.get("data.general_share")):
        return None  # one side does not read it
    follows_start = name == "model.layer_ids" or all(
        each[name] == each.get(INIT_FROM) for each in (then, now)
    )
    if not (follows_start and differs(INIT_FROM)):
        return name
    if INIT_FROM not in then or INIT_FROM not in now:
        return None  # `evaluate` has no start, so nobody changed it
    is_public = all(each[INIT_FROM] == each.get(PUBLIC) for each in (then, now))
    return PUBLIC if is_public else INIT_FROM


def _differences(name: str, old: Any, new: Any) -> Changes:
    """In a mix with as many entries as before, only the fields that differ."""
    if name != "data.mix" or len(old or []) != len(new or []):
        return {name: (old, new)} if old != new else {}
    return {
        f"{name}.{index}.{key}": (before.get(key), after.get(key))
        for index, (before, after) in enumerate(zip(old or [], new or [], strict=True))
        for key in before | after
        if before.get(key) != after.get(key)
    }


def changed_files(
    then: Mapping[str, Any], now: Mapping[str, Any], values: Values, changes: Changes
) -> list[str]:
    """The paths that stayed while their contents changed. `then` and `now` are the inputs of an id."""
    paths = []
    for key in now:
        name = key.removesuffix(" contents")
        if name == key or None in (then.get(key), now[key]) or then[key] == now[key]:
            continue
        in_mix = name.startswith("data.mix.")
        if not changes.keys() & {name, {"model.path": "model.revision"}.get(name), in_mix and "data.mix"}:
            path = values["data.mix"][int(name.split(".")[2])]["path"] if in_mix else values[name]
            paths.append(path or "the bundled prompts")
    return list(dict.fromkeys(paths))


def describe_changes(changes: Changes, files: Iterable[str] = ()) -> list[str]:
    """A clause for each."""
    return [
        f"{RECIPE} was {'added' if new else 'left out'}"
        if name == FINETUNE
        else f"{name} changed from {typed(old)} to {typed(new)}"
        for name, (old, new) in changes.items()
    ] + [f"the contents of {path} changed" for path in files]


def as_override(name: str, value: Any) -> str:
    return RECIPE if name == FINETUNE and value else f"{name}={typed(value)}"


def typed(value: Any) -> str:
    """As it is typed in a command, without the fields of a mix's entry that are not set."""
    if isinstance(value, dict):
        given = {name: each for name, each in value.items() if each not in (None, {})}
        return "{" + ",".join(f"{name}:{typed(each)}" for name, each in given.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(typed, value)) + "]"
    return value if isinstance(value, str) else json.dumps(value)
