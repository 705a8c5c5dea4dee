"""Proof, after every start or attach, that an engine's states are the ones that training expects.

On its own it cannot see wrong middle layers: nothing but the engine knows what they should hold.
It does see them differ from states that are already stored, or from another replica's.
"""

import asyncio
import logging

import numpy as np

from eagle3pipe.engine.client import Client, Completion, Request
from eagle3pipe.engine.handover import States, to_float
from eagle3pipe.engine.pool import Pool
from eagle3pipe.errors import Refusal
from eagle3pipe.shards.file import Sequence
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)

PROMPTS = 4
ANSWER_TOKENS = 12
_KNOWN_TOKENS = 256
_MIN_AGREEMENT = 0.9
# Stored states are bfloat16, so a token this close to the best (in spreads of the logits) is a tie.
_TIE = 0.05
_WIDEST_NUCLEUS = 0.999  # a sound sampler leaves it once in a thousand tokens


async def run_canary(
    client: Client,
    target: Target,
    layer_ids: list[int],
    prompts: list[list[int]],
    probe: tuple[str, list[int]],
    known: Sequence | None,
    min_cosine: float,
    temperature: float,
    top_p: float,
) -> Sequence:
    """Refuses an engine that fails. Returns a sequence to hold the next replica against."""
    await check_tokenizer(client, probe)
    pool = Pool([client])
    batched = await asyncio.gather(*(pool.complete(Request(prompt, ANSWER_TOKENS)) for prompt in prompts))
    agreement = await asyncio.to_thread(_agreement, target, batched)
    if agreement < _MIN_AGREEMENT:
        raise _refusal(
            client,
            f"its last state, through norm and head, predicts only {agreement:.0%} of its own tokens",
            f"The last layer it captures must be {layer_ids[-1]}, before the final norm. Use the tested vLLM "
            "(scripts/install-engine), and check that it serves this model.",
        )
    if temperature:
        await _check_sampling(client, target, prompts, temperature, top_p)
    tokens = np.array(prompts[-1] + batched[-1].answer, np.int32)
    generated = Sequence("", tokens, np.ones(len(tokens), np.bool_), batched[-1].states)
    references = [(generated, "batched and single requests", "Check its kernels and quantization flags.")]
    if known is not None:
        fix = f"All must come from the same model and from layers {layer_ids}, counted as vLLM counts them."
        references.append((known, "its states and those stored earlier or given by another replica", fix))
    for reference, what, fix in references:
        expected = reference.states[:_KNOWN_TOKENS]
        single = await pool.complete(Request(reference.input_ids[: len(expected)].tolist()))
        for layer, cosine in zip(layer_ids, median_cosines(single.states, expected), strict=True):
            if cosine < min_cosine:
                found = f"{what} disagree at layer {layer} (median cosine {cosine:.3f})"
                raise _refusal(client, found, f"{fix} If it is rounding alone, lower engine.min_cosine.")
    log.info("The canary passed: the engine's last state predicts %.0f%% of its tokens.", 100 * agreement)
    return known or generated


async def check_tokenizer(client: Client, probe: tuple[str, list[int]]) -> None:
    text, ours = probe
    theirs = await client.tokenize(text)
    if theirs != ours:
        raise _refusal(
            client,
            f"it tokenizes {text!r} as {theirs}, and the run's tokenizer as {ours}",
            "Serve the same model and revision, with the same model.trust_remote_code.",
        )


async def _check_sampling(
    client: Client, target: Target, prompts: list[list[int]], temperature: float, top_p: float
) -> None:
    """Sampling runs other kernels. They also serve the greedy evaluation prompts of the same batch."""
    requests = [Request(prompt, ANSWER_TOKENS, temperature, top_p, n) for n, prompt in enumerate(prompts)]
    requests += [Request(prompt, ANSWER_TOKENS) for prompt in prompts]
    done = await asyncio.gather(*map(Pool([client]).complete, requests))
    agreement = min(
        await asyncio.to_thread(_agreement, target, done[: len(prompts)], temperature, top_p),
        await asyncio.to_thread(_agreement, target, done[len(prompts) :]),
    )
    if agreement < _MIN_AGREEMENT:
        raise _refusal(
            client,
            f"when it samples, {1 - agreement:.0%} of its tokens are ones that the model would not choose",
            "Its sampler is at fault. Set data.temperature=0, or run scripts/install-engine.",
        )


def median_cosines(first: States, second: States) -> list[float]:
    """For each layer, over the tokens. A few tokens always differ, where rounding picks another expert."""
    a, b = to_float(first), to_float(second)
    cosines = (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))
    return [float(value) for value in np.median(cosines, axis=0)]


def _agreement(
    target: Target, completions: list[Completion], temperature: float = 0, top_p: float = 1
) -> float:
    """The share of the answers' tokens that are the best by their states; if sampled, in the nucleus."""
    import torch
    from safetensors import safe_open

    last = np.concatenate([to_float(each.states[-len(each.answer) :, -1]) for each in completions])
    answers = torch.tensor([token for each in completions for token in each.answer])
    with safe_open(target.tensors, "pt") as tensors:
        norm, head = tensors.get_tensor("norm").float(), tensors.get_tensor("lm_head")
    normed = torch.nn.functional.rms_norm(torch.from_numpy(last), norm.shape, norm, target.norm_eps)
    logits = torch.cat([normed @ rows.float().T for rows in head.split(8192)], dim=1)
    better = logits > logits.gather(1, answers[:, None]) + _TIE * logits.std(1, keepdim=True)
    if not temperature:
        return float((~better.any(1)).float().mean())
    ahead = ((logits / temperature).softmax(1) * better).sum(1)
    return float((ahead < min(top_p, _WIDEST_NUCLEUS)).float().mean())


def _refusal(client: Client, found: str, fix: str) -> Refusal:
    return Refusal(f"The engine at {client.url} failed the canary: {found}. {fix}")
