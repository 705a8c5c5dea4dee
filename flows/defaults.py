"""`defaults.json`: the defaults and presets that a run folder began with, and that it keeps.

A release may then improve either for new folders, and the same command still resumes an old one.
"""

from __future__ import annotations

import copy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from eagle3pipe.settings.effects import FIELDS, NEUTRAL
from eagle3pipe.settings.fields import Section
from eagle3pipe.settings.public import public_setting
from eagle3pipe.store.migrate import WITHDRAWN_DEFAULTS, unrecorded_defaults
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.system.redaction import hide
from flows.presets import CONF


@dataclass(frozen=True)
class Defaults:
    settings: dict[str, Any]  # of the schema, by dotted name
    conf: dict[str, str]  # Hydra's files, by their path in conf/

    @staticmethod
    def of_this_release() -> Defaults:
        conf = {str(path.relative_to(CONF)): path.read_text() for path in sorted(CONF.rglob("*.yaml"))}
        settings = {
            name: field.get_default(call_default_factory=True)
            for name, field in FIELDS.items()
            if name.count(".") < 2 and not field.is_required() and not isinstance(field.default, Section)
        }
        return Defaults(settings, conf)

    @staticmethod
    def of_folder(run_dir: Path) -> Defaults:
        """With this release's for whatever is newer than the folder, at its neutral value if it has one."""
        present = Defaults.of_this_release()
        if not any(run_dir.glob("samples/*/summary.json")):  # not begun, so a preset may still be mended
            return present
        stored = read_if_whole(run_dir / "defaults.json") or unrecorded_defaults(run_dir)
        if stored is None:
            return present
        kept = Defaults(**stored)
        settings = present.settings | NEUTRAL | kept.settings
        settings |= {name: present.settings[name] for name in WITHDRAWN_DEFAULTS}
        return Defaults({name: settings[name] for name in present.settings}, present.conf | kept.conf)

    def beneath(self, content: dict[str, Any]) -> dict[str, Any]:
        """Composed settings, with these defaults for whatever they leave out."""
        content = copy.deepcopy(content)
        for name, value in self.settings.items():
            section, _, key = name.rpartition(".")
            holder = content.setdefault(section, {}) if section else content
            if isinstance(holder, dict):  # else the schema will refuse it
                holder.setdefault(key, value)
        return content


def keep_defaults(run_dir: Path) -> None:
    """Before the folder's first settings.json is written."""
    path = run_dir / "defaults.json"
    defaults = asdict(Defaults.of_folder(run_dir))
    defaults["conf"] = {
        name: text for name, text in defaults["conf"].items() if not _may_hold_a_secret(name, text)
    }
    if read_if_whole(path) != defaults:
        write_json(path, defaults)


def _may_hold_a_secret(path: str, preset: str) -> bool:
    content = yaml.safe_load(preset) or {}
    section = "hardware" if path.startswith("hardware/") else ""
    return hide(preset) != preset or public_setting(section, content) != content
