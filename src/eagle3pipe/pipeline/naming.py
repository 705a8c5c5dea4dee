"""Settings, completed from the drafts that they name."""

import logging
from collections.abc import Sequence
from pathlib import Path

from eagle3pipe.drafts.given import BASELINE, INIT_FROM, RECORD_FILE, GivenDraft, find_draft, find_warm_start
from eagle3pipe.pipeline.artifacts import given_drafts
from eagle3pipe.pipeline.optional_baseline import can_join
from eagle3pipe.settings import Settings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target

log = logging.getLogger(__name__)


def with_drafts(settings: Settings, named: Sequence[str] = ()) -> Settings:
    """Fill in the starting draft, the baseline, and the layers that those drafts were made for.

    Refuses one that does not fit the target. With `named` drafts nothing is trained, and the first decides.
    """
    if not settings.evaluate.baseline_is_optional:
        return _completed(settings, named)
    required = _completed(_with_baseline(settings, None), named)  # a fine-tune has its start as the baseline
    if required.evaluate.baseline or not can_join(str(settings.evaluate.baseline), required, named):
        return required
    return _completed(settings, named)


def _with_baseline(settings: Settings, baseline: str | None, optional: bool = False) -> Settings:
    return settings.model_copy(update={"evaluate": settings.evaluate.with_baseline(baseline, optional)})


def _start_of(settings: Settings) -> str | None:
    train = settings.train
    start = train.init_from or (settings.model.public_draft if train.finetune else None)
    if train.finetune and not start:
        raise Refusal(
            f"There is no draft to fine-tune: the {settings.model.name} preset names no public one.",
            "Give one as train.init_from, a folder or a hub id; or leave out +recipe=finetune to train "
            "from nothing.",
        )
    return start and _pinned(start, settings.run_dir, INIT_FROM)


def _completed(settings: Settings, named: Sequence[str]) -> Settings:
    folder, baseline = settings.run_dir, settings.evaluate.baseline
    start = None if named else _start_of(settings)
    if not (start or baseline or named):
        return settings
    if not named:
        baseline = baseline and _pinned(baseline, folder, BASELINE)
        baseline = baseline or (start if settings.train.finetune else None)
    train = settings.train.model_copy(update={"init_from": start})
    settings = _with_baseline(settings, baseline, settings.evaluate.baseline_is_optional)
    settings = settings.model_copy(update={"train": train})
    drafts = ([find_warm_start(start, folder)] if start else []) + given_drafts(settings, named)
    target, layer_ids = resolve_target(settings.model, folder), settings.model.layer_ids
    for draft in drafts:
        draft.shape(target)
    if start and layer_ids is not None:
        drafts[0].check_layers(layer_ids, target)
    if named and settings.engine.urls:
        _require_captured(drafts[: len(named)], drafts[len(named) :], settings.model, target)
    if start or named:
        layer_ids = drafts[0].layer_ids(target)
    model = settings.model.with_layers(layer_ids, _layers_of(drafts, target))
    return settings.model_copy(update={"model": model}).within_context(target.max_positions)


def _layers_of(drafts: list[GivenDraft], target: Target) -> list[int]:
    return sorted({layer for draft in drafts for layer in draft.layer_ids(target)})


def _require_captured(
    named: list[GivenDraft], baseline: list[GivenDraft], model: ModelSettings, target: Target
) -> None:
    """The user's servers cannot be asked for their layers, and `engine command` knows only the settings."""
    started = target.captured(model.with_layers(model.layer_ids, _layers_of(baseline, target)))
    needed = target.captured(
        model.with_layers(named[0].layer_ids(target), _layers_of(named + baseline, target))
    )
    if started.layer_ids != needed.layer_ids:
        own = str(named[0].layer_ids(target)).replace(" ", "")
        raise Refusal(
            f"These drafts need layers {needed.layer_ids}, but by the settings the servers of engine.urls "
            f"capture {started.layer_ids}.",
            f"Give 'model.layer_ids={own}' here and to `eagle3pipe engine command`, start the servers anew, "
            "and name only drafts of those layers.",
        )


def _pinned(source: str, run_dir: Path, setting: str) -> str:
    """The run folder's own `draft` link moves on with each training, so a setting follows it only once."""
    given, link, record = Path(source).expanduser(), run_dir.resolve() / "draft", run_dir / RECORD_FILE
    if given.parent.resolve() / given.name != link:
        return source
    links = (read_if_whole(record) or {}).get("links", {})
    if setting not in links:
        if not link.exists():
            raise Refusal(f"{setting}={source} does not exist yet.", "Train a draft there, or name another.")
        links[setting] = (
            _started_from(source, run_dir) if setting == INIT_FROM else None
        ) or link.resolve().name
        write_json(record, (read_if_whole(record) or {}) | {"links": links})
    folder = run_dir / "drafts" / links[setting]
    if link.resolve() != folder.resolve():
        said = "%s=%s stays the draft that it first named here, %s. For the latest, give %s."
        log.warning(said, setting, source, folder, link.resolve())
    return str(folder)


def _started_from(source: str, run_dir: Path) -> str | None:
    """The draft that the link pointed to when the first release read it, found by the digest it noted."""
    digest = (read_if_whole(run_dir / RECORD_FILE) or {}).get("drafts", {}).get(source, {}).get("digest")
    drafts = [
        path.parent for path in run_dir.glob("drafts/*/config.json") if digest and not path.parent.suffix
    ]
    return next((each.name for each in drafts if find_draft(str(each), run_dir).digest == digest), None)
