"""Checkpoints: folders that appear whole, with a checksum for each file.

The cursor is all the state there is besides weights and optimizer: the order of samples, the learning
rate and each step's random numbers are functions of it and of the settings.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from eagle3pipe.errors import Damaged
from eagle3pipe.files import PARTIAL, atomic, discard, file_digest, fingerprint, read_json, remove, write_json

log = logging.getLogger(__name__)

_MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Cursor:
    step: int = 0  # steps taken, skipped ones included
    round: int = 0
    round_step: int = 0  # of those, the ones in this round
    tokens: int = 0
    skipped: int = 0
    finished: bool = False
    skipped_in_a_row: int = 0  # up to here


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    cursor: Cursor
    checksums: dict[str, str]


def _folders(training: Path) -> list[Path]:
    """Newest first."""
    return sorted((path for path in training.glob("step-*") if not path.suffix), reverse=True)


def _open(path: Path) -> Checkpoint | None:
    """None if a look at the manifest and the files' sizes shows damage."""
    try:
        manifest = read_json(path / _MANIFEST)
        if manifest.pop("checksum", None) != fingerprint(manifest):
            return None
        if any((path / name).stat().st_size != size for name, size in manifest["sizes"].items()):
            return None
    except (FileNotFoundError, Damaged):
        return None
    return Checkpoint(path, Cursor(**manifest["cursor"]), manifest["checksums"])


def newest_checkpoint(training: Path) -> Checkpoint | None:
    """A quick look that changes nothing, safe while the trainer saves and prunes."""
    while True:
        folders = _folders(training)
        found = next(filter(None, map(_open, folders)), None)
        if found is not None or folders == _folders(training):
            return found


def verified_checkpoint(training: Path) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums. Newer ones are set aside."""
    for path in _folders(training):
        found = _open(path)
        if found and all(file_digest(path / name) == digest for name, digest in found.checksums.items()):
            return found
        aside = training / "damaged-checkpoint"
        discard(aside)
        path.rename(aside)
        log.warning("%s is damaged, so training goes back to before it. It is now %s.", path, aside.name)
    return None


@contextmanager
def new_checkpoint(training: Path, cursor: Cursor, keep: int) -> Iterator[Path]:
    """Yields an empty folder to fill. Older checkpoints go only once this one is on the disk."""
    for leftover in training.glob(f"step-*{PARTIAL}"):
        remove(leftover)
    with atomic(training / f"step-{cursor.step:08d}-round-{cursor.round:06d}") as temporary:
        temporary.mkdir()
        yield temporary
        files = sorted(temporary.iterdir())
        for path in files:
            path.chmod(0o644)
        manifest = {
            "cursor": asdict(cursor),
            "sizes": {path.name: path.stat().st_size for path in files},
            "checksums": {path.name: file_digest(path) for path in files},
        }
        write_json(temporary / _MANIFEST, {**manifest, "checksum": fingerprint(manifest)})
    for old in _folders(training)[keep:]:
        discard(old)


@dataclass(frozen=True)
class Position:
    """Of the newest checkpoint. It moves back when that one proves damaged."""

    step: int
    round: int  # the shards of earlier rounds may be retired
    finished: bool
    round_step: int = field(default=0, compare=False)  # it follows from the step

    @property
    def rounds_begun(self) -> int:
        return self.round + (self.round_step > 0)


def read_position(folder: Path) -> Position:
    checkpoint = newest_checkpoint(folder)
    if checkpoint is None:
        return Position(0, 0, False)
    cursor = checkpoint.cursor
    return Position(cursor.step, cursor.round, cursor.finished, cursor.round_step)
