"""A server's decode loop, replayed on an answer that is already written.

Accuracy averaged over all tokens oversells a draft: a server skips the easy stretches that it has
accepted, and starts each draft just where the last one failed.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

# An answer loops if it ends with the same tokens at least so often in a row, over at least so many tokens.
_LOOP_REPEATS = 3
_LOOP_TOKENS = 48


def depths_of(answer: npt.ArrayLike, proposals: npt.NDArray[np.integer]) -> list[int]:
    """For each token but the last, how many of the proposals after it are right before the first mistake.

    `proposals[i]` is the draft that follows `answer[i]`. Any number of draft tokens up to its length can be
    replayed from the result.
    """
    tokens = np.asarray(answer, np.int64)
    count = proposals.shape[1]
    padded = np.pad(tokens, (0, count), constant_values=-1)
    truth = padded[np.arange(1, len(tokens))[:, None] + np.arange(count)]  # [tokens - 1, count]
    return (proposals[: len(truth)] == truth).cumprod(axis=1).sum(axis=1).tolist()


def drafts_in(depths: Sequence[int], draft_tokens: int) -> Iterator[tuple[int, int]]:
    """Each draft that a server would make: the token that it follows, and how many of it are accepted.

    The first token comes from the prefill, undrafted. After that each draft yields its accepted
    tokens and one of the target's own, and a draft is made as long as a token is still to come.
    """
    newest = 0
    while newest < len(depths):
        accepted = min(depths[newest], draft_tokens)
        yield newest, accepted
        newest += accepted + 1


def before_loop(answer: npt.ArrayLike) -> int:
    """How many tokens come before the answer gets stuck repeating itself: all of them, if it never does.

    Any draft gets a loop right, so one long loop would outweigh many real answers.
    """
    tokens = np.asarray(answer)
    length = kept = len(tokens)
    periods = 1 + np.flatnonzero(tokens[-2::-1][: length // _LOOP_REPEATS] == tokens[-1:])
    for period in periods.tolist():
        breaks = np.flatnonzero(tokens[period:] != tokens[:-period])
        start = int(breaks[-1]) + 1 if len(breaks) else 0
        if length - start >= max(_LOOP_REPEATS * period, _LOOP_TOKENS):
            kept = min(kept, start + period + 1)
    return kept
