"""One sample through the engine: a prefill of known tokens, or the target's own answers turn by turn."""

from collections.abc import Awaitable, Callable

import numpy as np

from eagle3pipe.engine.client import Completion, Request
from eagle3pipe.extraction.dialogue import Dialogue, NextPrompt
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.states import States
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.split import Split
from eagle3pipe.store.turns import WrittenTurn

Complete = Callable[[Request], Awaitable[Completion]]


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
    """The answers go to the split's store."""
    dialogue, states = Dialogue(split, sample, next_prompt), list[States]()
    while request := dialogue.request:
        turn = dialogue.earlier_turn
        completion = await complete(Request(request.prompt + turn.answer[:-1]) if turn else request)
        dialogue.add(turn or WrittenTurn(completion.answer, completion.cut_off))
        # Mapped states would keep their space in the hand-over folder during the next turn.
        states[len(dialogue.sequences) - 1 :] = [
            completion.states.copy() if dialogue.request else completion.states
        ]
        del completion
    return [as_sequence(sample.id, *each) for each in zip(dialogue.sequences, states, strict=True)]
