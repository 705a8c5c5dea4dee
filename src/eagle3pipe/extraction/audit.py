"""The canary's checks on a share of the real samples.

The canary's own prompts are short and few. They never fill the cache, so the engine never splits or preempts
them, and it is then that states could get mixed up.
"""

import asyncio
from dataclasses import replace

import numpy as np

from eagle3pipe.engine.canary import CANDIDATES, Canary, describe_errors
from eagle3pipe.engine.client import Completion, Request
from eagle3pipe.engine.likeness import Comparison
from eagle3pipe.engine.pool import Pool

_ONE_IN = 32


class WrongStates(Exception):
    """An engine that passed the canary has since given states that cannot be right."""


def is_audited(number: int, last: bool) -> bool:
    """Samples 1, 2, 4, 8, 16, 32 and every 32nd; and the last, so that no lasting fault goes unseen."""
    return last or number % _ONE_IN == 0 or _ONE_IN % number == 0


class Audit:
    def __init__(self, pool: Pool, canary: Canary) -> None:
        self._pool = pool
        self._canary = canary
        self._errors = np.empty((0, 2))  # only the extremes are kept
        self._cosines: list[np.ndarray] = []

    async def complete(self, request: Request) -> Completion:
        """As the pool's, and then checked: by its log-probabilities, and by a second prefill."""
        first = await self._pool.complete(replace(request, logprobs=CANDIDATES))
        first = replace(first, states=first.states.copy())  # frees its room in the hand-over folder
        second = await self._pool.complete(Request(request.prompt + first.answer[:-1], logprobs=CANDIDATES))
        errors = await asyncio.to_thread(self._judge_logprobs, first, second)
        comparison = await asyncio.to_thread(Comparison.of, [(first.states, second.states)])
        if fault := self._canary.likeness.fault_in_sample(comparison):
            raise WrongStates(f"its states and those of a second prefill disagree {fault}")
        if len(seen := np.concatenate([self._errors, errors])):
            self._errors = seen[[seen[:, 0].argmax(), (seen[:, 0] / seen[:, 1]).argmax()]]
        self._cosines.append(comparison.medians)
        return first

    def _judge_logprobs(self, first: Completion, second: Completion) -> np.ndarray:
        """Returns the errors at the last token of each pass.

        A preempted request has its states computed anew. Only its last token's are sure to come from the pass
        that gave the log-probabilities. The others must fit them about as well as a second prefill's do.
        """
        errors_of = self._canary.head.logprob_errors
        own, other = errors_of([first]), errors_of([replace(first, states=second.states)])
        last = np.concatenate([own[-1:], errors_of([second])])
        faults = [self._canary.logprob_fault(token[None]) for token in last]
        if faults and all(faults):
            raise WrongStates(self._canary.logprob_fault(last))
        if (
            len(own)
            and not own[:, 0].mean() <= self._canary.slack * own[:, 1].mean() + 2 * other[:, 0].mean()
        ):
            raise WrongStates(
                f"its log-probabilities are off by {own[:, 0].mean():.2g} from those of its states, and by "
                f"only {other[:, 0].mean():.2g} from those of a second prefill"
            )
        return last

    @property
    def figures(self) -> str | None:
        if not self._cosines:
            return None
        lowest = ", ".join(f"{cosine:.3f}" for cosine in np.min(self._cosines, axis=0))
        return (
            f"The engine passed on {len(self._cosines):,} real samples too: {describe_errors(self._errors)}; "
            f"a second prefill repeats their states with median cosines of at least {lowest}."
        )
