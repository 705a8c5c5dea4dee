"""Stored files: written whole or not at all, versioned, and named by what decides their content."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from eagle3pipe.system.errors import Damaged, Refusal

log = logging.getLogger(__name__)

FORMAT = 1
FP8_FORMAT = 2  # of an FP8 shard, its record and its store.json, so that earlier releases refuse them
PARTIAL = ".partial"


def fingerprint(value: object) -> str:
    """A short stable name for a JSON value."""
    return xxhash.xxh3_64_hexdigest(_canonical(value))


def fingerprints(value: dict[str, object], key: str, numbers: Iterable[int]) -> Iterator[str]:
    """The fingerprint of `value` with each of the numbers under `key`. It does millions a second."""
    before, after = _canonical(value | {key: "\0"}).split(_canonical("\0"))
    return (xxhash.xxh3_64_hexdigest(b"%b%d%b" % (before, number, after)) for number in numbers)


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(folder: Path) -> bool:
    """Create a folder for its owner alone, or close one that is open to all. Returns whether it is closed.

    One that is open only to a group was shared on purpose, and so is another user's or one like /tmp.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    is_ours = found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX
    if is_ours and found.st_mode & stat.S_IRWXO:
        with suppress(OSError):  # some file systems have no modes
            folder.chmod(found.st_mode & ~(stat.S_IRWXG | stat.S_IRWXO))
    return not folder.stat().st_mode & stat.S_IRWXO


def write_secret(path: Path, secret: str) -> None:
    """Store a text atomically, in a file that only its owner can read."""
    with atomic(path) as temporary:
        temporary.touch(mode=0o600)
        temporary.write_text(secret)


def remove(path: Path) -> None:
    """Delete a file, link or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    """Bytes in a file or under a folder. Files that vanish meanwhile count as nothing."""
    total = 0
    if not path.is_dir():
        with suppress(FileNotFoundError):
            total = path.lstat().st_size
        return total
    for _, _, names, folder in os.fwalk(path.resolve()):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(name, dir_fd=folder).st_size
    return total


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path to fill with a file or folder; then sync it and rename it to `path`.

    A crash leaves the old content or the new, never a part. A folder cannot be swapped in one step,
    so a crash while replacing one may leave neither.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(path.name + PARTIAL)
    remove(temporary)
    try:
        yield temporary
        if not temporary.is_symlink():
            for entry in [*temporary.rglob("*"), temporary]:
                if not entry.is_symlink():
                    sync(entry)
            if temporary.is_dir():
                discard(path)
        temporary.replace(path)
        sync(path.parent)
    finally:
        remove(temporary)


def discard(path: Path) -> None:
    """Delete an artifact so that a crash midway leaves nothing that passes for a whole one."""
    doomed = path.with_name(f"{path.name}.old{PARTIAL}")
    remove(doomed)
    if path.exists():
        path.rename(doomed)
        remove(doomed)


def link(path: Path, to: Path) -> None:
    """Point `path` at `to` with a relative link, which survives moving the run folder."""
    with atomic(path) as temporary:
        temporary.symlink_to(os.path.relpath(to, path.parent))


def stored_json(content: Mapping[str, Any]) -> str:
    """Return an object as it is stored, with the format version."""
    return json.dumps({"format": FORMAT, **content}, indent=1) + "\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomic(path) as temporary:
        temporary.write_text(stored_json(content), encoding="utf-8")


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Read what `write_json` stored, without its format version."""
    return parse_json(path.read_bytes(), path, newest)


def read_if_whole(path: Path, newest: int = FORMAT) -> dict[str, Any] | None:
    """Read a file that can be made again. None if it is missing, or damaged as after a power cut."""
    try:
        return read_json(path, newest)
    except FileNotFoundError:
        return None
    except Damaged:
        _warn_once(path)
        return None


@cache
def _warn_once(path: Path) -> None:
    log.warning("%s is damaged; it is made again when it is needed.", path)


def has_content(path: Path) -> bool:
    """Whether it exists and is not empty. A power cut can leave a file empty."""
    size = size_of(path)
    if size == 0 and path.exists():
        _warn_once(path)
    return size > 0


def parse_json(text: bytes, path: Path, newest: int = FORMAT) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(text)
        version = int(content.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged_file(path, repr(error) if text else "it is empty") from error
    check_format(version, path, newest)
    return content


def damaged_file(path: Path, how: str) -> Damaged:
    return Damaged(
        f"{path} is damaged or was not written by eagle3pipe ({how}).",
        "Restore it, or repeat the run's command, which makes it again if it can.",
    )


def check_format(version: int, path: Path, newest: int = FORMAT) -> None:
    if version > newest:
        raise Refusal(
            f"{path} has format version {version}, and this eagle3pipe reads up to {newest}.",
            "Upgrade eagle3pipe, or choose another run.dir.",
        )


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[int]:
    """Hold a lock, which may be shared, and yield its descriptor. The lock goes when its holders die."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield file.fileno()
