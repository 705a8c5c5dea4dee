"""What a data path names: files, a folder that `datasets` wrote or can load, or a hub dataset."""

import glob
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from eagle3pipe.data.readers.files import BUNDLED, DATA_SUFFIXES, is_data_file, split_rotation, suffix_of
from eagle3pipe.settings.data import Source
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import hub_errors

# The settings that name a source.
DATA_PATH, GENERAL_PATH, EVALUATE_PATH = "data.path", "data.general_path", "evaluate.path"


class NotFound(Refusal):
    """Nothing is there, as on a machine to which only the run folder was copied."""


@dataclass(frozen=True)
class Location:
    # files: each is read by itself. saved: the parts of one table from `save_to_disk`.
    # repository: a hub dataset or a local copy of one, where `datasets` finds configuration and split.
    kind: Literal["files", "saved", "repository"]
    files: list[Path]  # all that decide the content; none for the hub
    commit: str | None = None  # on the hub; by default the latest
    names: dict[Path, str] = field(default_factory=dict)  # of the originals, if the files are copies
    passed_over: list[Path] = field(default_factory=list)  # files beside them that may have been meant too


def latest_commit(name: str, setting: str) -> str:
    import huggingface_hub

    with hub_errors(
        f"{setting}={name} is not a local file or folder, and the hub did not give it",
        f"Check the name and the network, run `hf auth login` if it is gated, or set {setting} to a file.",
    ):
        return str(huggingface_hub.dataset_info(name, timeout=20).sha)


def choose_split(names: list[str], source: Source, setting: str) -> str:
    if len(names) == 1 and not source.split:
        return names[0]
    usual = ["test", "validation"] if setting == EVALUATE_PATH else ["train"]
    wanted = [source.split] if source.split else usual
    for name in wanted:
        if name in names:
            return name
    fix = f"Choose one with {setting.partition('.')[0]}.split."
    raise Refusal(f"{setting}={source.path} has no split {wanted[0]}, only {', '.join(names)}.", fix)


def locate(source: Source, setting: str) -> Location:
    if source.path is None:
        return Location("files", [BUNDLED])
    try:
        return _locate(source, source.path, setting)
    except OSError as error:
        raise Refusal(f"Cannot read {setting}={source.path}: {error.strerror}.", "Check the path.") from error


def _locate(source: Source, name: str, setting: str) -> Location:
    if not name.strip():
        raise Refusal(f"{setting} is empty.", "Give a file, a folder, a glob or a hub dataset.")
    path = Path(name).expanduser()
    if path.is_file():
        beside = path.parent.glob(f"{glob.escape(path.name)}?*")
        return Location("files", [path], passed_over=sorted(filter(is_data_file, beside)))
    if path.is_dir():
        return _in_folder(path, source, setting)
    if path.exists():
        finding = f"{setting}={name} is a pipe or a device, which cannot be read twice."
        raise Refusal(finding, "Save it as a file.")
    if re.search(r"[*?\[]", name):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        found = {file for match in matches for file in (_files_in(match) if match.is_dir() else [match])}
        location = _data_among(found)
        if location.files:
            return location
        if named := found.intersection(matches):  # whatever they are called
            return Location("files", sorted(named, key=_natural_order))
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and suffix_of(path) not in (*DATA_SUFFIXES, ".txt"):
        return Location("repository", [])
    raise NotFound(
        f"{setting}={name} matches no file or folder (relative paths start in {Path.cwd()}), "
        "and is not a hub dataset's OWNER/NAME.",
        "Check the path.",
    )


def _in_folder(folder: Path, source: Source, setting: str) -> Location:
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            folder /= choose_split(splits, source, setting)
        if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            parts = json.loads((folder / "state.json").read_bytes())["_data_files"]
            return Location("saved", [folder / part["filename"] for part in parts])
    except (ValueError, KeyError, TypeError) as error:
        finding = f"{folder} is a damaged `save_to_disk` folder ({error!r})."
        raise Refusal(finding, "Save it again.") from error
    location = _data_among(_files_in(folder))
    if not location.files:
        raise NotFound(f"{setting}={folder} holds no {', '.join(DATA_SUFFIXES)} file.", "Check the path.")
    if source.config or source.split:
        return Location("repository", [*location.files, *folder.glob("README.md")])
    return location


def _files_in(folder: Path) -> set[Path]:
    """Run folders and hidden files are left out."""
    runs = [marker.parents[1] for marker in folder.rglob("target/pins.json")]
    return {
        file
        for file in folder.rglob("*")
        if not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not any(run in file.parents for run in runs if run != folder)
    }


def _data_among(files: set[Path]) -> Location:
    data = set(filter(is_data_file, files))
    return Location("files", sorted(data, key=_natural_order), passed_over=sorted(files - data))


def _natural_order(path: Path) -> tuple[list[int | str], int, str]:
    """Older files first: part9 before part10, and log.2 or log-20270101 before log.1 and log."""
    original, rotation = split_rotation(path)
    pieces = re.split(r"(\d+)", str(original))
    name = [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
    is_date = len(rotation) >= len("YYMMDD")
    generation = 10**6 if is_date else int(rotation or 0)
    return name, -generation, str(path)
