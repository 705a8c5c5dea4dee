"""Checkpoints: folders that appear whole, with a checksum for each file.

The cursor is all the state there is besides weights and optimizer: the order of samples, the learning
rate and each step's random numbers are functions of it and of the settings.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from eagle3pipe.system.errors import Damaged
from eagle3pipe.system.files import (
    PARTIAL,
    atomic,
    discard,
    file_digest,
    fingerprint,
    read_json,
    remove,
    write_json,
)

log = logging.getLogger(__name__)

_MANIFEST = "checkpoint.json"
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Cursor:
    step: int = 0  # steps taken, skipped ones included
    round: int = 0
    round_step: int = 0  # of those, the ones in this round
    tokens: int = 0
    skipped: int = 0
    finished: bool = False
    skipped_in_a_row: int = 0  # up to here
    fixed_rows: bool = False  # `round_step` counts steps as the first release packed them


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    cursor: Cursor
    checksums: dict[str, str]
    score: dict[str, Any]  # of the best weights: their `acceptance_length`, and an id of its `prompts`

    def is_whole(self) -> bool:
        return all(file_digest(self.path / name) == digest for name, digest in self.checksums.items())


def _folders(training: Path, kind: str = "step") -> list[Path]:
    """Newest first."""
    return sorted((path for path in training.glob(f"{kind}-*") if not path.suffix), reverse=True)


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
    cursor = {"fixed_rows": manifest["cursor"]["round_step"] > 0} | manifest["cursor"]
    return Checkpoint(path, Cursor(**cursor), manifest["checksums"], manifest.get("score", {}))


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
        if found and found.is_whole():
            return found
        aside = training / "damaged-checkpoint"
        discard(aside)
        path.rename(aside)
        log.warning("%s is damaged, so training goes back to before it. It is now %s.", path, aside.name)
    return None


@contextmanager
def new_checkpoint(training: Path, cursor: Cursor, keep: int) -> Iterator[Path]:
    """Yields an empty folder to fill. Older checkpoints go only once this one is on the disk."""
    with _filled(training / f"step-{cursor.step:08d}-round-{cursor.round:06d}", cursor) as folder:
        yield folder
    for old in _folders(training)[keep:]:
        discard(old)


def best_weights(training: Path) -> Checkpoint | None:
    """The weights that did best on the held-out prompts. None if those are the final checkpoint's."""
    return max(
        filter(None, map(_open, _folders(training, "best"))),
        key=lambda each: (each.path / _MANIFEST).stat().st_mtime_ns,
        default=None,
    )


@contextmanager
def new_best_weights(training: Path, cursor: Cursor, score: dict[str, Any]) -> Iterator[Path]:
    """Like `new_checkpoint`, for the best weights, which are kept without the optimizer's state."""
    with _filled(path := training / f"best-{cursor.step:08d}", cursor, score=score) as folder:
        yield folder
    discard_best_weights(training, but=path)


def discard_best_weights(training: Path, but: Path | None = None) -> None:
    for old in set(_folders(training, "best")) - {but}:
        discard(old)


@contextmanager
def _filled(path: Path, cursor: Cursor, **more: Any) -> Iterator[Path]:
    for leftover in [*path.parent.glob(f"step-*{PARTIAL}"), *path.parent.glob(f"best-*{PARTIAL}")]:
        remove(leftover)
    with atomic(path) as temporary:
        temporary.mkdir()
        yield temporary
        files = sorted(temporary.iterdir())
        for file in files:
            file.chmod(0o644)
        manifest = {
            "cursor": asdict(cursor),
            "sizes": {file.name: file.stat().st_size for file in files},
            "checksums": {file.name: file_digest(file) for file in files},
            **more,
        }
        write_json(temporary / _MANIFEST, {**manifest, "checksum": fingerprint(manifest)})


@dataclass(frozen=True)
class Position:
    """Where a training stands, by its newest checkpoint. It moves back if that one proves damaged."""

    step: int
    round: int  # the shards of earlier rounds may be retired
    finished: bool
    round_step: int = field(default=0, compare=False)  # it follows from the step
    fixed_rows: bool = field(default=False, compare=False)

    @property
    def rounds_begun(self) -> int:
        return self.round + (self.round_step > 0)


def read_position(folder: Path) -> Position:
    checkpoint = newest_checkpoint(folder)
    if checkpoint is None:
        return Position(0, 0, False)
    cursor = checkpoint.cursor
    return Position(cursor.step, cursor.round, cursor.finished, cursor.round_step, cursor.fixed_rows)
