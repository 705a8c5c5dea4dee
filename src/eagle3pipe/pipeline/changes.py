"""What the user changed between two commands, in the user's own terms."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from eagle3pipe.settings.effects import NEUTRAL, settings_affecting
from eagle3pipe.settings.fields import Affects
from eagle3pipe.store.manifest import Command
from eagle3pipe.store.migrate import WITHDRAWN_DEFAULTS
from eagle3pipe.store.record import StageRecord

# All that decides a store of training shards, and all else that decides a training.
OF_SHARDS = (Affects.TARGET, Affects.ANSWERS, Affects.STATES)
OF_SAMPLES = (Affects.TARGET, Affects.ROWS, Affects.SAMPLES, Affects.GENERAL_SAMPLES)
OF_DRAFT = (*OF_SHARDS, *OF_SAMPLES, Affects.WEIGHTS)

_WHOLE_RUN = ("model", "recipe")  # presets of these groups may set anything, and others their own section
_SOMETIMES_READ = ("model.public_draft", "data.general_path")  # they matter if both commands read them
# The inputs of an id that are an earlier stage's results.
_EARLIER_RESULTS = {
    "the training samples": "the training samples changed",
    "the evaluation prompts": "the evaluation samples changed",
    "the shards": "the extracted states changed",
    "the training": "the trained weights changed",
    "the drafts to measure": "the evaluation prompts must be new to other drafts",
    "the draft": "there is another draft to measure",
}


@dataclass(frozen=True)
class Changes:
    presets: dict[str, tuple[str | None, str | None]]  # the old and the new one, by group
    settings: dict[str, tuple[Any, Any]]  # the old and the new value, by dotted name
    files: list[str]  # paths that stayed while their contents changed

    def __bool__(self) -> bool:
        return bool(self.presets or self.settings or self.files)

    def clauses(self) -> list[str]:
        clauses = []
        for group, (old, new) in self.presets.items():
            if old and new:
                clauses.append(f"{_preset(group, old)} became {_preset(group, new)}")
            elif new:
                clauses.append(f"{_preset(group, new)} was added")
            elif old:
                clauses.append(f"{_preset(group, old)} was left out")
        clauses += [_changed(name, old, new) for name, (old, new) in self.settings.items()]
        return clauses + [f"the contents of {path} changed" for path in self.files]

    def new_overrides(self) -> dict[str, str]:
        """Return what to type for the new values, by preset group or setting."""
        presets = {group: _preset(group, new) for group, (_, new) in self.presets.items() if new}
        return presets | {name: f"{name}={as_typed(new)}" for name, (_, new) in self.settings.items()}

    def way_back(self) -> str:
        restore = "".join(f"restore {path}, " for path in self.files)
        # The new command may also override what its preset sets, which is not listed.
        command = "the earlier command" if self.presets else "the command"
        added = [_preset(group, new) for group, (old, new) in self.presets.items() if new and not old]
        earlier = [_preset(group, old) for group, (old, _) in self.presets.items() if old]
        earlier += [f"{name}={as_typed(old)}" for name, (old, _) in self.settings.items()]
        how = [f" {word} {' '.join(each)}" for word, each in (("without", added), ("with", earlier)) if each]
        return f"{restore}and repeat {command}{' and'.join(how)}"


def diff(then: Command, now: Command, effects: Collection[Affects]) -> Changes:
    """Return the changes that have any of these effects. A preset stands for the settings that it changed."""
    names = settings_affecting(effects)
    old, new = _values(then), _values(now)
    settings: dict[str, tuple[Any, Any]] = {}
    for setting in names:
        if setting in old and setting in new:
            settings |= dict(_differences(setting, old[setting], new[setting]))

    for name in _SOMETIMES_READ:
        if name not in then.contents or name not in now.contents:
            settings.pop(name, None)

    files = []
    for name, digest in then.contents.items():
        setting = ".".join(name.split(".")[:2])
        if setting not in names or name not in now.contents:
            continue
        if digest == now.contents[name]:  # only its path may have changed, which costs nothing
            settings.pop(name, None)
        elif settings.keys().isdisjoint({name, setting, name.replace("model.path", "model.revision")}):
            files.append(_path(name, new))

    presets = {}
    for name in [name for name in settings if not _is_overridden(name, then.overrides + now.overrides)]:
        for group in (*_WHOLE_RUN, name.partition(".")[0]):
            if then.presets.get(group) != now.presets.get(group):
                presets[group] = then.presets.get(group), now.presets.get(group)
                settings.pop(name, None)
    return Changes(presets, settings, list(dict.fromkeys(files)))


def reasons_to_rerun(then: StageRecord, now: StageRecord, effects: Collection[Affects]) -> list[str]:
    """Return a clause for each reason why a stage's last result does not serve."""
    differing = [
        name for name, value in now.inputs.items() if _differ(name, then.inputs.get(name, value), value)
    ]
    reasons = diff(then.command, now.command, effects).clauses() if then.command and now.command else []
    if not reasons:  # a named draft decided them, or the last command is not known
        own = [name for name in differing if name not in _EARLIER_RESULTS]
        reasons = [_changed(name, then.inputs[name], now.inputs[name]) for name in own]
    return reasons + [_EARLIER_RESULTS[name] for name in differing if name in _EARLIER_RESULTS]


def _differ(name: str, old: Any, new: Any) -> bool:
    """A default that an upgrade has withdrawn is no change of the user's."""
    is_upgrade = None in (old, new) and WITHDRAWN_DEFAULTS.get(name, ()) in (old, new)
    return old != new and not is_upgrade


def _values(command: Command) -> dict[str, Any]:
    values = dict(NEUTRAL)
    for section, content in command.settings.items():
        if isinstance(content, dict):
            values |= {f"{section}.{key}": value for key, value in content.items()}
    return values


def _differences(name: str, old: Any, new: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """In a mix with as many entries as before, only the fields that differ are named."""
    if name == "data.mix" and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            for key in before | after:
                yield from _differences(f"{name}.{index}.{key}", before.get(key), after.get(key))
    elif _differ(name, old, new):
        yield name, (old, new)


def _is_overridden(name: str, overrides: list[str]) -> bool:
    """Whether an override gave the setting, a part of it, or its whole section."""
    return any(f"{name}.".startswith(f"{each}.") or each.startswith(f"{name}.") for each in overrides)


def _path(name: str, values: dict[str, Any]) -> str:
    if name.startswith("data.mix."):
        return str(values["data.mix"][int(name.split(".")[2])]["path"])
    return values[name] or "the bundled prompts"


def _preset(group: str, name: str) -> str:
    return f"+{group}={name}" if group in _WHOLE_RUN else f"{group}={name}"


def _changed(name: str, old: Any, new: Any) -> str:
    return f"{name} changed from {as_typed(old)} to {as_typed(new)}"


def as_typed(value: Any) -> str:
    """Return a value as it is typed in a command, without the fields of a mix's entry that are not set."""
    if isinstance(value, dict):
        given = {name: each for name, each in value.items() if each not in (None, {})}
        return "{" + ",".join(f"{name}:{as_typed(each)}" for name, each in given.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_typed, value)) + "]"
    return value if isinstance(value, str) else json.dumps(value)
