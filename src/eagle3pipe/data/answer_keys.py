"""Digests by which an answer is recognised in the later requests of its session."""

from typing import NamedTuple

import xxhash

from eagle3pipe.data.messages import CONTEXT, CUT, Message
from eagle3pipe.data.shapes import Conversation


class AnswerKey(NamedTuple):
    """Each digest covers the answer and all before it. Ids of calls are arbitrary, and in none."""

    exact: int  # of everything that a template is given
    loose: int  # without what a client may change between requests: system text, tools and reasoning
    in_setting: int  # the loose one, with the system text, the tools and the answer's own reasoning
    supervised: bool  # as far as this row is concerned


def digest(*values: object) -> int:
    """As an integer that SQLite can hold."""
    return xxhash.xxh3_64_intdigest(repr(values).encode()) >> 1


def answer_keys(conversation: Conversation, kept: bool, reasons: bool) -> list[AnswerKey]:
    """Answers that are not `kept` are known by their prompts. Reasoning counts if the target `reasons`."""
    exact = setting = digest(kept, conversation.tools, conversation.thinking)
    loose, keys, answers = int(kept), [], set(conversation.answers)
    for index, message in enumerate(conversation.messages):
        if index in answers and not kept:
            keys.append(AnswerKey(exact, loose, exact, True))
        text, reasoning = message["content"], message.get("reasoning_content") if reasons else None
        said = _digest_of(message)
        spaces = (len(text), len(text.lstrip()))
        exact = digest(exact, said, spaces, message.get("name"), reasoning or None, CUT in message)
        if message["role"] == "system":
            setting = digest(setting, said)
        else:
            loose = digest(loose, said)
        if index in answers and kept:
            keys.append(
                AnswerKey(exact, loose, digest(setting, loose, reasoning or None), CONTEXT not in message)
            )
    return keys


def _digest_of(message: Message) -> int:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return digest(message["role"], message["content"].strip(), calls)
