"""Settings, completed from the drafts that they name."""

from collections.abc import Sequence

from eagle3pipe.drafts.given import BASELINE, INIT_FROM, find_warm_start, pinned
from eagle3pipe.pipeline.artifacts import given_drafts
from eagle3pipe.settings import Settings
from eagle3pipe.target.resolve import resolve_target


def with_drafts(settings: Settings, named: Sequence[str] = ()) -> Settings:
    """A draft can only learn from, and be measured on, the layers that it was made for.

    Refuses one that does not fit the target. With `named` drafts nothing is trained, and the first decides.
    """
    folder, start, baseline = (
        settings.run_dir,
        None if named else settings.train.init_from,
        settings.evaluate.baseline,
    )
    if not (start or baseline or named):
        return settings
    start, baseline = (
        start and pinned(start, folder, INIT_FROM),
        baseline and pinned(baseline, folder, BASELINE),
    )
    train = settings.train.model_copy(update={"init_from": start})
    evaluate = settings.evaluate.model_copy(update={"baseline": baseline})
    settings = settings.model_copy(update={"train": train, "evaluate": evaluate})
    drafts = ([find_warm_start(start, folder)] if start else []) + given_drafts(settings, named)
    target, layer_ids = resolve_target(settings.model, folder), settings.model.layer_ids
    for draft in drafts:
        draft.shape(target)
    if start and layer_ids is not None:
        drafts[0].check_layers(layer_ids, target)
    if start or named:
        layer_ids = drafts[0].layer_ids(target)
    more = sorted({layer for draft in drafts for layer in draft.layer_ids(target)})
    return settings.model_copy(update={"model": settings.model.with_layers(layer_ids, more)})
