"""A preset's baseline: measured if it can be had, and never the cause of a failure or of a model load.

It joins only if it reads the layers that the run extracts anyway. So the engine's command is the same with it
and without it, whenever it turns up.
"""

import logging
from collections.abc import Sequence

from eagle3pipe.drafts.given import BASELINE, find_draft
from eagle3pipe.settings import Settings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import HubTrouble
from eagle3pipe.target.resolve import resolve_target

log = logging.getLogger(__name__)

# Besides our own refusals: a full or read-only cache, and too little memory to replay it.
BASELINE_TROUBLES = (Refusal, HubTrouble, OSError, MemoryError, RuntimeError)


def can_join(source: str, settings: Settings, named: Sequence[str]) -> bool:
    """`settings` are complete but for this baseline. Warns if it cannot."""
    if source in named:
        return False
    try:
        _require_usable(source, settings)
    except BASELINE_TROUBLES as trouble:
        warn_of_absence(trouble)
        return False
    return True


def warn_of_absence(trouble: Exception) -> None:
    log.warning(
        "The run goes on without its baseline. %s. A repeat of the command tries again, and "
        "evaluate.baseline=null leaves it out.",
        str(trouble).rstrip("."),
    )


def _require_usable(source: str, settings: Settings) -> None:
    draft = find_draft(source, settings.run_dir, BASELINE)
    target = resolve_target(settings.model, settings.run_dir)
    draft.shape(target)
    layers, own = draft.layer_ids(target), target.layout(settings.model.layer_ids).draft_layers
    if layers != own:
        raise Refusal(
            f"{source} reads layers {layers}, and this run extracts layers {own}.",
            f"Add {BASELINE}={source} to extract both; once extraction has begun, that takes another load.",
        )
