"""A conversation as a client of this model would have sent it."""

from eagle3pipe.data.messages import CUT, Message, is_answer
from eagle3pipe.data.rows import BadRow
from eagle3pipe.data.shapes import Conversation
from eagle3pipe.data.template import Template

_OPEN, _CLOSE = "<think>", "</think>"


def adapt(conversation: Conversation, template: Template) -> Conversation:
    thinks = conversation.thinking is not False
    messages = [split_reasoning(m, template, thinks) if is_answer(m) else m for m in conversation.messages]
    if any("tool_calls" in m or m["role"] == "tool" for m in messages) and not template.names_calls:
        if not template.names_calls_by_id:
            raise BadRow(
                "template cannot render tool calls",
                "the row has tool calls, which this model's chat template would drop; use rows without",
            )
        messages = _with_names_in_ids(messages)
    return Conversation(messages, conversation.tools, conversation.thinking)


def split_reasoning(answer: Message, template: Template, thinks: bool = True) -> Message:
    """Move inline reasoning to its field; left in the text, a template would double its tags.

    An answer that has the field, or that was written without thinking, may just speak of a closing tag.
    """
    text, given, form = answer["content"], answer.get("reasoning_content", ""), template.reasoning_form
    before, closed, after = text.partition(_CLOSE)
    if template.knows_reasoning and text.lstrip().startswith(_OPEN):
        reasoning = before.partition(_OPEN)[2]
        if reasoning.strip() and given and reasoning.strip() != given.strip():
            raise BadRow(
                "ambiguous reasoning", "an answer has one in its field and another in its text; keep one"
            )
        answer = answer | {
            "content": after,
            "reasoning_content": reasoning if reasoning.strip() else given or reasoning,
        }
        if not closed:
            answer[CUT] = True
    elif template.has_think_tags:
        if closed and thinks and not given and _OPEN not in before:
            answer = answer | {"content": after, "reasoning_content": before}
    elif form and not given and any(marker in form.between for marker in template.markers):
        head, found, tail = text.partition(form.between)  # as the target wrote it, with its own markers
        if found and head.startswith(form.before):
            answer = answer | {"content": tail, "reasoning_content": head.removeprefix(form.before)}
        else:
            answer = answer | {"content": text.removeprefix(form.without)}
    if not form or not answer.get("reasoning_content"):
        return answer
    # The template writes these spaces itself.
    reasoning = answer["reasoning_content"].lstrip(_last_spaces(template.cue + form.before))
    if answer["content"] or CUT not in answer:
        reasoning = reasoning.rstrip(_last_spaces(form.between[::-1]))
    return answer | {
        "content": answer["content"].lstrip(_last_spaces(form.between)),
        "reasoning_content": reasoning,
    }


def _last_spaces(text: str) -> str:
    return text[len(text.rstrip()) :]


def _with_names_in_ids(messages: list[Message]) -> list[Message]:
    renamed: dict[str, str] = {}
    result, count = [], 0
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                start = f"functions.{call['function']['name']}:"
                renamed[call["id"]] = call["id"] if call["id"].startswith(start) else f"{start}{count}"
                calls.append({**call, "id": renamed[call["id"]]})
                count += 1
            message = {**message, "tool_calls": calls}
        elif message.get("tool_call_id") in renamed:
            message = {**message, "tool_call_id": renamed[message["tool_call_id"]]}
        result.append(message)
    return result
