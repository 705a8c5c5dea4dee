"""The first, cheap pass over a row: the keys by which it is matched with the other requests of its session.

Take the requests [Q, A] and [Q, A, R, B]. If the second has A just as it was written, both As have the same
`exact` digest, and one sample serves for both. If the client dropped A's reasoning, they only have the same
`loose` one: the second A is then a copy, and the first request stays a sample.

A request that is logged with token ids is matched by those, once they prove to be the target's.
"""

import json
import re
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from eagle3pipe.data.chat.encoding import NEEDS_ANSWERS, REASONING_LEFT_OUT, Chat
from eagle3pipe.data.convert import Converter, ServedRequest, Task
from eagle3pipe.data.parsing.messages import CONTEXT, CUT, Message
from eagle3pipe.data.parsing.shapes import Conversation, ParsedRow, parse_row
from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.replies import ServedAnswer
from eagle3pipe.samples import Tokens

_WORD = re.compile(r"\w+|[^\s\ufffd]")  # the last is what a token with half a character decodes to


class AnswerKey(NamedTuple):
    exact: int  # of the answer and all before it
    loose: int  # without what a client may change between requests
    in_history: int  # stands in for `exact` where no row ends with this answer
    supervised: bool  # as far as this row is concerned


@dataclass(frozen=True)
class Scan:
    answers: list[AnswerKey]  # none for a row of tokens
    ends_with_answer: bool
    session: list[int]  # digests that it shares with the other requests of its session
    losses: list[str]


def scan_row(converter: Converter, task: Task) -> Scan | list[ServedRequest] | BadRow:
    options = converter.options[task.source]
    try:
        row = parse_row(task.row, options)
        if isinstance(row.content, Tokens):
            return Scan([], False, [], [])
        if isinstance(row.content, list):
            requests = [_served_request(served, row, converter) for served in row.content]
            return requests if options.answers else Scan([], False, requests[0].session, [])
        return _scan_text(converter.adapted(row.content, options), row, options.answers, converter.chat)
    except BadRow as error:
        return error.detached()


def _scan_text(conversation: Conversation, row: ParsedRow, kept: bool, chat: Chat) -> Scan:
    messages = conversation.messages
    reasons = bool(chat.template_of(conversation).reasoning_form)
    if kept and reasons and row.hides_reasoning:
        raise BadRow("reasoning withheld", "with include_reasoning=false the answer lacks its reasoning")
    session = []
    if row.logged or row.session or row.has_call_ids:
        before = messages[: min(conversation.answers, default=None)]
        session = _session_digests(
            row, [each["content"].strip() for each in before if each["role"] == "user"]
        )
    answers = _answer_keys(conversation, row, session[0] if session else 0, kept, reasons)
    if not answers:
        raise BadRow("no answer", f"{NEEDS_ANSWERS}, or name their column with +data.columns.answer=NAME")
    if not any(answer.supervised for answer in answers):
        raise BadRow("no answer", NEEDS_ANSWERS)
    losses = [f"the field `{name}`, which is not read" for name in row.unread]
    ends_with_answer = answers[-1].supervised and conversation.answers[-1] == len(messages) - 1
    if not ends_with_answer:
        losses.append("a response, which the log lacks" if row.logged else "messages after the last answer")
    if kept and not reasons and any(each.get("reasoning_content", "").strip() for each in messages):
        losses.append(REASONING_LEFT_OUT)
    return Scan(answers, ends_with_answer, session, losses)


def _digest(*values: object) -> int:
    """Return a hash of the values, as an integer that SQLite can hold."""
    return xxhash.xxh3_64_intdigest(repr(values).encode()) >> 1


def _session_digests(row: ParsedRow, opening: list[str]) -> list[int]:
    """Return digests of the session's id and of the user's `opening` messages, as far as it has them."""
    digests = [_digest(None, row.session)] if row.session else []
    return [*digests, _digest(*opening)] if opening else digests


def _answer_keys(
    conversation: Conversation, row: ParsedRow, session: int, kept: bool, reasons: bool
) -> list[AnswerKey]:
    """Return the keys of each answer in a conversation.

    Answers that are not `kept` are known by their prompts. Reasoning counts only if the target `reasons`.

    A dataset's rows may differ only in reasoning. A real client may also change the system text or the tools,
    and shorten the history, so there an answer is known by its session and its own words.
    """
    exact = plain = _digest(kept, conversation.tools, conversation.thinking)
    said_so_far = session
    answers = set(conversation.answers)
    call_places: dict[str, int] = {}  # ids are arbitrary, so a result counts by the place of its call
    keys = []
    for index, message in enumerate(conversation.messages):
        if index in answers and not kept:
            keys.append(AnswerKey(exact, exact, exact, True))
        if "tool_calls" in message:
            call_places = {call["id"]: place for place, call in enumerate(message["tool_calls"])}
        said = _digest_of(message)
        reasoning = message.get("reasoning_content", "") if reasons else ""
        spacing = len(message["content"]), len(message["content"].lstrip())
        call = call_places.get(message.get("tool_call_id", ""))
        exact = _digest(exact, said, spacing, message.get("name"), call, reasoning, CUT in message)
        plain = _digest(plain, said)
        if index in answers and kept:
            said_so_far = _digest(said_so_far, said)
            is_served = row.logged or row.session or (row.has_call_ids and "tool_calls" in message)
            loose = _digest(session, said) if is_served else plain
            in_history = _digest(said_so_far if is_served else plain, reasoning)
            keys.append(AnswerKey(exact, loose, in_history, CONTEXT not in message))
    return keys


def _digest_of(message: Message) -> int:
    """Keys are sorted, because a table may reorder the arguments of a call."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    calls_as_text = json.dumps(calls, sort_keys=True, default=str) if calls else ""
    return _digest(message["role"], message["content"].strip(), calls_as_text)


def _served_request(served: ServedAnswer, row: ParsedRow, converter: Converter) -> ServedRequest:
    prompt = converter.chat.served_prompt(served)
    _check_ids(prompt, served, converter.chat)
    tokens = (prompt + served.answer)[: converter.max_length]
    session = _session_digests(row, _opening_messages(tokens, converter.chat))
    return ServedRequest(tokens, len(prompt), len(prompt) + len(served.answer), session, row.label)


def _check_ids(prompt: "array[int]", served: ServedAnswer, chat: Chat) -> None:
    """Reject a request that the target cannot have seen and answered as text."""
    chat.check_vocabulary(prompt + served.answer)
    if np.isin(prompt, chat.media_token_ids).any():
        detail = "only text can be used, and the prompt has the token of an image or video"
        raise BadRow("image content", detail)
    decoded = chat.decode([id for id in served.answer if id not in chat.stop_token_ids])
    if served.excerpt:
        # A server's parsers drop markers and move spaces, so the texts are compared word by word.
        words = _WORD.findall(served.excerpt[-len(decoded) :])  # what comes before is an echo of the prompt
        found = [word for word in words if word in decoded]
        if 2 * len("".join(found)) < len("".join(words)):
            raise _other_tokenizer(f"the logged answer {quoted(served.excerpt)} decodes to {quoted(decoded)}")
    elif _WORD.search(decoded) and _find(prompt, chat.around_user_text[1]) is None:
        raise _other_tokenizer("the prompt lacks the target's chat markers, and the row has no answer text")


def _other_tokenizer(finding: str) -> BadRow:
    fix = "set model.path to the model that served this log, or record the target's own traffic"
    return BadRow("ids of another tokenizer", f"{finding}; {fix}")


def _opening_messages(prompt: "array[int]", chat: Chat) -> list[str]:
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
