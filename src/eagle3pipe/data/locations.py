"""What a data path names: files, a folder that `datasets` wrote or can load, or a hub dataset."""

import bz2
import glob
import gzip
import json
import lzma
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import zstandard

from eagle3pipe.data.sglang_logs import SGLANG_LINE
from eagle3pipe.settings.data import Source
from eagle3pipe.store.recordings import RECORDING_SUFFIX
from eagle3pipe.system.errors import Refusal

BUNDLED = Path(__file__).with_name("prompts.jsonl")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DATA_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow", RECORDING_SUFFIX)
UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


class NotFound(Refusal):
    """Nothing is there, as on a machine to which only the run folder was copied."""


@dataclass(frozen=True)
class Origin:
    # files: each is read by itself. saved: the parts of one table from `save_to_disk`.
    # repository: a hub dataset or a local copy of one, where `datasets` finds configuration and split.
    kind: Literal["files", "saved", "repository"]
    files: list[Path]  # all that decide the content; none for the hub


def suffix_of(path: Path) -> str:
    """The one that names the format: `.jsonl` for `chat.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def decompressed(raw: IO[bytes], path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".zst", ".zstd"):
        openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
        return openers[suffix](raw) if suffix in openers else raw
    if suffix_of(path) == RECORDING_SUFFIX:  # it has no end while it grows, or after a kill
        return zstandard.ZstdDecompressor().stream_reader(raw)
    import pyarrow

    return pyarrow.CompressedInputStream(raw, "zstd")  # unlike zstandard, it notices a cut-off file


def choose_split(names: list[str], source: Source, setting: str) -> str:
    usual = ("test", "validation") if setting == "evaluate.path" else ("train",)
    wanted = [source.split] if source.split else [*usual, *(names if len(names) == 1 else [])]
    for name in wanted:
        if name in names:
            return name
    fix = f"Choose one with {setting.partition('.')[0]}.split."
    raise Refusal(f"{setting}={source.path} has no split {wanted[0]}, only {', '.join(names)}.", fix)


def locate(source: Source, setting: str) -> Origin:
    if source.path is None:
        return Origin("files", [BUNDLED])
    try:
        return _locate(source, source.path, setting)
    except OSError as error:
        raise Refusal(f"Cannot read {setting}={source.path}: {error.strerror}.", "Check the path.") from error


def _locate(source: Source, name: str, setting: str) -> Origin:
    if not name.strip():
        raise Refusal(f"{setting} is empty.", "Give a file, a folder, a glob or a hub dataset.")
    path = Path(name).expanduser()
    if path.is_file():
        return Origin("files", [path])
    if path.is_dir():
        return _in_folder(path, source, setting)
    if path.exists():
        raise Refusal(
            f"{setting}={name} is a pipe or a device, which cannot be read twice.", "Save it as a file."
        )
    if re.search(r"[*?\[]", name):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        found = {file for match in matches for file in (_data_files(match) if match.is_dir() else [match])}
        data = [file for file in found if _is_data(file)]
        if found:
            return Origin("files", sorted(data or found, key=_natural_order))
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and suffix_of(path) not in (*_DATA_SUFFIXES, ".txt"):
        return Origin("repository", [])
    raise NotFound(
        f"{setting}={name} matches no file or folder (relative paths start in {Path.cwd()}), "
        "and is not a hub dataset's OWNER/NAME.",
        "Check the path.",
    )


def _in_folder(folder: Path, source: Source, setting: str) -> Origin:
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            folder /= choose_split(splits, source, setting)
        if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            parts = json.loads((folder / "state.json").read_bytes())["_data_files"]
            return Origin("saved", [folder / part["filename"] for part in parts])
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(
            f"{folder} is a damaged `save_to_disk` folder ({error!r}).", "Save it again."
        ) from error
    files = _data_files(folder)
    if not files:
        raise NotFound(f"{setting}={folder} holds no {', '.join(_DATA_SUFFIXES)} file.", "Check the path.")
    if source.config or source.split:
        return Origin("repository", [*files, *folder.glob("README.md")])
    return Origin("files", files)


def _is_data(file: Path) -> bool:
    if suffix_of(file) in _DATA_SUFFIXES:
        return file.name not in _NOT_DATA
    return ".log" in file.suffixes and file.is_file() and _is_sglang_log(file)


def _is_sglang_log(file: Path) -> bool:
    """Other programs' logs have such names too, so its first line decides."""
    with suppress(*UNREADABLE), file.open("rb") as raw:
        head = decompressed(raw, file).read(512)
        return bool(SGLANG_LINE.match(head.decode(json.detect_encoding(head), "ignore").lstrip()))
    return False


def _data_files(folder: Path) -> list[Path]:
    """Run folders and hidden files are left out."""
    runs = [marker.parents[1] for marker in folder.rglob("target/pins.json")]
    files = [
        file
        for file in folder.rglob("*")
        if _is_data(file)
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not any(run in file.parents for run in runs if run != folder)
    ]
    return sorted(files, key=_natural_order)


def _natural_order(path: Path) -> list[int | str]:
    """part10 comes after part9, so that a new part is appended."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", str(path)))]
