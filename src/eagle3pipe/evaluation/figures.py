"""From replayed answers to acceptance lengths, each with its interval and its count, and to examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from eagle3pipe.drafts.acceptance import drafts_in
from eagle3pipe.samples import Turn
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_if_whole, write_json

MOST_DRAFT_TOKENS = 7  # that are always replayed
FEWEST_PROMPTS = 5  # for an interval: one of two equal drafts wins on so many in a row once in 32 times
_RESAMPLES = 2000
_SHORTEST_CONTEXT = 128

Figures = dict[str, Any]
AcceptedBySample = dict[str, list[int]]  # by sample, the accepted tokens of each draft


@dataclass(frozen=True)
class Replayed:
    """One request to a server."""

    sample_id: str
    prompt_tokens: int
    depths: list[int]  # see `depths_of`
    before_loop: int  # tokens of the answer
    digest: str = ""  # of all of them

    @property
    def loops(self) -> bool:
        return self.before_loop <= len(self.depths)

    def drafts(self, draft_tokens: int) -> Iterator[tuple[int, int]]:
        """As `drafts_in`, up to its loop."""
        return drafts_in(self.depths[: self.before_loop - 1], draft_tokens)


def save_replayed(path: Path, answers: list[Replayed]) -> None:
    rows = [vars(each) | {"depths": " ".join(map(str, each.depths))} for each in answers]
    write_json(path, {"answers": rows})


def load_replayed(path: Path) -> list[Replayed] | None:
    stored = read_if_whole(path)
    if not stored or not stored["answers"]:
        return None
    return [Replayed(**row | {"depths": list(map(int, row["depths"].split()))}) for row in stored["answers"]]


def summarise(answers: list[Replayed], draft_tokens: int) -> Figures:
    by_sample = accepted_by_sample(answers, draft_tokens)
    if not by_sample:
        raise Refusal(
            "No evaluation prompt has an answer of two tokens or more, so there is nothing to draft.",
            "Give other prompts in evaluate.path, or raise data.max_length.",
        )
    runs = np.concatenate(list(by_sample.values()))
    shares = _resampled_shares(by_sample, draft_tokens)
    by_context = _grouped(answers, draft_tokens, _context_range)
    counts = sorted({*range(1, MOST_DRAFT_TOKENS + 1), draft_tokens})
    return _length(by_sample, draft_tokens) | {
        "acceptance_by_position": [float((runs > position).mean()) for position in range(draft_tokens)],
        "confidence_interval_by_position": [_interval(each, len(by_sample), 0, 1) for each in shares.T],
        "samples": len({each.sample_id for each in answers}),
        "tokens": sum(each.before_loop for each in answers),
        "accepted": int(runs.sum()),
        "draft_tokens": draft_tokens,
        "by_context_length": {
            f"{low}-{high}": _length(by_context[low, high], draft_tokens) for low, high in sorted(by_context)
        },
        "by_draft_tokens": {
            str(count): _length(accepted_by_sample(answers, count), count) for count in counts
        },
        "looping": _looping(answers, draft_tokens),
    }


def _context_range(answer: Replayed, newest: int) -> tuple[int, int]:
    """The range between two powers of two that holds the length of a draft's context."""
    length = answer.prompt_tokens + newest + 1
    if length < _SHORTEST_CONTEXT:
        return 0, _SHORTEST_CONTEXT - 1
    end = 2 ** length.bit_length()
    return end // 2, end - 1


def by_source(answers: list[Replayed], sources: Mapping[str, str], draft_tokens: int) -> dict[str, Figures]:
    """The largest first."""
    groups = _grouped(answers, draft_tokens, lambda answer, _: sources[answer.sample_id])
    names = sorted(groups, key=lambda name: (-len(groups[name]), name))
    return {name: _length(groups[name], draft_tokens) for name in names}


def acceptance_length(answers: list[Replayed], draft_tokens: int) -> float:
    runs = [accepted for answer in answers for _, accepted in answer.drafts(draft_tokens)]
    return 1 + sum(runs) / max(len(runs), 1)


def paired(ours: list[Replayed], theirs: list[Replayed], draft_tokens: int) -> Figures:
    """By how much one draft is ahead of another."""
    return lead(
        accepted_by_sample(ours, draft_tokens), accepted_by_sample(theirs, draft_tokens), draft_tokens
    )


def lead(first: AcceptedBySample, second: AcceptedBySample, draft_tokens: int) -> Figures:
    """Both are resampled on the same prompts, so that what makes a prompt easy or hard cancels out."""
    both = sorted(first.keys() & second.keys())
    sides = [{sample_id: side[sample_id] for sample_id in both} for side in (first, second)]
    means = [float(np.concatenate(list(side.values())).mean()) for side in sides]
    ahead, behind = (_resampled_shares(side, draft_tokens).sum(axis=1) for side in sides)
    interval = _interval(ahead - behind, len(both), -draft_tokens, draft_tokens)
    return {"difference": means[0] - means[1], "difference_interval": interval, "samples": len(both)}


def accepted_by_sample(answers: Iterable[Replayed], draft_tokens: int) -> AcceptedBySample:
    return _grouped(answers, draft_tokens, lambda *_: None).get(None, {})


def _grouped(
    answers: Iterable[Replayed], draft_tokens: int, group_of: Callable[[Replayed, int], Any]
) -> dict[Any, AcceptedBySample]:
    groups: dict[Any, AcceptedBySample] = {}
    for answer in answers:
        for newest, accepted in answer.drafts(draft_tokens):
            groups.setdefault(group_of(answer, newest), {}).setdefault(answer.sample_id, []).append(accepted)
    return groups


def _length(by_sample: AcceptedBySample, draft_tokens: int) -> Figures:
    runs = np.concatenate(list(by_sample.values()))
    lengths = 1 + _resampled_shares(by_sample, draft_tokens).sum(axis=1)
    interval = _interval(lengths, len(by_sample), 1, 1 + draft_tokens)
    counts = {"samples": len(by_sample), "drafts": len(runs)}
    return {"acceptance_length": 1 + float(runs.mean()), "confidence_interval": interval, **counts}


def _interval(resampled: npt.NDArray[np.float64], prompts: int, least: float, most: float) -> list[float]:
    """For 95%. Resampling few prompts understates their spread, so it is widened as by Student's t."""
    if prompts < FEWEST_PROMPTS:
        return [least, most]
    freedom = prompts - 1
    student = 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3  # Fisher's series
    low, middle, high = np.quantile(resampled, (0.025, 0.5, 0.975))
    reach = np.array([low - middle, high - middle]) * student / 1.96 * (prompts / freedom) ** 0.5
    return [float(each) for each in np.clip(middle + reach, least, most)]


def _looping(answers: list[Replayed], draft_tokens: int) -> Figures:
    loops = [each.depths[each.before_loop - 1 :] for each in answers if each.loops]
    runs = [accepted for depths in loops for _, accepted in drafts_in(depths, draft_tokens)]
    length = 1 + sum(runs) / len(runs) if runs else None
    return {"answers": len(loops), "tokens": sum(map(len, loops)), "acceptance_length": length}


def _resampled_shares(by_sample: AcceptedBySample, draft_tokens: int) -> npt.NDArray[np.float64]:
    """Acceptance by position, [resamples, positions]. Draws whole samples, whose drafts are alike.

    The draws depend on the number of samples alone, which is what pairs two drafts.
    """
    # [samples, 1 + positions]: the drafts with at least 0, 1, ... accepted tokens
    least = np.arange(draft_tokens + 1)
    counts = np.array([(np.array(runs)[:, None] >= least).sum(axis=0) for runs in by_sample.values()])
    size = len(counts)
    sums = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), _RESAMPLES) @ counts
    return sums[:, 1:] / sums[:, :1]


def readable_example(
    turn: Turn, replayed: Replayed, draft_tokens: int, decode: Callable[[list[int]], str]
) -> dict[str, Any]:
    """A prompt and its answer as text. The answer is in pieces, each with whether it came from the draft."""
    prompt, answer = turn
    marks = [False]
    for _, accepted in drafts_in(replayed.depths, draft_tokens):
        marks += [True] * accepted + [False]
    pieces: list[tuple[str, bool]] = []
    start = 0
    shown = ""
    for end, mark in enumerate(marks[: len(answer)], 1):
        text = decode(answer[start:end])
        if text.endswith("\ufffd") and end < len(answer):  # a character that the next token completes
            continue
        pieces.append((text[len(shown) :], mark))
        # Decoding goes on from a whole token, since some tokenizers drop the space at the start of a text.
        start = end - 1 if "\ufffd" not in decode(answer[end - 1 : end]) else start
        shown = decode(answer[start:end])
    return {"prompt": decode(prompt), "answer": pieces}
