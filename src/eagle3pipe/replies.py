"""The exact token ids in a reply of vLLM or SGLang, wherever its API puts them, and its session."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

SESSION_FIELDS = ("session_id", "conversation_id", "thread_id")  # of a request, or of its metadata
SGLANG_PROMPT = "sglang_prompt"  # where the reader of its log puts a prompt that came as text
_EXCERPT_CHARACTERS = 80


@dataclass(frozen=True)
class ServedAnswer:
    """One answer, as the server saw and wrote it."""

    prompt: "array[int] | str"
    answer: "array[int]"
    finish_reason: str | None
    excerpt: str  # the end of the answer's text, which shows whose tokenizer the ids belong to


def served_answers(reply: Mapping[str, Any]) -> list[ServedAnswer]:
    """Return each choice of a reply, or nothing if any lacks its ids. Raises ValueError for unusable ids."""
    answers = []
    for choice in _choices(reply):
        prompt_ids = choice.get("prompt_token_ids") or reply.get("prompt_token_ids")
        answer = choice.get("token_ids") or choice.get("response_token_ids")
        prompt = _ids(prompt_ids) if isinstance(prompt_ids, list | array) else reply.get(SGLANG_PROMPT)
        if not prompt or not isinstance(answer, list | array):
            return []
        excerpt = _text_of(choice)[-_EXCERPT_CHARACTERS:]
        answers.append(ServedAnswer(prompt, _ids(answer), choice.get("finish_reason"), excerpt))
    found = sum(len(each.answer) for each in answers)
    match reply.get("usage"):
        case {"completion_tokens": int(written)} | {"output_tokens": int(written)} if answers:
            if found != written:
                raise ValueError(f"the server wrote {written} tokens, and gave the ids of {found}")
    return answers


def _choices(reply: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the reply's answers in the layout of vLLM's completions."""
    match reply:
        case {"input_messages": [{"tokens": prompt}], "output_messages": [{"tokens": ids, "message": text}]}:
            reason = "length" if reply.get("status") == "incomplete" else "stop"
            return [{"prompt_token_ids": prompt, "token_ids": ids, "text": text, "finish_reason": reason}]
        case {"choices": [*choices]} if not all(isinstance(choice, dict) for choice in choices):
            return []
        case {"choices": [*choices], "sglext": {"input_ids": prompt, "output_ids": [*answers]}}:
            in_order = sorted(choices, key=lambda choice: choice.get("index") or 0)
            return [
                choice | {"prompt_token_ids": prompt, "token_ids": ids}
                for choice, ids in zip(in_order, answers, strict=False)
            ]
        case {"choices": [*choices]}:
            return choices
    return [reply]


def _text_of(choice: Mapping[str, Any]) -> str:
    message = choice.get("message")
    fields = message if isinstance(message, dict) else choice
    for name in ("text", "content", "reasoning", "reasoning_content"):
        text = fields.get(name)
        if isinstance(text, str) and text.strip():
            return text
    return ""


def _ids(values: Any) -> "array[int]":
    try:
        return array("I", values)
    except (TypeError, OverflowError):
        raise ValueError("its token ids are not all whole numbers") from None
