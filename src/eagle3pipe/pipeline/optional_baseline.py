"""A preset's baseline: measured if it can be had, and never the cause of a failure or of a model load.

Its layers enter the engine's command. Once found, its config is kept in the run folder, so the command stays
the same if the hub is gone later. One that turns up late joins only if it needs no other states.
"""

import logging
from collections.abc import Sequence

from eagle3pipe.drafts.given import BASELINE, RECORD_FILE, find_draft
from eagle3pipe.errors import Explained, Refusal
from eagle3pipe.files import read_if_whole, write_json
from eagle3pipe.hub import HubTrouble
from eagle3pipe.settings import Settings
from eagle3pipe.store.record import loads_of
from eagle3pipe.target.resolve import resolve_target

log = logging.getLogger(__name__)

_LEFT_OUT = "left_out"  # in the record of drafts: the baselines that the run has gone without


def can_join(source: str, settings: Settings, named: Sequence[str]) -> bool:
    """`settings` are complete but for this baseline. Warns if it cannot."""
    if source in named:
        return False
    record, trouble = settings.run_dir / RECORD_FILE, None
    left_out = set((read_if_whole(record) or {}).get(_LEFT_OUT, []))
    try:
        _require_usable(source, settings, late=source in left_out and _has_an_engine_run(settings))
    except (Refusal, HubTrouble) as error:
        warn_of_absence(trouble := error)
    if bool(trouble) != (source in left_out):
        write_json(record, (read_if_whole(record) or {}) | {_LEFT_OUT: sorted(left_out ^ {source})})
    return trouble is None


def warn_of_absence(trouble: Explained) -> None:
    log.warning(
        "The run goes on without its baseline. %s A repeat of the command tries again, and "
        "evaluate.baseline=null leaves it out.",
        trouble,
    )


def _require_usable(source: str, settings: Settings, late: bool) -> None:
    draft = find_draft(source, settings.run_dir, BASELINE)
    target = resolve_target(settings.model, settings.run_dir)
    draft.shape(target)
    layers, own = draft.layer_ids(target), target.layout(settings.model.layer_ids).draft_layers
    if late and layers != own:
        raise Refusal(
            f"{source} reads layers {layers}, and extraction began without it, for layers {own}.",
            f"Measuring it takes another model load; add {BASELINE}={source} to do that.",
        )


def _has_an_engine_run(settings: Settings) -> bool:
    return bool(settings.engine.urls or loads_of(settings.run_dir) or any(settings.run_dir.glob("shards/*")))
