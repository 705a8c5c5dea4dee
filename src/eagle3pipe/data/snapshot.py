"""The user's data as a command sees it: one version of each source, however its files grow and rotate.

A source is pinned to its digest when a command first asks for it, and its files are copied before they are
read. The next command looks at the files afresh, unless an unfinished run holds their pins.
"""

import hashlib
import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from eagle3pipe.data.readers.locations import Location, NotFound, latest_commit, locate
from eagle3pipe.settings.data import Source
from eagle3pipe.store.migrate import unrecorded_holds
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import atomic, discard, fingerprint, read_if_whole, write_json
from eagle3pipe.system.units import counted, short_list

log = logging.getLogger(__name__)

NamedSource = tuple[Source, str]  # with the setting that names it


def _key(source: Source, setting: str) -> str:
    return f"{setting}={source.path} {source.split}"


class Snapshot:
    """Its state is in `samples/sources.json`, and its copies are in `snapshot/`."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._path = run_dir / "samples" / "sources.json"

    def _read(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "files": {},  # the digest of each file, with the size and times at which it was hashed
            "sources": {},  # the latest digest of each local source, by key
            "commits": {},  # of each hub dataset
            "pinned": {},  # by key, the names that the copied files had
        }
        state |= read_if_whole(self._path) or {}
        if "held" not in state:  # the keys that an unfinished `train` and `evaluate` hold
            has_run = (self._run_dir / "run.json").exists()
            state["held"] = unrecorded_holds(RunRecord.load(self._run_dir), state) if has_run else {}
        return state

    def _copies(self, key: str) -> Path:
        return self._run_dir / "snapshot" / fingerprint(key)

    @property
    def hub_datasets(self) -> list[str]:
        return list(self._read()["commits"])

    @property
    def held_digests(self) -> set[str]:
        state = self._read()
        return {state["sources"][key] for keys in state["held"].values() for key in keys}

    @property
    def spare_copies(self) -> set[Path]:
        """The folders of copies that no unfinished run holds."""
        held = {self._copies(key) for keys in self._read()["held"].values() for key in keys}
        return set(self._run_dir.glob("snapshot/*")) - held

    def digest(self, source: Source, setting: str) -> str:
        """Return a digest of the source's files, or its commit on the hub."""
        state, key = self._read(), _key(source, setting)
        if key in state["pinned"]:
            return str(state["sources"][key])
        try:
            files = locate(source, setting).files
        except NotFound:
            if key not in state["sources"]:
                raise
            files = []
        if files:
            state["sources"][key] = _digest_of_all(files, state["files"])
        elif key in state["sources"]:
            log.warning("%s is not on this machine; using what the run folder keeps of it.", source.path)
        else:
            return f"{source.path}@{self._commit(source, setting)}"
        state["pinned"][key] = []
        write_json(self._path, state)
        return str(state["sources"][key])

    def is_behind(self, source: Source, setting: str) -> bool:
        """Whether it is pinned, and its files have changed since."""
        state, key = self._read(), _key(source, setting)
        with suppress(Refusal):
            if key in state["pinned"] and (files := locate(source, setting).files):
                return bool(self.digest_of_files(files) != state["sources"][key])
        return False

    def digest_of_files(self, files: list[Path]) -> str:
        """Return what `digest` would give for a source of these files, as they are now."""
        return _digest_of_all(files, self._read()["files"])

    def _commit(self, source: Source, setting: str) -> str:
        state, name = self._read(), str(source.path)
        if name not in state["commits"]:
            state["commits"][name] = latest_commit(name, setting)
            write_json(self._path, state)
        return str(state["commits"][name])

    def locate(self, source: Source, setting: str) -> Location:
        """Return the copies of the source's files, or else the source itself."""
        key = _key(source, setting)
        names = self._read()["pinned"].get(key, [])
        copies = {_copy_path(self._copies(key), index, name): name for index, name in enumerate(names)}
        if copies and all(copy.exists() for copy in copies):
            return Location("files", list(copies), names=copies)
        return locate(source, setting)

    def take(self, source: Source, setting: str) -> Location:
        """Return where to read the source, after copying its files if that is yet to be done.

        Its digest is then that of the copies. Datasets that `datasets` reads are not written to, and stay.
        """
        location = self.locate(source, setting)
        if not location.files:
            return Location(location.kind, [], commit=self._commit(source, setting))
        if location.names or location.kind != "files" or source.path is None:
            return location
        _warn_of_other_files(location.passed_over, f"{setting}={source.path}")
        state, key = self._read(), _key(source, setting)
        names: list[str] = []
        digests = []
        with atomic(self._copies(key)) as folder:
            folder.mkdir()
            for file in location.files:
                copy = _copy_path(folder, len(names), str(file))
                try:
                    shutil.copyfile(file, copy)
                except FileNotFoundError:  # it was rotated just now
                    continue
                except PermissionError as error:
                    raise _unreadable(file, error) from error
                names.append(str(file))
                digests.append(_digest(copy))
        state["sources"][key] = fingerprint(digests)
        state["pinned"][key] = names
        write_json(self._path, state)
        return self.locate(source, setting)

    def hold(self, command: str, sources: Iterable[NamedSource]) -> None:
        """Keep these sources as they are for later commands, until one of this kind has finished."""
        state = self._read()
        keys = {_key(source, setting) for source, setting in sources if source.path}
        state["held"][command] = sorted({*state["held"].get(command, []), *(keys & state["pinned"].keys())})
        write_json(self._path, state)

    def release(self, commands: Iterable[str] = ()) -> None:
        """End the holds of these commands, and let go of every source that no other holds."""
        if not self._path.exists():
            return
        state = self._read()
        state["held"] = {command: keys for command, keys in state["held"].items() if command not in commands}
        held = [key for keys in state["held"].values() for key in keys]
        state["pinned"] = {key: state["pinned"].get(key, []) for key in held}
        write_json(self._path, state)
        for folder in self.spare_copies:
            discard(folder)

    def renew(self, source: Source, setting: str) -> None:
        """Let go of a source even if it is held, unless the copies are all that is left of it."""
        with suppress(NotFound):
            locate(source, setting)
            state, key = self._read(), _key(source, setting)
            state["pinned"].pop(key, None)
            state["held"] = {command: sorted(set(keys) - {key}) for command, keys in state["held"].items()}
            write_json(self._path, state)


def _copy_path(folder: Path, index: int, name: str) -> Path:
    """The name's ending tells the format."""
    return folder / f"{index}-{Path(name).name}"


def _warn_of_other_files(files: list[Path], name: str) -> None:
    if files:
        log.warning(
            f"{name} passes over {counted(len(files), 'file')}: {short_list(list(map(str, files)))}. "
            "To read such a file, give a folder that holds it under a name like NAME.jsonl."
        )


def _digest_of_all(files: list[Path], known: dict[str, Any]) -> str:
    """Only files whose size or times differ from the `known` ones are read."""
    digests = []
    for file in files:
        name = str(file.absolute())
        try:
            status = file.stat()
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            if name not in known or known[name]["stamp"] != stamp:
                known[name] = {"stamp": stamp, "digest": _digest(file)}
        except OSError as error:
            if file.is_symlink() or file.exists():
                raise _unreadable(file, error) from error
            continue  # it was rotated just now
        digests.append(known[name]["digest"])
    return fingerprint(digests)


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _unreadable(file: Path, error: OSError) -> Refusal:
    return Refusal(f"Cannot read {file}: {error.strerror}.", "Check its permissions.")
