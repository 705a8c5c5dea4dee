"""Write the tables of docs/settings.md from the schema: .venv/bin/python -m scripts.tools.settings_page"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from eagle3pipe.settings import Settings
from flows.config import load_settings

PAGE = Path(__file__).parents[2] / "docs/settings.md"
MARKER = "<!-- From here on, written by scripts/tools/settings_page.py. -->"


def _row(name: str, field: FieldInfo, value: Any) -> str:
    assert field.description, f"{name} has no line of help"
    meaning = " ".join(field.description.split()).replace("Experimental.", "*Experimental.*")
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if any(f"`{choice}`" not in meaning for choice in choices):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if isinstance(value, dict):
        value = ", ".join(f"{key}: {each:g}" for key, each in value.items() if each is not None)
    shown = value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
    default = "required" if field.is_required() else "" if value in (None, "", []) else f"`{shown}`"
    return f"| `{name}` | {default} | {meaning} |"


def _table(title: str, section: BaseModel, prefix: str) -> Iterator[str]:
    yield f"\n## {title}\n\n| setting | default | meaning |\n| --- | --- | --- |"
    for name, field in type(section).model_fields.items():
        if not isinstance(value := getattr(section, name), BaseModel):
            yield _row(prefix + name, field, value)


def page() -> str:
    defaults = load_settings(["+model=custom", "model.path=required"])
    lines = [PAGE.read_text().partition(MARKER)[0] + MARKER, *_table("The whole run", defaults, "")]
    for name in Settings.model_fields:
        if isinstance(section := getattr(defaults, name), BaseModel):
            lines += _table(name, section, f"{name}.")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
