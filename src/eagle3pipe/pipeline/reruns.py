"""Why a stage runs again. For that, run.json keeps each stage's last settings beside its inputs."""

from collections.abc import Mapping
from typing import Any

from eagle3pipe.pipeline.artifacts import Artifacts, Inputs
from eagle3pipe.pipeline.changes import (
    CAUSES,
    INIT_FROM,
    OF_PROMPTS,
    OF_SAMPLES,
    OF_STATES,
    OF_TARGET,
    OF_WEIGHTS,
    Values,
    changed_by_user,
    changed_files,
    describe_changes,
    values_of,
)
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.redaction import hide_in

SETTINGS = "settings"  # their key among a stage's inputs in run.json; no id includes it

_DECIDING = {
    "prepare": (*OF_TARGET, *OF_SAMPLES, *OF_PROMPTS),
    "fetch": OF_TARGET,
    "extract": (*OF_TARGET, *OF_STATES, "evaluate.temperature", "evaluate.top_p"),
    "train": OF_WEIGHTS,
    "export": (),
    "evaluate": ("evaluate.draft_tokens", "evaluate.serve", "evaluate.baseline"),
}
# By stage and input, the results of earlier stages.
_RESULTS = {
    ("extract", "the training samples"): "the prepared training samples changed",
    ("extract", "the evaluation prompts"): "the prepared evaluation prompts changed",
    ("train", "the shards"): "the extracted training samples changed",
    ("train", "the training samples"): "the extracted training samples changed",
    ("export", "the training"): "the trained weights changed",
    ("evaluate", "the draft"): "there is another draft to measure",
    ("evaluate", "the evaluation prompts"): "the extracted evaluation samples changed",
}


def settings_to_note(stage: str, at: Artifacts) -> Values:
    """Without those that a named draft or a preset's optional baseline has decided in the user's place."""
    values = values_of(hide_in(at.settings.model_dump(mode="json")), (*_DECIDING[stage], *CAUSES))
    if at.named:
        for name in ("model.layer_ids", INIT_FROM):
            values.pop(name, None)
    if at.settings.evaluate.baseline_is_optional:
        values.pop("evaluate.baseline", None)
    return values


def note_missing_settings(record: RunRecord, last_command: Mapping[str, Any]) -> None:
    """Older releases noted none for a stage, so those of the folder's last command stand in."""
    for stage, names in _DECIDING.items():
        if last_command and (inputs := record.stages[stage].inputs):
            inputs.setdefault(SETTINGS, values_of(last_command, (*names, *CAUSES)))


def reasons_to_rerun(stage: str, then: Inputs, now: Inputs) -> list[str]:
    """A clause for each. Both sides hold `SETTINGS`, unless the stage has never run."""
    if SETTINGS not in then:
        return []
    differing = {name for name in now if then.get(name, now[name]) != now[name]}
    values = now[SETTINGS]
    # A path to the same contents, as in a folder that was moved, causes no work.
    same = {name for name in values if (key := f"{name} contents") in then and then[key] == now.get(key)}
    changes = changed_by_user(then[SETTINGS], values, [name for name in _DECIDING[stage] if name not in same])
    files = changed_files(then, now, values, changes)
    if "model" in differing and changes.keys().isdisjoint(OF_TARGET):
        files.append(values["model.path"])
    reasons = describe_changes(changes, files)
    if "the baseline" in differing and not changes:
        reasons.append("the baseline is another draft now")
    results = [said for (its, name), said in _RESULTS.items() if its == stage and name in differing]
    return reasons + list(dict.fromkeys(results))
