"""Settings, completed from the drafts that they name."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

from eagle3pipe.drafts.io.given import BASELINE, SEEN_FILE, GivenDraft, find_draft, find_warm_start
from eagle3pipe.pipeline.artifacts import find_given_drafts
from eagle3pipe.pipeline.changes import as_typed
from eagle3pipe.pipeline.starts import with_starts
from eagle3pipe.settings import Settings
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.settings.train import WARM_SHAPE
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import HubTrouble
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target

log = logging.getLogger(__name__)

# For these a run goes on without a preset's baseline: our own refusals, a full or read-only cache, and too
# little memory to replay it.
BASELINE_TROUBLES = (Refusal, HubTrouble, OSError, MemoryError, RuntimeError)


def with_drafts(settings: Settings, named: Sequence[str] = ()) -> Settings:
    """Fill in the starting draft, the baseline, and the layers that those drafts were made for.

    Refuses one that does not fit the target. With `named` drafts nothing is trained, and the first decides.
    """
    if not named:
        _warn_of_general_prompts(settings.data)
        settings = with_starts(settings)
    settings = _with_usable_baseline(settings, named)
    if start := settings.train.init_from:
        _warn_of_ignored_shape(settings, start)
    return settings


def _with_usable_baseline(settings: Settings, named: Sequence[str]) -> Settings:
    if not settings.evaluate.baseline_is_optional:
        return _completed(settings, named)
    without = settings.model_copy(update={"evaluate": settings.evaluate.with_baseline(None)})
    required = _completed(without, named)
    baseline = str(settings.evaluate.baseline)
    if baseline in named:
        return required
    try:
        _require_same_layers(baseline, required)
    except BASELINE_TROUBLES as trouble:
        warn_of_absence(trouble)
        return required
    return _completed(settings, named)


def _warn_of_general_prompts(data: DataSettings) -> None:
    if data.general_share and data.holds_general and not data.mix:
        log.warning(
            "The data is the general prompts alone, so none are added, and the draft learns nothing of your "
            "own traffic. Give your prompts as data.path."
        )


def _require_same_layers(baseline: str, settings: Settings) -> None:
    """A preset's baseline never costs a model load, so it must read the layers that are extracted anyway."""
    draft = find_draft(baseline, settings.run_dir, BASELINE)
    target = resolve_target(settings.model, settings.run_dir)
    draft.shape(target)
    if draft.is_ours:
        draft.path(SEEN_FILE)  # prepare will need it, and could not go on without
    layers = draft.layer_ids(target)
    extracted = target.layout(settings.model.layer_ids).draft_layers
    if layers != extracted:
        raise Refusal(
            f"{baseline} reads layers {layers}, and this run extracts layers {extracted}.",
            f"Add {BASELINE}={baseline} to extract both; once extraction has begun, that takes another load.",
        )


def warn_of_absence(trouble: Exception) -> None:
    log.warning(
        "The run goes on without its baseline. %s. A repeat of the command tries again, and "
        "evaluate.baseline=null leaves it out.",
        str(trouble).rstrip("."),
    )


def _completed(settings: Settings, named: Sequence[str]) -> Settings:
    folder, baseline = settings.run_dir, settings.evaluate.baseline
    start = None if named else settings.train.init_from
    if not (start or baseline or named):
        return settings
    settings = settings.changed("train", init_from=start)
    drafts = ([find_warm_start(start, folder)] if start else []) + find_given_drafts(settings, named)
    target = resolve_target(settings.model, folder)
    layer_ids = settings.model.layer_ids
    for draft in drafts:
        draft.shape(target)
    if start and layer_ids is not None:
        drafts[0].check_layers(layer_ids, target)
    if named and settings.engine.urls:
        _require_captured(drafts[: len(named)], drafts[len(named) :], settings.model, target)
    if start or named:
        layer_ids = drafts[0].layer_ids(target)
    model = settings.model.with_layers(layer_ids, _layers_of(drafts, target))
    if "recipe" in settings.presets and "data.max_length" not in settings.overrides:  # one for all models
        settings = settings.changed("data", max_length=min(settings.data.max_length, target.max_positions))
    return settings.model_copy(update={"model": model})


def _warn_of_ignored_shape(settings: Settings, start: str) -> None:
    """Only overrides are named. A model's preset may give a shape too, and that is not the user's mistake."""
    shape = find_warm_start(start, settings.run_dir).shape(resolve_target(settings.model, settings.run_dir))
    own = asdict(shape) | {"kind": shape.kind, "rope_theta": shape.rope["rope_theta"]}
    asked = settings.draft.model_dump(exclude=set(WARM_SHAPE), exclude_none=True)
    ignored = [
        f"draft.{name}={as_typed(value)}"
        for name, value in asked.items()
        if f"draft.{name}" in settings.overrides and value != own.get(name)
    ]
    if ignored:
        log.warning(
            "Ignoring %s: a warm start keeps its own shape, and %s has %s. To choose the shape, leave out "
            "train.init_from and +recipe=finetune.",
            *(" ".join(ignored), start, shape.describe()),
        )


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
