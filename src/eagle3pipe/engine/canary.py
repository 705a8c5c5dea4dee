"""The canary: a test, after every start or attach, that an engine gives the states that training expects.

It can check the middle layers only against stored states or another replica's, since nothing but an engine
knows what they should hold.
"""

import asyncio
from dataclasses import dataclass, field

import numpy as np

from eagle3pipe.engine.client import Client, Completion, Request
from eagle3pipe.engine.likeness import Comparison, StateTolerance
from eagle3pipe.engine.logits import Head
from eagle3pipe.engine.pool import Pool
from eagle3pipe.states import States
from eagle3pipe.system.errors import Refusal

PROMPTS = 4
ANSWER_TOKENS = 12
CANDIDATES = 10  # for each token, whose log-probabilities are compared
KNOWN_TOKENS = 256
MIN_AGREEMENT = 0.9
_USUAL_MIN_COSINE = 0.99

Known = list[tuple[list[int], States]]  # tokens, and the states that were found for them before


@dataclass
class Examination:
    figures: list[str] = field(default_factory=list)
    faults: list[tuple[str, str]] = field(default_factory=list)  # each with its fix, most telling first
    known: Known = field(default_factory=list)  # what the next replica is compared with


@dataclass(frozen=True)
class Canary:
    head: Head
    likeness: StateTolerance

    async def examine(
        self, client: Client, prompts: list[list[int]], known: Known, temperature: float, top_p: float
    ) -> Examination:
        """Makes all of its requests whatever it finds, so that dummy weights can rehearse them."""
        pool, found = Pool([client], prompts[0]), Examination()
        greedy = [Request(prompt, ANSWER_TOKENS, logprobs=CANDIDATES) for prompt in prompts]
        batched = await asyncio.gather(*map(pool.complete, greedy))
        await asyncio.to_thread(self._judge_last_layer, found, batched)
        if temperature:  # sampling runs other kernels, which also serve greedy requests in the same batch
            sampled = [
                Request(prompt, ANSWER_TOKENS, temperature, top_p, seed, logprobs=CANDIDATES)
                for seed, prompt in enumerate(prompts)
            ]
            mixed = await asyncio.gather(*map(pool.complete, sampled + greedy))
            await asyncio.to_thread(self._judge_sampler, found, mixed, temperature, top_p)
        found.known = [(p + each.answer[:-1], each.states) for p, each in zip(prompts, batched, strict=True)]

        async def again(earlier: Known) -> list[tuple[States, States]]:
            return [(states, (await pool.complete(Request(tokens))).states) for tokens, states in earlier]

        pairs = list(zip(await again(found.known), map(len, prompts), strict=True))
        read = Comparison.of([(a[:length], b[:length]) for (a, b), length in pairs])
        written = Comparison.of([(a[length - 1 :], b[length - 1 :]) for (a, b), length in pairs])
        found.figures.append(f"prefill repeats its answers' states with median cosines of {written}")
        if fault := self.likeness.fault(read) or self.likeness.fault(written):
            found.faults.append(
                (
                    f"batched and single requests disagree {fault}.",
                    "Check its kernels and quantization flags.",
                )
            )
        if known:
            stored, found.known = Comparison.of(await again(known)), known
            found.figures.append(f"and earlier states with {stored}")
            if fault := self.likeness.fault(stored, written):
                found.faults.append(
                    (
                        f"its states and those stored earlier or given by another replica disagree {fault}.",
                        f"All must come from the same model and from layers {self.likeness.layer_ids}, "
                        "counted as vLLM counts them. If the stored ones are at fault, redo=extract "
                        "prefills them anew.",
                    )
                )
        return found

    @property
    def slack(self) -> float:
        """A lowered engine.min_cosine allows more for log-probabilities too."""
        return max((1 - self.likeness.min_cosine) / (1 - _USUAL_MIN_COSINE), 1)

    def logprob_fault(self, errors: np.ndarray) -> str | None:
        """What is wrong with the `errors` from `Head.logprob_errors`, if too many exceed rounding."""
        wrong = errors[~(errors[:, 0] <= self.slack * errors[:, 1])]
        if len(wrong) <= (1 - MIN_AGREEMENT) * len(errors):
            return None
        return (
            f"for {len(wrong)} of {len(errors)} tokens its log-probabilities are not those of its last state "
            f"(off by {wrong[:, 0].mean():.2g}, where rounding explains {wrong[:, 1].mean():.2g})"
        )

    def _judge_last_layer(self, found: Examination, greedy: list[Completion]) -> None:
        agreement, errors = self.head.agreement(greedy), self.head.logprob_errors(greedy)
        found.figures += [f"its last state predicts {agreement:.0%} of its tokens", describe_errors(errors)]
        fault = self.logprob_fault(errors)
        if agreement < MIN_AGREEMENT:
            fault = f"its last state, through norm and head, predicts only {agreement:.0%} of its own tokens"
        if fault:
            found.faults.append(
                (
                    f"{fault}.",
                    f"The last layer it captures must be {self.likeness.layer_ids[-1]}, before the "
                    "final norm. Use the tested vLLM (scripts/install-engine), and check that it serves this "
                    "model.",
                )
            )

    def _judge_sampler(
        self, found: Examination, mixed: list[Completion], temperature: float, top_p: float
    ) -> None:
        sampled, greedy = mixed[: len(mixed) // 2], mixed[len(mixed) // 2 :]
        agreement = min(self.head.agreement(sampled, temperature, top_p), self.head.agreement(greedy))
        if agreement < MIN_AGREEMENT:
            found.faults.append(
                (
                    f"when it samples, {1 - agreement:.0%} of its tokens are ones that the model would not "
                    "choose. Its sampler is at fault.",
                    "Set data.temperature=0, or run scripts/install-engine.",
                )
            )
        elif fault := self.logprob_fault(self.head.logprob_errors(mixed)):
            found.faults.append((f"when it samples, {fault}.", "Start it without --logprobs-mode."))


def describe_errors(errors: np.ndarray) -> str:
    if not len(errors):
        return "it gives no log-probabilities"
    return (
        f"its log-probabilities are within {errors[:, 0].max():.2g} of ours, at most "
        f"{(errors[:, 0] / errors[:, 1]).max():.0%} of the allowed difference"
    )


async def check_tokenizer(client: Client, probe: tuple[str, list[int]]) -> None:
    text, ours = probe
    theirs = await client.tokenize(text)
    if theirs != ours:
        raise refusal(
            client,
            f"it tokenizes {text!r} as {theirs}, and the run's tokenizer as {ours}.",
            "Serve the same model and revision, with the same model.trust_remote_code.",
        )


def refusal(client: Client, fault: str, fix: str) -> Refusal:
    return Refusal(f"The engine at {client.url} failed the canary: {fault}", fix)
