"""Digests by which an answer is recognised in the later requests of its session.

Take the requests [Q, A] and [Q, A, R, B]. If the second has A just as it was written, both As have the same
`exact` digest, and one sample serves for both. If the client dropped A's reasoning, they only have the same
`loose` one: the second A is then a copy, and the first request stays a sample.
"""

import json
from typing import NamedTuple

import xxhash

from eagle3pipe.data.messages import CONTEXT, CUT, Message
from eagle3pipe.data.shapes import Conversation, Record


class AnswerKey(NamedTuple):
    exact: int  # of the answer and all before it
    loose: int  # without what a client may change between requests
    in_history: int  # stands in for `exact` where no row ends with this answer
    supervised: bool  # as far as this row is concerned


def digest(*values: object) -> int:
    """A hash of the values, as an integer that SQLite can hold."""
    return xxhash.xxh3_64_intdigest(repr(values).encode()) >> 1


def session_keys(conversation: Conversation, record: Record) -> list[int]:
    """Digests that a logged row shares with its session: of its id, and of the user's first words."""
    if not (record.logged or record.session or record.identified):
        return []
    before = conversation.messages[: min(conversation.answers, default=None)]
    opening = [message["content"].strip() for message in before if message["role"] == "user"]
    return session_digests(record.session, opening)


def session_digests(session: str | None, opening: list[str]) -> list[int]:
    digests = [digest(None, session)] if session else []
    return [*digests, digest(*opening)] if opening else digests


def answer_keys(conversation: Conversation, record: Record, kept: bool, reasons: bool) -> list[AnswerKey]:
    """The keys of each answer in a conversation.

    Answers that are not `kept` are known by their prompts. Reasoning counts only if the target `reasons`.

    A dataset's rows may differ only in reasoning. A real client may also change the system text or the tools,
    and shorten the history, so there an answer is known by its session and its own words.
    """
    exact = plain = digest(kept, conversation.tools, conversation.thinking)
    session = said_so_far = next(iter(session_keys(conversation, record)), 0)
    keys, answers, calls = [], set(conversation.answers), dict[str, int]()
    for index, message in enumerate(conversation.messages):
        if index in answers and not kept:
            keys.append(AnswerKey(exact, exact, exact, True))
        if "tool_calls" in message:  # ids are arbitrary, so a result counts by the place of its call
            calls = {call["id"]: place for place, call in enumerate(message["tool_calls"])}
        text, said = message["content"], _digest_of(message)
        reasoning = (reasons and message.get("reasoning_content")) or None
        details = (
            len(text),
            len(text.lstrip()),
            message.get("name"),
            calls.get(message.get("tool_call_id", "")),
        )
        exact, plain = digest(exact, said, details, reasoning, CUT in message), digest(plain, said)
        if index in answers and kept:
            said_so_far = digest(said_so_far, said)
            served = record.logged or record.session or (record.identified and "tool_calls" in message)
            loose, context = (digest(session, said), said_so_far) if served else (plain, plain)
            keys.append(AnswerKey(exact, loose, digest(context, reasoning), CONTEXT not in message))
    return keys


def _digest_of(message: Message) -> int:
    """Keys are sorted, because a table may reorder the arguments of a call."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return digest(
        message["role"], message["content"].strip(), calls and json.dumps(calls, sort_keys=True, default=str)
    )
