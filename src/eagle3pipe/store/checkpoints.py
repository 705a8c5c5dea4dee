"""Checkpoints: folders that appear whole, with a checksum for each file.

The cursor is all the state there is besides weights and optimizer: the order of samples, the learning
rate and each step's random numbers are functions of it, of the settings and of the rounds. A checkpoint
therefore also has a copy of each begun round's record.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from eagle3pipe.store.rounds import round_is_whole, round_path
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
    """Where a training stands."""

    step: int = 0  # steps taken, skipped ones included
    round: int = 0  # the shards of earlier rounds may be retired
    finished: bool = False
    round_step: int = 0  # steps taken in this round
    tokens: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0  # up to here
    fixed_rows: bool = False  # `round_step` counts steps as the first release packed them

    @property
    def rounds_begun(self) -> int:
        return self.round + 1 if self.round_step else self.round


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
        checksum = manifest.pop("checksum", None)
        if checksum != fingerprint(manifest):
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


def read_position(training: Path) -> Cursor:
    """The newest checkpoint's cursor. It moves back if that checkpoint proves damaged."""
    checkpoint = newest_checkpoint(training)
    return checkpoint.cursor if checkpoint else Cursor()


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
        for index in range(cursor.rounds_begun):
            record = round_path(training, index)
            with suppress(FileNotFoundError):  # a lost record is no reason to lose the weights
                shutil.copyfile(record, folder / record.name)
        yield folder
    for old in _folders(training)[keep:]:
        discard(old)


def restore_round(training: Path, index: int) -> bool:
    """Put the newest checkpoint's copy of a round's record back. Returns whether it had a whole one."""
    record = round_path(training, index)
    checkpoint = newest_checkpoint(training)
    if checkpoint is None or record.name not in checkpoint.checksums:
        return False
    if file_digest(checkpoint.path / record.name) != checkpoint.checksums[record.name]:
        return False
    with atomic(record) as temporary:
        shutil.copyfile(checkpoint.path / record.name, temporary)
    return round_is_whole(training, index)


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
    path = training / f"best-{cursor.step:08d}"
    with _filled(path, cursor, score=score) as folder:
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
