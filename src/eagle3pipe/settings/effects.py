"""Which settings decide which stored result, read from the marks on the settings' fields."""

from collections.abc import Collection, Iterator
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from eagle3pipe.settings import Settings
from eagle3pipe.settings.fields import RESOLVED, Affects, Neutral, Section


def section_of(annotation: Any) -> type[BaseModel] | None:
    """Return the section that a field holds, directly or in a list."""
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
    return None


def _fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := section_of(field.annotation):
            yield from _fields(inner, f"{prefix}{name}.")


# Every section and setting by its dotted name. Those of a mix's entries are named like `data.mix.path`.
FIELDS = dict(_fields(Settings))
NEUTRAL = {
    name: mark.value for name, field in FIELDS.items() for mark in field.metadata if isinstance(mark, Neutral)
}


def settings_affecting(effects: Collection[Affects]) -> list[str]:
    """Return the dotted names of the settings that have any of these effects. A mix counts as one."""
    return [
        name
        for name, field in FIELDS.items()
        if name.count(".") == 1 and any(effect in field.metadata for effect in effects)
    ]


def id_inputs(section: Section, prefix: str, effect: Affects) -> dict[str, Any]:
    """Return the values that a section puts into an id. `prefix` is its place, such as `data.mix.0`."""
    values = section.model_dump(mode="json")
    inputs = {}
    for name, field in type(section).model_fields.items():
        marks = field.metadata
        if effect in marks and RESOLVED not in marks and Neutral(values[name]) not in marks:
            inputs[f"{prefix}.{name}"] = values[name]
    return inputs
