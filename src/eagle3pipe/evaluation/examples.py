"""Example answers as text, so that showing them later needs no tokenizer."""

from collections.abc import Callable
from typing import Any

from eagle3pipe.drafts.acceptance import drafts_in
from eagle3pipe.evaluation.figures import Replayed
from eagle3pipe.samples import Turn

EXAMPLES = 6


def example_of(turn: Turn, replayed: Replayed, draft_tokens: int) -> dict[str, Any]:
    """With, for each token of the answer, whether it came from the draft."""
    (prompt, answer), drafts = turn, drafts_in(replayed.depths, draft_tokens)
    marks = [False] + [mark for _, accepted in drafts for mark in [True] * accepted + [False]]
    return {"prompt_ids": prompt, "answer_ids": answer, "accepted": marks[: len(answer)]}


def readable_example(example: dict[str, Any], decode: Callable[[list[int]], str]) -> dict[str, Any]:
    """The answer becomes pieces of text, each with whether the draft's proposal for it was accepted."""
    pieces: list[tuple[str, bool]] = []
    ids, start, shown = example["answer_ids"], 0, ""
    for end, accepted in enumerate(example["accepted"], 1):
        text = decode(ids[start:end])
        if text.endswith("\ufffd") and end < len(ids):  # a character that the next token completes
            continue
        pieces.append((text[len(shown) :], bool(accepted)))
        # Decoding goes on from a whole token, since some tokenizers drop the space at the start of a text.
        start = end - 1 if "\ufffd" not in decode(ids[end - 1 : end]) else start
        shown = decode(ids[start:end])
    return {"prompt": decode(example["prompt_ids"]), "answer": pieces}
