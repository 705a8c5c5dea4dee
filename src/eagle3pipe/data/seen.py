"""The sessions that a draft has seen, as hashes of their openings. No verdict may rest on one of those."""

import base64
from array import array
from pathlib import Path

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.data.sides import clues_in_tokens
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.migrate import earlier_sample_sets
from eagle3pipe.system.files import read_json, write_json
from eagle3pipe.target.facts import Target


def save_seen(path: Path, openings: set[int]) -> None:
    write_json(path, {"openings": base64.b64encode(array("Q", sorted(openings))).decode()})


def load_seen(path: Path, model: ModelSettings, target: Target) -> set[int]:
    """Read a draft's file. A draft of an earlier release has none, but its run folder has its samples."""
    if path.exists():
        return set(array("Q", base64.b64decode(read_json(path)["openings"])))
    openings = set()
    for samples in earlier_sample_sets(path.parents[2]):
        chat = load_chat(model, target)
        for sample in samples:
            if not sample.held_out:
                openings.update(clues_in_tokens(sample.input_ids, chat).openings)
    return openings
