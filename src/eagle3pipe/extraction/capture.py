"""One sample through the engine: a prefill of known tokens, or the target's own answers turn by turn."""

from collections.abc import Awaitable, Callable

import numpy as np

from eagle3pipe.engine.client import Completion, Request, RequestFailed
from eagle3pipe.files import fingerprint
from eagle3pipe.samples import CannotGoOn, Sample, Tokens
from eagle3pipe.states import States
from eagle3pipe.store.answers import Answer, CutOff
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.split import Split

Complete = Callable[[Request], Awaitable[Completion]]
NextPrompt = Callable[[Sample, list[list[int]]], list[int] | None]


def as_sequence(sample_id: str, tokens: Tokens, states: States) -> Sequence:
    return Sequence(sample_id, np.array(tokens.input_ids, np.int32), np.array(tokens.loss_mask, bool), states)


async def prefill(complete: Complete, sample_id: str, known: list[Tokens]) -> list[Sequence]:
    return [
        as_sequence(sample_id, tokens, (await complete(Request(tokens.input_ids[:-1]))).states)
        for tokens in known
    ]


async def generate(
    complete: Complete, split: Split, sample: Sample, next_prompt: NextPrompt
) -> list[Sequence]:
    """The answers go to the split's store. A turn that is cut off ends the conversation."""
    sampling, stop = split.sampling, tuple(split.samples.stop_token_ids)
    answers: list[list[int]] = []
    pieces: list[tuple[Tokens, States]] = []
    prompt: list[int] | None = sample.input_ids
    cut_off = CutOff.NO
    while prompt is not None and len(prompt) < sampling.max_length:
        most = sampling.room_after(prompt)
        seed = int(fingerprint([sampling.seed, sample.id, len(answers)]), 16) % 2**31
        completion = await complete(Request(prompt, most, sampling.temperature, sampling.top_p, seed, stop))
        mask = [0] * len(prompt) + [1] * len(completion.answer)
        if pieces and prompt[: len(pieces[-1][0].input_ids)] == pieces[-1][0].input_ids:
            earlier = pieces.pop()[0].loss_mask  # the template kept its history, so it stays one sequence
            mask[: len(earlier)] = earlier
        pieces.append((Tokens(prompt + completion.answer, mask), completion.states))
        answers.append(completion.answer)
        cut_off = sampling.limit_met_by(completion.answer) if completion.cut_off else CutOff.NO
        try:
            prompt = None if cut_off or sample.conversation is None else next_prompt(sample, answers)
        except CannotGoOn:
            prompt, cut_off = None, CutOff.BY_TEMPLATE
        if prompt is not None:  # mapped states would keep their space in the hand-over folder
            pieces[-1] = pieces[-1][0], pieces[-1][1].copy()
            del completion
    if not pieces:
        raise RequestFailed(f"the prompt leaves no room for an answer in {sampling.max_length} tokens")
    if prompt is not None:
        cut_off = CutOff.NO_ROOM
    split.answers.add(sample.id, Answer([tokens for tokens, _ in pieces], cut_off))
    return [as_sequence(sample.id, tokens, states) for tokens, states in pieces]
