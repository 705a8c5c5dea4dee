"""`starts.json`: which draft a command's start stood for, on each version of the data.

On new data the same command goes on from the standing winner. On the same data its start must not move, or a
repeat would train on from its own result.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.io.given import BASELINE, INIT_FROM, find_draft
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.origins import is_draft_link, own_name
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.pipeline.verdicts import standing
from eagle3pipe.settings import Settings
from eagle3pipe.store.manifest import data_digests
from eagle3pipe.store.migrate import unrecorded_starts
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_if_whole, write_json

log = logging.getLogger(__name__)

_FILE = "starts.json"
# For each version of the data, the latest last: its `data` digests, and in `drafts` the name of the draft
# that was used, by the `_key` of the one that was named.
Versions = list[dict[str, Any]]


def named_start(settings: Settings) -> str | None:
    train = settings.train
    start = train.init_from or (settings.model.public_draft if train.finetune else None)
    if train.finetune and not start:
        raise Refusal(
            f"There is no draft to fine-tune: the {settings.model.name} preset names no public one.",
            "Give one as train.init_from, a folder or a hub id; or leave out +recipe=finetune to train "
            "from nothing.",
        )
    return start


def _moving(settings: Settings) -> dict[str, str]:
    """Return the drafts that follow the winner, by setting: the `draft` link, and a fine-tune's start."""
    named = {INIT_FROM: named_start(settings), BASELINE: settings.evaluate.baseline}
    return {
        setting: source
        for setting, source in named.items()
        if source
        and (is_draft_link(source, settings.run_dir) or (setting == INIT_FROM and settings.train.finetune))
    }


def _key(setting: str, source: str, run_dir: Path) -> str:
    return setting if is_draft_link(source, run_dir) else find_draft(source, run_dir, setting).digest


def with_starts(settings: Settings) -> Settings:
    """Return a training's settings with the drafts that its start and its baseline stand for now."""
    drafts = {setting: _follow(setting, source, settings) for setting, source in _moving(settings).items()}
    start = drafts.get(INIT_FROM, settings.train.init_from)
    baseline = drafts.get(BASELINE, settings.evaluate.baseline)
    is_optional = settings.evaluate.baseline_is_optional
    if INIT_FROM in drafts and (baseline is None or is_optional):
        baseline = start
        is_optional = False
    evaluate = settings.evaluate.with_baseline(baseline, is_optional)
    return settings.changed("train", init_from=start).model_copy(update={"evaluate": evaluate})


def _follow(setting: str, source: str, settings: Settings) -> str:
    root = settings.run_dir
    key = _key(setting, source, root)
    name, reason = _choose(key, key == setting, settings)
    if name is None and key == setting:
        if not (root / "draft").exists():
            raise Refusal(f"{setting}={source} does not exist yet.", "Train a draft there, or name another.")
        name = (root / "draft").resolve().name
    if name and name != key:
        origin = RunFolder(RunRecord(root)).origins.get(name)
        source = (origin and origin.source) or str(root / "drafts" / name)
    log.info(
        "%s %s: %s.", "Training starts from" if setting == INIT_FROM else "The baseline is", source, reason
    )
    return source


def _choose(key: str, is_link: bool, settings: Settings) -> tuple[str | None, str]:
    """Return the name of the draft to use, or None for the named one; and the reason."""
    versions = _read(settings.run_dir)
    as_named = None, "the draft that the command names"
    if not versions:
        return as_named
    data = versions[-1]["data"]
    with suppress(Refusal):  # preflight will say what is wrong with the data
        data = data_digests(Artifacts(settings).sample_inputs)
    same = next((each for each in versions if each["data"] == data), None)
    if same and key in same["drafts"]:
        return same["drafts"][key], "as when this data was first trained on"
    goes_on = same is None if is_link else key in versions[-1]["drafts"]
    folder = RunFolder(RunRecord.load(settings.run_dir))
    verdict = standing(folder) if goes_on else None
    if verdict is None or folder.is_gone(verdict.best):
        return as_named
    return verdict.best, f"the data has changed, and this is the winner of {verdict.date}"


def record_starts(asked: Settings, artifacts: Artifacts) -> None:
    """Call this when extraction begins. Until then, the data of a live log may still change."""
    root, data = artifacts.root, data_digests(artifacts.sample_inputs)
    versions = _read(root)
    drafts: dict[str, str] = next((each["drafts"] for each in versions if each["data"] == data), {})
    used = {INIT_FROM: artifacts.settings.train.init_from, BASELINE: artifacts.settings.evaluate.baseline}
    for setting, named in _moving(asked).items():
        source = str(used[setting])
        drafts[_key(setting, named, root)] = own_name(source, root) or find_draft(source, root).digest
    earlier = [each for each in versions if each["data"] != data]
    write_json(root / _FILE, {"versions": [*earlier, {"data": data, "drafts": drafts}]})


def store_missing_starts(run_dir: Path) -> None:
    """Call this before a command changes run.json."""
    if not read_if_whole(run_dir / _FILE):
        write_json(run_dir / _FILE, {"versions": _read(run_dir)})


def _read(run_dir: Path) -> Versions:
    if stored := read_if_whole(run_dir / _FILE):
        return list(stored["versions"])
    return unrecorded_starts(RunRecord.load(run_dir)) if (run_dir / "run.json").exists() else []
