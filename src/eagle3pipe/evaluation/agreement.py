"""Whether a server drafts what the replay says, draft by draft.

In 16 bits a server's answer soon leaves the stored one, and after that only averages could be compared.
So the server is given the prompt and a part of the stored answer, and is asked for a few tokens more. While
those are the stored ones, each of its drafts must be accepted exactly as far as the replay's.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from eagle3pipe.evaluation.figures import Replayed
from eagle3pipe.samples import Turn

PROBE_TOKENS = 16
_PLACES = 400  # that are probed, twice each
# Shares of the drafts that differ. docs/benchmarks.md has what was measured.
BY_ROUNDING, BY_WRONG_LAYERS = 0.03, 0.07
_SURE = 1.645  # standard errors, for 95% on one side

Verdict = Literal["agrees", "disagrees", "inconclusive"]


@dataclass(frozen=True)
class Probe:
    turn: int
    start: int  # tokens of the stored answer that were given
    answer: list[int]
    accepted: list[int]  # at each of the server's steps


def probe_starts(replayed: list[Replayed]) -> list[tuple[int, int]]:
    """Turns and starts, evenly spread. They come in neighbouring pairs, which draft at the same tokens and so
    show how well the server agrees with itself."""
    places = [
        (turn, start) for turn, each in enumerate(replayed) for start in range(0, each.before_loop - 1, 2)
    ]
    chosen = places[:: math.ceil(len(places) / _PLACES)]
    return [(turn, start + more) for turn, start in chosen for more in (0, 1)]


def _comparable(probe: Probe, stored: list[int]) -> Iterator[tuple[int, int, int]]:
    """For each draft on the stored answer: the token that it follows, how many of it were accepted, and
    for how many tokens after that the server's answer is still the stored one."""
    pairs = zip(probe.answer, stored[probe.start :], strict=False)
    shared = next((n for n, same in enumerate([*(a == b for a, b in pairs), False]) if not same))
    newest = 0
    for accepted in probe.accepted:
        if (ahead := shared - 1 - newest) < 1:
            return
        yield probe.start + newest, accepted, ahead
        newest += accepted + 1


def judge(
    probes: list[Probe], turns: list[Turn], replayed: list[Replayed], draft_tokens: int
) -> dict[str, Any]:
    """Drafts that both sides reject at once do not count: a useless draft would agree on all of those."""
    first: dict[tuple[int, int], tuple[int, int]] = {}
    with_replay, with_itself = [], []

    def compare(one: int, other: int, ahead: int) -> list[bool]:
        return [min(one, ahead) == min(other, ahead)] if one or other else []

    for probe in probes:
        stored = turns[probe.turn][1][: replayed[probe.turn].before_loop]
        for newest, accepted, ahead in _comparable(probe, stored):
            if earlier := first.get((probe.turn, newest)):
                with_itself += compare(accepted, earlier[0], min(ahead, earlier[1]))
            else:
                first[probe.turn, newest] = accepted, ahead
                with_replay += compare(
                    accepted, replayed[probe.turn].depths[newest], min(ahead, draft_tokens)
                )
    count, own = len(with_replay), sum(with_itself) / len(with_itself) if with_itself else 1.0
    low, high = _interval(count - sum(with_replay), count)
    verdict: Verdict = "inconclusive"
    if low > BY_ROUNDING + 2 * (1 - own):  # experts are not routed alike in any two passes
        verdict = "disagrees"
    elif high < BY_WRONG_LAYERS:
        verdict = "agrees"
    return {
        "verdict": verdict,
        "rate": sum(with_replay) / count if count else None,
        "drafts": count,
        "rate_with_itself": own if with_itself else None,
    }


def _interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's, for a share."""
    if not count:
        return 0, 1
    spread = _SURE * math.sqrt(hits * (count - hits) / count + _SURE**2 / 4)
    middle, total = hits + _SURE**2 / 2, count + _SURE**2
    return (middle - spread) / total, (middle + spread) / total
