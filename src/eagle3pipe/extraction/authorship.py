"""Checks that answers from plain servers are this model's, before any of them is prefilled."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from eagle3pipe.engine.client import Request, RequestFailed
from eagle3pipe.engine.logits import Head, Shortfall
from eagle3pipe.engine.pool import Pool
from eagle3pipe.samples import Tokens, supervised_spans
from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import STAGES
from eagle3pipe.states import States
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.split import Split, answer_files
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)

CHECK = "stored_answers"  # of preflight, which repeats the verdict; waiving it accepts the answers
SAMPLES, TOKENS_EACH = 32, 128  # of each server, spread over its answers and over their lengths


def refutation(faults: list[str]) -> Refusal:
    return Refusal(
        f"Stored answers are not this model's: {'; '.join(faults)}. They are kept, and are not trained on.",
        "If that server had another model, add redo=extract, which deletes its answers and has them written "
        f"again. If you want a draft for just these answers, accept them with 'preflight.waive=[{CHECK}]'.",
    )


def discards_refuted(settings: Settings) -> bool:
    """Whether this command deletes answers that failed the check: only if it also has them written again."""
    extracts = STAGES.index(settings.until) >= STAGES.index("extract")
    return settings.redo == "extract" and extracts and CHECK not in settings.preflight.waive


def forget_refuted(splits: list[Split]) -> None:
    if count := sum(answers.forget_refuted() for _, answers in answer_files(splits)):
        log.warning("Deleted %s that did not come from this model.", counted(count, "answer"))


async def verify_answers(pool: Pool, head: Head, splits: list[Split], waived: Collection[str]) -> None:
    """Check the answers that are new since the last check. The engine must have passed the canary."""
    faults = []
    for split, answers in answer_files(splits):
        for server in answers.unverified_servers():
            verdict = await _judge(pool, head, split, answers, server)
            if verdict is None:
                continue
            passed, figures = verdict
            if passed:
                answers.accept(server)
                log.info("The answers are this model's: %s.", figures)
            elif CHECK in waived:
                answers.accept(server)
                log.warning("The answers do not fit this model, and are accepted as you asked: %s.", figures)
            else:
                answers.refute(server, figures)
                faults.append(figures)
    if faults:
        raise refutation(faults)


async def _judge(
    pool: Pool, head: Head, split: Split, answers: Answers, server: str
) -> tuple[bool, str] | None:
    """Whether they pass, and the figures. None if the engine fails on them, which sets them aside."""
    written = ids = answers.unverified_ids(server)
    for other in set(answers.unverified_servers()) - {server}:  # it wrote other turns of some
        alone = ids[~ids.among(answers.unverified_ids(other))]
        ids = alone if len(alone) else ids
    stored = filter(None, map(answers.get, ids[_spread(len(ids), SAMPLES)]))
    sequences = [answer.sequences[-1] for answer in stored]
    found = await _shortfall(pool, head, split, sequences)
    if found is None:
        if len(written) > len(sequences):
            raise RequestFailed(f"it fails on {counted(len(sequences), 'answer')} of {server}")
        return None
    limit = found.limit()
    if found.mean > limit:
        anew = await _answered_anew(pool, split, sequences)
        limit = found.limit(own=await _shortfall(pool, head, split, anew))
    return found.mean <= limit, (
        f"in {counted(found.tokens, 'token')} from the {counted(len(written), 'answer')} of {server}, "
        f"a token is on average {found.mean:.3f} nats less likely than the model's own choice, and the "
        f"limit is {limit:.3f}"
    )


async def _shortfall(pool: Pool, head: Head, split: Split, sequences: list[Tokens]) -> Shortfall | None:
    """One request at a time, since whole samples' states pass through the hand-over folder."""
    sampling = split.sampling
    states: list[States] = []
    tokens: list[int] = []
    for sequence in sequences:
        # An answer that was written under a higher data.max_length may not fit the engine.
        input_ids = sequence.input_ids[: sampling.max_length]
        places = np.flatnonzero(sequence.loss_mask[1 : sampling.max_length])
        if not len(places):
            continue
        places = places[_spread(len(places), TOKENS_EACH)]
        with suppress(RequestFailed):
            states.append((await pool.complete(Request(input_ids[:-1]))).states[places, -1])
            tokens += [input_ids[place + 1] for place in places]
    if not tokens:
        return None
    last = np.concatenate(states)
    return await asyncio.to_thread(head.shortfall, last, tokens, sampling.temperature, sampling.top_p)


async def _answered_anew(pool: Pool, split: Split, sequences: list[Tokens]) -> list[Tokens]:
    """Return the first prompt of each with the engine's own answer."""
    sampling = split.sampling
    stop = tuple(split.samples.stop_token_ids)
    anew = []
    for sequence in sequences:
        start, _ = supervised_spans(sequence.loss_mask)[0]
        prompt = sequence.input_ids[: min(start, sampling.max_length - 1)]
        most = min(sampling.room_after(prompt), TOKENS_EACH)
        request = Request(prompt, most, sampling.temperature, sampling.top_p, sum(prompt) % 2**31, stop)
        with suppress(RequestFailed):
            answer = (await pool.complete(request)).answer
            anew.append(Tokens(prompt + answer, [0] * len(prompt) + [1] * len(answer)))
    return anew


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
