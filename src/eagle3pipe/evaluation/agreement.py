"""Whether a server drafts what the replay says, draft by draft.

In 16 bits a server's answer soon leaves the stored one, and after that only averages could be compared.
So the server is given the prompt and a part of the stored answer, and is asked for a few tokens more. While
those are the stored ones, each of its drafts must be accepted exactly as far as the replay's.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

from eagle3pipe.drafts.acceptance import before_loop
from eagle3pipe.evaluation.figures import AcceptedBySample, Figures, Replayed, accepted_by_sample, lead
from eagle3pipe.samples import Turn
from eagle3pipe.system.files import fingerprint

PROBE_TOKENS = 16
_PLACES = 400  # that are probed, twice each
# Shares of the drafts that differ. docs/benchmarks.md has what was measured.
BY_ROUNDING = 0.03
BY_WRONG_LAYERS = 0.07
_SURE = 1.645  # standard errors, for 95% on one side
_APART = 0.05  # accepted tokens for each draft, by which served and replayed may differ without a warning
_TO_CHECK = "vLLM's version and engine.args, and measure again with redo=evaluate."


@dataclass(frozen=True)
class Probe:
    turn: int
    start: int  # tokens of the stored answer that were given
    shared: int  # tokens of the server's answer, before it leaves the stored one
    accepted: list[int]  # at each of the server's steps


def probe_starts(replayed: list[Replayed]) -> list[tuple[int, int]]:
    """Turns and starts, evenly spread. They come in neighbouring pairs, which draft at the same tokens and so
    show how well the server agrees with itself."""
    places = [
        (turn, start) for turn, each in enumerate(replayed) for start in range(0, each.before_loop - 1, 2)
    ]
    chosen = places[:: math.ceil(len(places) / _PLACES)]
    return [(turn, start + more) for turn, start in chosen for more in (0, 1)]


def without_tokens(trial: dict[str, Any], turns: list[Turn], replayed: list[Replayed]) -> dict[str, Any]:
    """Return what `compare` needs of a server's replies. It may outlive the data, since it quotes nothing."""
    replies = [
        {
            "digest": fingerprint(each["answer"]),
            "before_loop": before_loop(each["answer"]),
            "accepted": each["accepted"],
        }
        for each in trial["replies"]
    ]
    probes = []
    # A trial without the draft has no probes.
    for (turn, start), reply in zip(probe_starts(replayed), trial["probes"], strict=False):
        stored = turns[turn][1][start : replayed[turn].before_loop]
        shared = sum(takewhile(bool, map(operator.eq, reply["answer"], stored)))
        probes.append({"shared": shared, "accepted": reply["accepted"]})
    return {"replies": replies, "probes": probes, "rates": trial["rates"]}


def _comparable(probe: Probe) -> Iterator[tuple[int, int, int]]:
    """For each draft on the stored answer: the token that it follows, how many of it were accepted, and
    for how many tokens after that the server's answer is still the stored one."""
    newest = 0
    for accepted in probe.accepted:
        ahead = probe.shared - 1 - newest
        if ahead < 1:
            return
        yield probe.start + newest, accepted, ahead
        newest += accepted + 1


def judge(probes: list[Probe], replayed: list[Replayed], draft_tokens: int) -> dict[str, Any]:
    """Drafts that both sides reject at once do not count: a useless draft would agree on all of those."""
    first: dict[tuple[int, int], tuple[int, int]] = {}
    with_replay: list[bool] = []
    with_itself: list[bool] = []

    def note(outcomes: list[bool], one: int, other: int, ahead: int) -> None:
        if one or other:
            outcomes.append(min(one, ahead) == min(other, ahead))

    for probe in probes:
        for newest, accepted, ahead in _comparable(probe):
            if earlier := first.get((probe.turn, newest)):
                note(with_itself, accepted, earlier[0], min(ahead, earlier[1]))
            else:
                first[probe.turn, newest] = accepted, ahead
                note(with_replay, accepted, replayed[probe.turn].depths[newest], min(ahead, draft_tokens))
    count = len(with_replay)
    own = sum(with_itself) / len(with_itself) if with_itself else 1.0
    low, high = _interval(count - sum(with_replay), count)
    verdict = "inconclusive"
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
    middle = hits + _SURE**2 / 2
    total = count + _SURE**2
    return (middle - spread) / total, (middle + spread) / total


def compare(
    drafted: dict[str, Any],
    plain: dict[str, Any],
    replayed: list[Replayed],
    draft_tokens: int,
    temperature: float,
) -> Figures:
    """`served` of evaluation.json, from the trials with the draft and without it."""
    replies = drafted["replies"]
    kept = [each["before_loop"] for each in replies]
    by_sample: AcceptedBySample = {}
    for each, length, stored in zip(replies, kept, replayed, strict=True):
        for run in _runs(each["accepted"], length):
            by_sample.setdefault(stored.sample_id, []).append(run)
    runs = list(chain(*by_sample.values()))
    starts = zip(probe_starts(replayed), drafted["probes"], strict=True)
    probes = [Probe(*start, **reply) for start, reply in starts]
    agreement = judge(probes, replayed, draft_tokens)
    pairs = zip(replies, plain["replies"], strict=True)
    identical = sum(ours["digest"] == theirs["digest"] for ours, theirs in pairs)
    warnings = _probe_warnings(agreement) or _length_warnings(by_sample, replayed, draft_tokens)
    agrees = not warnings
    if identical < len(replayed) and not temperature:
        warnings.append(
            f"{len(replayed) - identical} of {len(replayed)} answers differ from those without the draft. In "
            "16 bits that is expected, since rounding depends on the batch; in float32 it is a fault."
        )
    rates = {
        streams: {"tokens_per_second": rate, "tokens_per_second_without_draft": plain["rates"][streams]}
        for streams, rate in drafted["rates"].items()
    }
    positions = range(draft_tokens)
    return {
        "acceptance_length": 1 + sum(runs) / len(runs),
        "acceptance_by_position": [sum(run > position for run in runs) / len(runs) for position in positions],
        "samples": len({each.sample_id for each in replayed}),
        "answers": len(replayed),
        "tokens": sum(kept),
        "drafts": len(runs),
        "accepted": sum(runs),
        **rates["1"],
        **{f"batched_{name}": rate for name, rate in rates[max(rates, key=int)].items()},
        "by_streams": rates,
        "identical_answers": identical,
        "agrees": agrees,
        "agreement": agreement,
        "warnings": warnings,
    }


def _runs(accepted: list[int], length: int) -> list[int]:
    """The accepted counts within `length` tokens. vLLM also counts what it accepts past the answer's end."""
    runs = []
    left = length - 1
    for run in accepted:
        if left > 0:
            runs.append(min(run, left))
            left -= run + 1
    return runs


def _probe_warnings(agreement: dict[str, Any]) -> list[str]:
    found = "no proposal could be compared"
    if count := agreement["drafts"]:
        found = f"{agreement['rate']:.1%} of {count:,} proposals were accepted as in the replay"
    if agreement["verdict"] == "disagrees":
        return [
            f"THE SERVED DRAFT DISAGREES WITH THE REPLAY: only {found}. Trust the served figure. vLLM gives "
            "the draft other layers than the replay does, or computes it differently: check the layer ids in "
            f"its config.json, {_TO_CHECK}"
        ]
    if agreement["verdict"] == "agrees":
        return []
    own = agreement["rate_with_itself"] or 1
    why = (
        f"The server agrees with itself on only {own:.1%}, so wrong layers would not stand out."
        if 1 - own > BY_ROUNDING
        else "That is too few to rule out wrong layers; raise evaluate.max_samples."
    )
    return [f"The comparison with the replay is inconclusive: {found}. {why}"]


def _length_warnings(served: AcceptedBySample, replayed: list[Replayed], draft_tokens: int) -> list[str]:
    """The probes are greedy and short, so they miss a server that goes wrong in whole or sampled answers."""
    stored = accepted_by_sample(replayed, draft_tokens)
    if served.keys().isdisjoint(stored):
        return []
    found = lead(served, stored, draft_tokens)
    low, high = found["difference_interval"]
    if low < _APART and high > -_APART:
        return []
    return [
        f"The served acceptance length differs from the replay's by {found['difference']:+.3f} (95%: "
        f"{low:+.3f} to {high:+.3f}), although single greedy proposals agree. With the draft, vLLM writes "
        f"other answers than the target did in extraction: check {_TO_CHECK}"
    ]
