"""The sessions that a draft has seen, as hashes of their openings and ids. No verdict may rest on those."""

import base64
from array import array
from pathlib import Path

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.data.sides import clues_in_tokens
from eagle3pipe.drafts.io.given import SEEN_FILE, GivenDraft
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.migrate import earlier_sample_sets
from eagle3pipe.system.files import read_json, write_json
from eagle3pipe.target.facts import Target


def seen_as_json(openings: set[int]) -> dict[str, str]:
    return {"openings": base64.b64encode(array("Q", sorted(openings))).decode()}


def _read(path: Path) -> set[int]:
    return set(array("Q", base64.b64decode(read_json(path)["openings"])))


def load_seen(draft: GivenDraft, run_dir: Path, model: ModelSettings, target: Target) -> set[int]:
    """A draft of an earlier release has no file. Its run folder knows; for an export, that is `run_dir`."""
    path = draft.path(SEEN_FILE)
    if path.exists():
        return _read(path)
    around = path.parent.parent.parent
    return _seen_in_earlier_releases(around if (around / "run.json").exists() else run_dir, model, target)


def store_earlier_seen(run_dir: Path, model: ModelSettings, target: Target) -> None:
    """Call this before new samples supersede the earlier ones, which `clean` may then remove."""
    if earlier_sample_sets(run_dir) and not (run_dir / SEEN_FILE).exists():
        write_json(run_dir / SEEN_FILE, seen_as_json(_seen_in_earlier_releases(run_dir, model, target)))


def _seen_in_earlier_releases(run_dir: Path, model: ModelSettings, target: Target) -> set[int]:
    if (run_dir / SEEN_FILE).exists():
        return _read(run_dir / SEEN_FILE)
    openings = set()
    for samples in earlier_sample_sets(run_dir):
        chat = load_chat(model, target)
        for sample in samples:
            if not sample.held_out:
                openings.update(clues_in_tokens(sample.input_ids, chat).openings)
    return openings
