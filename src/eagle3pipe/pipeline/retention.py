"""Which results may be removed. It goes by what depends on what, as the last command may be a mistake."""

from pathlib import Path

from eagle3pipe.pipeline.artifacts import draft_folder_of
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.store.lost_answers import loss_mark
from eagle3pipe.store.manifest import result_name
from eagle3pipe.system.files import has_content


def superseded(folder: RunFolder) -> list[Path]:
    """Return the results that the latest settings do not use, and that nothing else keeps."""
    kept = reasons_to_keep(folder)
    return [result for result in folder.unused() if result not in kept]


def reasons_to_keep(folder: RunFolder) -> dict[Path, str]:
    """Return the results that go only when the user names them, each with the reason."""
    kept = _kept_for_their_own_sake(folder)
    holders = [*kept, *(folder.root / name for name in sorted(folder.record.current))]
    while holders:
        holder = holders.pop()
        if holder.parent.name == "evaluations" or not holder.exists():  # a score stands without its states
            continue
        for name in folder.manifest(holder).parents:
            parent = folder.root / name
            if parent.exists() and parent not in kept:
                kept[parent] = f"{result_name(holder)} needs it"
                holders.append(parent)
    return kept


def _kept_for_their_own_sake(folder: RunFolder) -> dict[Path, str]:
    kept = dict.fromkeys(folder.results("answers"), "generating them again gives other answers")
    kept |= dict.fromkeys(folder.results("drafts"), "it is an exported draft")
    for kind in ("samples", "target"):
        if not folder.record.artifact(kind):
            kept |= dict.fromkeys(folder.results(kind), "nothing has replaced it yet")
    for store in folder.stores:
        answers = store.answers
        if store.samples and answers and (not has_content(answers) or loss_mark(answers).exists()):
            kept[store.folder] = "it holds the only copy of its answers"
        elif not folder.was_trained_on(store):
            kept[store.folder] = "no training on all of it has finished"
    for training in folder.trainings:
        draft = draft_folder_of(training.folder)
        if not training.cursor.finished:
            kept[training.folder] = "it is unfinished"
        elif not draft.exists():
            kept[training.folder] = "it is not exported"
        elif draft.resolve() == (folder.root / "draft").resolve():
            kept[training.folder] = f"{result_name(draft)} needs it"
    for evaluation in folder.results("evaluations"):
        if any(evaluation.glob("trial-*.json")):
            kept[evaluation] = "measuring it again takes a model load"
    for score in folder.scores:
        kept[score.evaluation.folder] = f"it is a score of the draft {score.draft}"
    return kept
