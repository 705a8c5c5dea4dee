"""The canary's checks on a share of the real samples.

The canary's own prompts are short and few. They never fill the cache, so the engine never splits or preempts
them, and it is then that states could get mixed up.
"""

import asyncio
from dataclasses import replace

import numpy as np

from eagle3pipe.engine.canary import CANDIDATES, MIN_AGREEMENT, Canary, describe_errors
from eagle3pipe.engine.client import Completion, Request
from eagle3pipe.engine.logits import WIDEST_NUCLEUS
from eagle3pipe.engine.pool import Pool
from eagle3pipe.engine.tolerance import Comparison
from eagle3pipe.system.units import counted

_ONE_IN = 32
_BY_CHANCE = 2  # unlikely tokens in one answer that a sound sampler may still choose


class WrongStates(Exception):
    """An engine that passed the canary has since given states that cannot be right."""


class WrongAnswers(WrongStates):
    """Its tokens cannot be right either."""


def is_audited(number: int, last: bool) -> bool:
    """Samples 1, 2, 4, 8, 16, 32 and every 32nd; and the last, so that no lasting fault goes unseen."""
    return last or number % _ONE_IN == 0 or _ONE_IN % number == 0


class Audit:
    def __init__(self, pool: Pool, canary: Canary) -> None:
        self._pool = pool
        self._canary = canary
        self._errors = np.empty((0, 2))
        self._cosines: list[np.ndarray] = []

    async def complete(self, request: Request) -> Completion:
        """As the pool's, and then checked: by its log-probabilities, and by a second prefill."""
        first = await self._pool.complete(replace(request, logprobs=CANDIDATES))
        first = replace(first, states=first.states.copy())  # frees its room in the hand-over folder
        second = await self._pool.complete(Request(request.prompt + first.answer[:-1], logprobs=CANDIDATES))
        _judge_tokens(request, first)
        errors = await asyncio.to_thread(self._judge_logprobs, first, second)
        comparison = await asyncio.to_thread(Comparison.of, [(first.states, second.states)])
        if fault := self._canary.tolerance.fault_in_sample(comparison, len(request.prompt)):
            raise WrongStates(f"its states and those of a second prefill disagree {fault}")
        self._errors = np.concatenate([self._errors, errors])
        self._cosines.append(comparison.medians)
        return first

    def _judge_logprobs(self, first: Completion, second: Completion) -> np.ndarray:
        """Returns the errors at the last token of each pass.

        A preempted request has its states computed anew. Only its last token's are sure to come from the pass
        that gave the log-probabilities. The others must fit them about as well as a second prefill's do.
        """
        canary = self._canary
        own = canary.head.logprob_errors([first])
        other = canary.head.logprob_errors([replace(first, states=second.states)])
        last = np.concatenate([own[-1:], canary.head.logprob_errors([second])])
        if len(last) and all(canary.logprob_fault(token[None]) for token in last):
            raise WrongStates(canary.logprob_fault(last))
        if len(own):
            off, rounding = own.mean(axis=0)
            other_off, _ = other.mean(axis=0)
            if not off <= canary.slack * rounding + 2 * other_off:
                raise WrongStates(
                    f"its log-probabilities are off by {off:.2g} from those of its states, and by only "
                    f"{other_off:.2g} from those of a second prefill"
                )
        return last

    @property
    def figures(self) -> str | None:
        if not self._cosines:
            return None
        lowest = ", ".join(f"{cosine:.3f}" for cosine in np.min(self._cosines, axis=0))
        return (
            f"The canary's checks passed on {counted(len(self._cosines), 'real sample')} too: "
            f"{describe_errors(self._errors)}; "
            f"a second prefill repeats their states with median cosines of at least {lowest}."
        )


def _judge_tokens(request: Request, completion: Completion) -> None:
    """Refuses tokens that the engine's own log-probabilities rule out. Preemption does not change those."""
    pairs = zip(completion.answer, completion.logprobs, strict=False)
    wrong = sum(not _could_be_chosen(token, candidates, request) for token, candidates in pairs)
    if wrong > max((1 - MIN_AGREEMENT) * len(completion.answer), _BY_CHANCE):
        raise WrongAnswers(
            f"{wrong} of its {len(completion.answer)} tokens are ones that the model would not choose"
        )


def _could_be_chosen(token: int, candidates: dict[int, float], request: Request) -> bool:
    own = candidates.get(token, -np.inf)
    logprobs = np.sort(list(candidates.values()))[::-1][:CANDIDATES]
    if not request.temperature:
        return bool(own >= logprobs[0])
    if request.temperature > 1:  # the many tokens that are not listed could then outweigh these
        return True
    weights = np.exp((logprobs - logprobs[0]) / request.temperature)
    # The others weigh most if they are all as likely as the last that is listed.
    others = max(1 - np.exp(logprobs).sum(), 0) * np.exp(-logprobs[-1]) * weights[-1]
    return bool(weights[logprobs > own].sum() / (weights.sum() + others) < min(request.top_p, WIDEST_NUCLEUS))
