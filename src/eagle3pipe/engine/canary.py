"""The canary: a test, after every start or attach, that an engine gives the states that training expects.

It can check the middle layers only against stored states or another replica's, since nothing but an engine
knows what they should hold.
"""

import asyncio
from dataclasses import dataclass, field

import numpy as np

from eagle3pipe.engine.client import Client, Completion, Request
from eagle3pipe.engine.logits import Head
from eagle3pipe.engine.pool import Pool
from eagle3pipe.engine.tolerance import Comparison, StateTolerance
from eagle3pipe.states import States
from eagle3pipe.system.errors import Refusal, StatesInDoubt

PROMPTS = 4
ANSWER_TOKENS = 12
CANDIDATES = 10  # for each token, whose log-probabilities are compared
KNOWN_TOKENS = 256
MIN_AGREEMENT = 0.9
_USUAL_MIN_COSINE = 0.99

KnownStates = list[tuple[list[int], States]]  # tokens, and the states that were found for them before


@dataclass
class CanaryResult:
    figures: list[str] = field(default_factory=list)
    faults: list[Refusal] = field(default_factory=list)  # the most telling first
    known: KnownStates = field(default_factory=list)  # what the next replica is compared with


@dataclass(frozen=True)
class Canary:
    head: Head
    tolerance: StateTolerance

    async def examine(
        self, client: Client, prompts: list[list[int]], known: KnownStates, temperature: float, top_p: float
    ) -> CanaryResult:
        """Makes all of its requests whatever it finds, so that dummy weights can rehearse them."""
        pool = Pool([client], prompts[0])
        result = CanaryResult()
        greedy = [Request(prompt, ANSWER_TOKENS, logprobs=CANDIDATES) for prompt in prompts]
        batched = await asyncio.gather(*map(pool.complete, greedy))
        await asyncio.to_thread(self._judge_last_layer, result, batched)
        if temperature:  # sampling runs other kernels, which also serve greedy requests in the same batch
            sampled = [
                Request(prompt, ANSWER_TOKENS, temperature, top_p, seed, logprobs=CANDIDATES)
                for seed, prompt in enumerate(prompts)
            ]
            mixed = await asyncio.gather(*map(pool.complete, sampled + greedy))
            await asyncio.to_thread(self._judge_sampler, result, mixed, temperature, top_p)
        decoded = [
            (prompt + each.answer[:-1], each.states) for prompt, each in zip(prompts, batched, strict=True)
        ]
        pairs = list(zip(await _prefill_again(pool, decoded), map(len, prompts), strict=True))
        read = Comparison.of([(first[:end], second[:end]) for (first, second), end in pairs])
        written = Comparison.of([(first[end - 1 :], second[end - 1 :]) for (first, second), end in pairs])
        result.figures.append(f"prefill repeats its answers' states with median cosines of {written}")
        if fault := self.tolerance.fault(read) or self.tolerance.fault(written):
            fix = "Check its kernels and quantization flags."
            result.faults.append(Refusal(f"batched and single requests disagree {fault}.", fix))
        if known:
            stored = Comparison.of(await _prefill_again(pool, known))
            result.figures.append(f"and earlier states with {stored}")
            if fault := self.tolerance.fault(stored, written):
                cause = f"its states and those stored earlier or given by another replica disagree {fault}."
                fix = (
                    f"All must come from the same model and from layers {self.tolerance.layer_ids}, counted "
                    "as vLLM counts them. If the stored ones are at fault, redo=extract prefills them anew."
                )
                result.faults.append(StatesInDoubt(cause, fix))
        result.known = known or decoded
        return result

    @property
    def slack(self) -> float:
        """A lowered engine.min_cosine allows more for log-probabilities too."""
        return max((1 - self.tolerance.min_cosine) / (1 - _USUAL_MIN_COSINE), 1)

    def logprob_fault(self, errors: np.ndarray) -> str | None:
        """What is wrong with the `errors` from `Head.logprob_errors`, if too many exceed rounding."""
        off, rounding = errors.T
        wrong = ~(off <= self.slack * rounding)  # NaN is wrong too
        if wrong.sum() <= (1 - MIN_AGREEMENT) * len(errors):
            return None
        return (
            f"for {wrong.sum()} of {len(errors)} tokens its log-probabilities are not those of its last "
            f"state (off by {off[wrong].mean():.2g}, where rounding explains {rounding[wrong].mean():.2g})"
        )

    def _judge_last_layer(self, result: CanaryResult, greedy: list[Completion]) -> None:
        agreement = self.head.agreement(greedy)
        errors = self.head.logprob_errors(greedy)
        result.figures += [f"its last state predicts {agreement:.0%} of its tokens", describe_errors(errors)]
        fault = self.logprob_fault(errors)
        if agreement < MIN_AGREEMENT:
            fault = f"its last state, through norm and head, predicts only {agreement:.0%} of its own tokens"
        if fault:
            fix = (
                f"The last layer it captures must be {self.tolerance.layer_ids[-1]}, before the final norm. "
                "Use the tested vLLM (scripts/install-engine), and check that it serves this model."
            )
            result.faults.append(Refusal(f"{fault}.", fix))

    def _judge_sampler(
        self, result: CanaryResult, mixed: list[Completion], temperature: float, top_p: float
    ) -> None:
        sampled, greedy = mixed[: len(mixed) // 2], mixed[len(mixed) // 2 :]
        agreement = min(self.head.agreement(sampled, temperature, top_p), self.head.agreement(greedy))
        if agreement < MIN_AGREEMENT:
            cause = (
                f"when it samples, {1 - agreement:.0%} of its tokens are ones that the model would not "
                "choose. Its sampler is at fault."
            )
            result.faults.append(Refusal(cause, "Set data.temperature=0, or run scripts/install-engine."))
        elif fault := self.logprob_fault(self.head.logprob_errors(mixed)):
            result.faults.append(Refusal(f"when it samples, {fault}.", "Start it without --logprobs-mode."))


async def _prefill_again(pool: Pool, known: KnownStates) -> list[tuple[States, States]]:
    """Return each of the known states beside those of a new prefill, one request at a time."""
    return [(states, (await pool.complete(Request(tokens))).states) for tokens, states in known]


def describe_errors(errors: np.ndarray) -> str:
    if not len(errors):
        return "it gives no log-probabilities"
    off, rounding = errors.T
    return (
        f"its log-probabilities are within {off.max():.2g} of ours, at most "
        f"{(off / rounding).max():.0%} of the allowed difference"
    )


async def check_tokenizer(client: Client, probe: tuple[str, list[int]]) -> None:
    text, ours = probe
    theirs = await client.tokenize(text)
    if theirs != ours:
        cause = f"it tokenizes {text!r} as {theirs}, and the run's tokenizer as {ours}."
        fix = "Serve the same model and revision, with the same model.trust_remote_code."
        raise refusal(client, Refusal(cause, fix))


def refusal(client: Client, fault: Refusal) -> Refusal:
    return type(fault)(f"The engine at {client.url} failed the canary: {fault.cause}", fault.fix)
