"""`manifests/<kind>/<id>.json`: the command that made a result, and the results that it was made from."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from eagle3pipe.system.files import read_if_whole, write_json


@dataclass(frozen=True)
class Command:
    """What the user asked for."""

    settings: dict[str, Any]  # without secrets, and before the named drafts have filled any in
    overrides: list[str]  # the settings and sections that the user gave, by dotted name
    presets: dict[str, str] = field(default_factory=dict)  # by group
    contents: dict[str, str] = field(default_factory=dict)  # a digest for each setting that is a path


def contents_in(inputs: dict[str, Any]) -> dict[str, str]:
    """Return the digests among the inputs of an id, for `Command.contents`."""
    digests = {name: value for name, value in inputs.items() if name.endswith(" contents") and value}
    return {name.removesuffix(" contents"): digest for name, digest in digests.items()}


def data_digests(inputs: dict[str, Any]) -> list[str]:
    """Return the digests of the data's own files, among the inputs of its samples."""
    contents = contents_in(inputs)
    return [digest for name, digest in contents.items() if name.startswith(("data.path", "data.mix."))]


@dataclass(frozen=True)
class Manifest:
    command: Command
    parents: list[str]  # by `result_name`


def result_name(result: Path) -> str:
    """Return its path within the run folder, such as `shards/0123456789abcdef`."""
    return f"{result.parent.name}/{result.name}"


def manifest_path(result: Path) -> Path:
    return result.parents[1] / "manifests" / f"{result_name(result)}.json"


def read_manifest(result: Path) -> Manifest | None:
    stored = read_if_whole(manifest_path(result))
    return Manifest(Command(**stored["command"]), stored["parents"]) if stored else None


def write_manifest(result: Path, manifest: Manifest) -> None:
    """Earlier parents stay, since a store of shards grows by one set of samples after another."""
    earlier = read_manifest(result)
    parents = {*manifest.parents, *(earlier.parents if earlier else [])}
    manifest = Manifest(manifest.command, sorted(parents))
    if manifest != earlier:
        write_json(manifest_path(result), asdict(manifest))
