"""Whether the draft will cope with the longest context that its server takes."""

from eagle3pipe.drafts.window import overreach, window_for
from eagle3pipe.engine.vllm import served_length
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding
from eagle3pipe.store.trained_length import length_of

_ENOUGH = 100  # extracted sequences, from which on their lengths replace data.max_length


def check_window(case: PreflightContext) -> Finding:
    settings, shape = case.settings, case.shape
    attends = f"The draft attends to {f'the last {shape.window:,}' if shape.window else 'all'} tokens."
    if settings.train.init_from is not None:
        return Finding("pass", f"{attends} The length that its start was trained on is not known.")
    lengths = _extracted_lengths(case)
    if settings.draft.window == "auto" and shape.takes_window:
        guess = f": about {window_for(lengths):,} tokens" if lengths else ""
        return Finding("pass", f"The draft gets a window that suits its samples' lengths{guess}.")
    trained = length_of(lengths) if lengths else settings.data.max_length
    if found := overreach(shape, trained, served_length(settings, case.target)):
        return Finding("warn", *found)
    return Finding("pass", f"{attends} Its samples have up to {trained:,}.")


def _extracted_lengths(case: PreflightContext) -> list[int]:
    split = case.prepared and case.prepared.training
    if not split:
        return []
    lengths: list[int] = split.index.ledger().sequences["length"].tolist()
    return lengths if len(lengths) >= min(_ENOUGH, len(split.ids)) else []
