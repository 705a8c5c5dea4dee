"""Requests that a log gives as token ids, which are used as they are once they prove to be the target's."""

import re
from array import array
from dataclasses import dataclass

import numpy as np

from eagle3pipe.data.chat import Chat
from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.replies import ServedAnswer

_WORD = re.compile(r"\w+|[^\s\ufffd]")  # the last is what a token with half a character decodes to


@dataclass(frozen=True)
class ServedRequest:
    tokens: "array[int]"  # the prompt and the answer, cut at data.max_length
    start: int  # of the answer; like `stop`, it may lie beyond that cut
    stop: int
    session: list[int]  # digests that it shares with the other requests of its session
    label: str | None


def checked_prompt(served: ServedAnswer, chat: Chat) -> "array[int]":
    """Return the prompt's ids. Rejects a request that the target cannot have seen and answered as text."""
    prompt = served.prompt
    if isinstance(prompt, str):
        prompt = array("I", chat.encode_raw_prompt(prompt))
    ids = np.asarray(prompt + served.answer)
    if ids.max() >= chat.vocab_size:
        raise _another_tokenizer(f"the target has {chat.vocab_size} tokens and the row has id {ids.max()}")
    if np.isin(ids[: len(prompt)], chat.media_token_ids).any():
        raise BadRow(
            "image content", "only text can be used, and the prompt has the token of an image or video"
        )
    decoded = chat.decode([id for id in served.answer if id not in chat.stop_token_ids])
    if served.excerpt:
        _compare_with_text(decoded, served.excerpt)
    elif _WORD.search(decoded) and _find(prompt, chat.around_user_text[1]) is None:
        raise _another_tokenizer("the prompt lacks the target's chat markers, and the row has no answer text")
    return prompt


def _compare_with_text(decoded: str, logged: str) -> None:
    """A server's parsers drop markers and move spaces, so the texts are compared word by word."""
    words = _WORD.findall(logged[-len(decoded) :])  # what comes before that is an echo of the prompt
    found = [word for word in words if word in decoded]
    if 2 * len("".join(found)) < len("".join(words)):
        raise _another_tokenizer(f"the logged answer {quoted(logged)} decodes to {quoted(decoded)}")


def opening_messages(prompt: "array[int]", chat: Chat) -> list[str]:
    """Return the user's messages before the first answer. A prompt that is not a chat has none."""
    before, after = chat.around_user_text
    start = _find(prompt, before)
    if start is None:
        return []
    rest = prompt[start + len(before) :]
    messages = chat.decode(rest[: _find(rest, after)].tolist()).split(chat.decode(before))
    return [message.strip().removesuffix(chat.template.end_of_turn).strip() for message in messages]


def _find(ids: "array[int]", part: list[int]) -> int | None:
    place = ids.tobytes().find(array("I", part).tobytes())
    return None if place < 0 else place // ids.itemsize


def _another_tokenizer(finding: str) -> BadRow:
    return BadRow(
        "ids of another tokenizer",
        f"{finding}; set model.path to the model that served this log, or record the target's own traffic",
    )
