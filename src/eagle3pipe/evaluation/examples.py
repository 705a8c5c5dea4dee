"""Example answers as text, so that showing them later needs no tokenizer."""

from collections.abc import Callable
from typing import Any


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
