"""Checks that answers from plain servers are this model's, before any of them is prefilled."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

import numpy as np

from eagle3pipe.engine.client import Request, RequestFailed
from eagle3pipe.engine.logits import Head
from eagle3pipe.engine.pool import Pool
from eagle3pipe.engine.shortfall import Shortfall
from eagle3pipe.samples import Tokens, supervised_spans
from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import STAGES
from eagle3pipe.states import States
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.split import Split
from eagle3pipe.store.unanswered import answer_files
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
            if not (verdict := await _Examiner(pool, head, split).judge(answers, server)):
                continue
            passed, said = verdict
            if passed or CHECK in waived:
                answers.accept(server)
                what = (
                    "are this model's" if passed else "do not fit this model, and are accepted as you asked"
                )
                log.log(logging.INFO if passed else logging.WARNING, "The answers %s: %s.", what, said)
            else:
                answers.refute(server, said)
                faults.append(said)
    if faults:
        raise refutation(faults)


class _Examiner:
    """One request at a time, since whole samples' states pass through the hand-over folder."""

    def __init__(self, pool: Pool, head: Head, split: Split) -> None:
        self._pool, self._head, self._split = pool, head, split

    async def judge(self, answers: Answers, server: str) -> tuple[bool, str] | None:
        """Whether they pass, and the figures. None if the engine fails on them, which sets them aside."""
        written = ids = answers.unverified_ids(server)
        for other in set(answers.unverified_servers()) - {server}:  # it wrote other turns of some
            alone = ids[~ids.among(answers.unverified_ids(other))]
            ids = alone if len(alone) else ids
        stored = filter(None, map(answers.get, ids[_spread(len(ids), SAMPLES)]))
        sequences = [answer.sequences[-1] for answer in stored]
        if (found := await self._shortfall(sequences, self._as_stored)) is None:
            if len(written) > len(sequences):
                raise RequestFailed(f"it fails on {counted(len(sequences), 'answer')} of {server}")
            return None
        own = None if found.mean <= found.limit() else await self._shortfall(sequences, self._answered_anew)
        limit = found.limit(own)
        return found.mean <= limit, (
            f"in {counted(found.tokens, 'token')} from the {counted(len(written), 'answer')} of {server}, "
            f"a token is on average {found.mean:.3f} nats less likely than the model's own choice, and the "
            f"limit is {limit:.3f}"
        )

    async def _shortfall(
        self, sequences: list[Tokens], make: Callable[[Tokens], Awaitable[Tokens]]
    ) -> Shortfall | None:
        states, tokens = list[States](), list[int]()
        for sequence in sequences:
            try:
                made = await make(sequence)
                if not len(places := np.flatnonzero(made.loss_mask[1:])):
                    continue
                places = places[_spread(len(places), TOKENS_EACH)]
                prefill = await self._pool.complete(Request(made.input_ids[:-1]))
            except RequestFailed:
                continue
            states.append(prefill.states[places, -1])
            tokens += [made.input_ids[place + 1] for place in places]
            del prefill
        if not tokens:
            return None
        sampling = self._split.sampling.temperature, self._split.sampling.top_p
        return await asyncio.to_thread(self._head.shortfall, np.concatenate(states), tokens, *sampling)

    async def _as_stored(self, sequence: Tokens) -> Tokens:
        """Cut to data.max_length, since an answer written under a higher one may not fit the engine."""
        most = self._split.sampling.max_length
        return Tokens(sequence.input_ids[:most], sequence.loss_mask[:most])

    async def _answered_anew(self, sequence: Tokens) -> Tokens:
        sampling, stop = self._split.sampling, tuple(self._split.samples.stop_token_ids)
        prompt = sequence.input_ids[
            : min(supervised_spans(sequence.loss_mask)[0][0], sampling.max_length - 1)
        ]
        most, seed = min(sampling.room_after(prompt), TOKENS_EACH), sum(prompt) % 2**31
        request = Request(prompt, most, sampling.temperature, sampling.top_p, seed, stop)
        answer = (await self._pool.complete(request)).answer
        return Tokens(prompt + answer, [0] * len(prompt) + [1] * len(answer))


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
