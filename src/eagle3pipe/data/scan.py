"""The first, cheap pass over a row: the keys by which it is matched with the other requests of its session.

Take the requests [Q, A] and [Q, A, R, B]. If the second has A just as it was written, both As have the same
`exact` digest, and one sample serves for both. If the client dropped A's reasoning, they only have the same
`loose` one: the second A is then a copy, and the first request stays a sample.

A request that is logged with token ids is matched by those, once they prove to be the target's.
"""

import json
import re
from array import array
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eagle3pipe.data.chat.encoding import NEEDS_ANSWERS, REASONING_LEFT_OUT, Chat
from eagle3pipe.data.convert import Converter, Provenance, ServedRequest, Task
from eagle3pipe.data.parsing.messages import CONTEXT, CUT, Message
from eagle3pipe.data.parsing.shapes import Conversation, ParsedRow, parse_row
from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.data.sides import Clues, clues_in_text, clues_in_tokens, digest
from eagle3pipe.replies import ServedAnswer
from eagle3pipe.samples import Tokens
from eagle3pipe.system.redaction import as_quote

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
    provenance: Provenance
    losses: list[str]


def scan_row(converter: Converter, task: Task) -> Scan | list[ServedRequest] | BadRow:
    options = converter.options[task.source]
    try:
        row = parse_row(task.row, options)
        provenance = Provenance(_clues(row, converter.chat), task.row.digest, row.day, row.sampling)
        if isinstance(row.content, Conversation):
            conversation = converter.adapted(row.content, options)
            return _scan_text(conversation, row, provenance, options.answers, converter.chat)
        if isinstance(row.content, list):
            requests = [_served_request(served, row, provenance, converter) for served in row.content]
            if options.answers:
                return requests
        return Scan([], False, provenance, [])
    except BadRow as error:
        return error.detached()


def clues_of_row(converter: Converter, task: Task) -> Clues | None:
    """A part of `scan_row`, for drawing rows. None for a row that will be rejected."""
    with suppress(BadRow):
        return _clues(parse_row(task.row, converter.options[task.source], checked=False), converter.chat)
    return None


def _clues(row: ParsedRow, chat: Chat) -> Clues:
    if isinstance(row.content, Conversation):
        return clues_in_text(row.content.messages, row.session)
    ids = row.content.input_ids if isinstance(row.content, Tokens) else chat.served_prompt(row.content[0])
    chat.check_vocabulary(ids)
    return clues_in_tokens(ids, chat, row.session)


def _scan_text(
    conversation: Conversation, row: ParsedRow, provenance: Provenance, kept: bool, chat: Chat
) -> Scan:
    messages = conversation.messages
    reasons = bool(chat.template_of(conversation).reasoning_form)
    if kept and reasons and row.hides_reasoning:
        raise BadRow("reasoning withheld", "with include_reasoning=false the answer lacks its reasoning")
    before = messages[: min(conversation.answers, default=None)]
    opening = [message["content"].strip() for message in before if message["role"] == "user"]
    answers = _answer_keys(conversation, row, provenance.clues.session_id or digest(*opening), kept, reasons)
    if not answers:
        raise BadRow("no answer", f"{NEEDS_ANSWERS}, or name their column with +data.columns.answer=NAME")
    if not any(answer.supervised for answer in answers):
        raise BadRow("no answer", NEEDS_ANSWERS)
    losses = [f"the field {as_quote(name)}, which is not read" for name in row.unread]
    ends_with_answer = answers[-1].supervised and conversation.answers[-1] == len(messages) - 1
    if not ends_with_answer:
        losses.append("a response, which the log lacks" if row.logged else "messages after the last answer")
    if kept and not reasons and any(each.get("reasoning_content", "").strip() for each in messages):
        losses.append(REASONING_LEFT_OUT)
    return Scan(answers, ends_with_answer, provenance, losses)


def _answer_keys(
    conversation: Conversation, row: ParsedRow, session: int, kept: bool, reasons: bool
) -> list[AnswerKey]:
    """Return the keys of each answer in a conversation.

    Answers that are not `kept` are known by their prompts. Reasoning counts only if the target `reasons`.

    A dataset's rows may differ only in reasoning. A real client may also change the system text or the tools,
    and shorten the history, so there an answer is known by its session and its own words.
    """
    exact = plain = digest(kept, conversation.tools, conversation.thinking)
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
        exact = digest(exact, said, spacing, message.get("name"), call, reasoning, CUT in message)
        plain = digest(plain, said)
        if index in answers and kept:
            said_so_far = digest(said_so_far, said)
            is_served = row.logged or row.session or (row.has_call_ids and "tool_calls" in message)
            loose = digest(session, said) if is_served else plain
            in_history = digest(said_so_far if is_served else plain, reasoning)
            keys.append(AnswerKey(exact, loose, in_history, CONTEXT not in message))
    return keys


def _digest_of(message: Message) -> int:
    """Keys are sorted, because a table may reorder the arguments of a call."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    calls_as_text = json.dumps(calls, sort_keys=True, default=str) if calls else ""
    return digest(message["role"], message["content"].strip(), calls_as_text)


def _served_request(
    served: ServedAnswer, row: ParsedRow, provenance: Provenance, converter: Converter
) -> ServedRequest:
    prompt = converter.chat.served_prompt(served)
    _check_ids(prompt, served, converter.chat)
    tokens = (prompt + served.answer)[: converter.max_length]
    return ServedRequest(tokens, len(prompt), len(prompt) + len(served.answer), provenance, row.label)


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
    elif _WORD.search(decoded) and array("I", chat.around_user_text[1]).tobytes() not in prompt.tobytes():
        raise _other_tokenizer("the prompt lacks the target's chat markers, and the row has no answer text")


def _other_tokenizer(finding: str) -> BadRow:
    fix = "set model.path to the model that served this log, or record the target's own traffic"
    return BadRow("ids of another tokenizer", f"{finding}; {fix}")
