"""How many tokens a draft attends to, and whether a server will ask it for more than it has learnt."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from eagle3pipe.drafts.eagle3.shape import Shape
from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.system.errors import Refusal

_BEYOND = 0.15  # of the training tokens, that `auto` leaves beyond the window; see docs/benchmarks.md
_STEP = 32  # automatic windows are multiples of this
_FAR = 4  # attending this many times the trained length gets a warning


def share_beyond(lengths: ArrayLike, window: int) -> float:
    """The share of these samples' tokens whose window does not reach their sample's beginning."""
    return float(np.maximum(np.subtract(lengths, window), 0).sum() / np.sum(lengths))


def window_for(lengths: Sequence[int]) -> int:
    """The window that `auto` chooses: the shortest that at most `_BEYOND` of the tokens outgrow.

    A short window costs acceptance on every prompt. But in a long context the window is always full, and the
    conversation's beginning is outside it. A draft copes with that only if enough of its training was like
    that.
    """
    array = np.array(lengths)
    windows = range(_STEP, max(lengths) + _STEP, _STEP)
    return windows[bisect_left(windows, True, key=lambda window: share_beyond(array, window) <= _BEYOND)]


def with_window(shape: Shape, draft: DraftSettings, train: TrainSettings, lengths: Sequence[int]) -> Shape:
    """The shape with the window of `draft.window`. `auto` needs the training samples' `lengths`."""
    window = draft.window
    if window == "auto":
        chooses = train.init_from is None and shape.takes_window and lengths
        window = window_for(lengths) if chooses else shape.window
    elif window is not None and not shape.takes_window:
        which = f"train.init_from={train.init_from} is" if train.init_from else "draft.kind=mla asks for"
        raise Refusal(
            f"draft.window={window} is set, but {which} an MLA draft, and no server gives those a window.",
            "Leave draft.window out, or train a Llama draft.",
        )
    if window is not None and window < train.ttt_steps:
        raise Refusal(
            f"A window of {window} is shorter than the train.ttt_steps={train.ttt_steps} draft positions.",
            f"Set draft.window to {train.ttt_steps} or more.",
        )
    return replace(shape, window=window)


def length_warning(shape: Shape, trained: int | None, served: int) -> tuple[str, str] | None:
    """A warning and its fix, if a server would make the draft attend much further than it has trained.

    `served` is the longest context and `trained` the samples' length, in tokens. That is None if it is
    unknown, as for a draft from elsewhere.
    """
    if trained is None or min(shape.window or served, served) < _FAR * trained:
        return None
    attends = f"a window of {shape.window:,} tokens" if shape.window else "no window"
    fix = "draft.window=auto" if shape.takes_window else "draft.kind=llama, which has a window"
    return (
        f"The draft has {attends} and hardly any of its samples exceed {trained:,} tokens, but it may be "
        f"served with contexts of {served:,}. So far beyond them, few of its tokens are accepted.",
        f"If your contexts are that long, train with {fix} (the same shards are used), or on longer samples. "
        "If not, say so with engine.flags.max_model_len.",
    )
