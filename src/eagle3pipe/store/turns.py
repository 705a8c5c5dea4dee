"""Finished turns whose samples are not in the answers' file yet, which is written in batches.

Each is appended as a line of JSON the moment that it comes. Nothing is synced: a kill loses no line, and a
power cut the last few.
"""

import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from eagle3pipe.store.samples import prompt_digest
from eagle3pipe.system.errors import Damaged
from eagle3pipe.system.files import FORMAT, PARTIAL, parse_json


@dataclass(frozen=True)
class WrittenTurn:
    answer: list[int]
    cut_off: bool  # by the request's max_tokens
    server: str | None = None  # that wrote it, unless an engine did that has passed the canary


def turns_path(answers: Path) -> Path:
    return answers.with_suffix(".turns")


class TurnJournal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()  # the answers' file is written from a thread

    @cached_property
    def _lines(self) -> dict[str, dict[str, bytes]]:
        """By sample, and by the digest of the turn's prompt."""
        lines: dict[str, dict[str, bytes]] = {}
        with suppress(FileNotFoundError):
            for line in self._path.read_bytes().split(b"\n"):
                with suppress(Damaged, KeyError):
                    stored = parse_json(line, self._path)
                    lines.setdefault(stored["sample"], {})[stored["prompt"]] = b"\n" + line
        return lines

    def add(self, sample_id: str, prompt: list[int], turn: WrittenTurn) -> None:
        digest = prompt_digest(prompt)
        content = {"format": FORMAT, "sample": sample_id, "prompt": digest, "turn": vars(turn)}
        line = b"\n" + json.dumps(content, separators=(",", ":")).encode()  # it ends a torn line too
        with self._lock:
            self._lines.setdefault(sample_id, {})[digest] = line
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.write(line)

    def get(self, sample_id: str, prompt: list[int]) -> WrittenTurn | None:
        with self._lock:
            of_sample = self._lines.get(sample_id)
        line = of_sample.get(prompt_digest(prompt)) if of_sample else None
        return WrittenTurn(**json.loads(line)["turn"]) if line else None

    def sample_ids(self) -> list[str]:
        with self._lock:
            return list(self._lines)

    def written_by(self, server: str) -> list[str]:
        """The samples with a turn that this server wrote."""
        with self._lock:
            return [
                sample_id
                for sample_id, lines in self._lines.items()
                if any(json.loads(line)["turn"]["server"] == server for line in lines.values())
            ]

    def drop(self, sample_ids: Iterable[str]) -> None:
        with self._lock:
            if not [self._lines.pop(each) for each in self._lines.keys() & sample_ids]:
                return
            if not self._lines:
                return self._path.unlink(missing_ok=True)
            temporary = self._path.with_name(self._path.name + PARTIAL)
            temporary.write_bytes(b"".join(line for each in self._lines.values() for line in each.values()))
            temporary.replace(self._path)
