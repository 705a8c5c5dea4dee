"""What is kept of a request and its reply, which a stream gives in chunks."""

import json
import re
from collections.abc import Mapping
from typing import Any

from eagle3pipe.replies import SESSION_FIELDS, served_answers

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

# Fields are kept by name, so a key in a body stays out.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_sequences"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)
# The history comes before the system text, which some clients change in every request.
_PROMPT = (
    *("tools", "messages", "input", "system", "instructions", "previous_response_id", "tool_choice"),
    *("chat_template_kwargs", "thinking", "reasoning", "reasoning_effort", "include_reasoning"),
)
_TOOL = ("type", "name", "description", "function", "parameters", "input_schema", "strict", "tools", "format")
_REPLY = ("type", "role", "content", "output", "stop_reason", "status", "usage")
_CHOICE = ("message", "finish_reason", "stop_reason", "matched_stop")
_SESSION_HEADERS = ("x-session-id", "x-claude-code-session-id", "session_id")
_SESSION_IN_USER_ID = re.compile(r'session(?:_id": ?"|_)([\w-]+)')  # Claude Code's two spellings
_REASONING = ("reasoning", "reasoning_content", "thinking")
_GROWING = {"text", "content", *_REASONING, "arguments", "partial_json", "token_ids"}  # with each chunk


def is_complete(reply: Json) -> bool:
    if reply.get("error"):
        return False
    if reply.get("choices"):
        return all(choice.get("finish_reason") not in (None, "abort", "error") for choice in reply["choices"])
    return bool(reply.get("stop_reason")) or reply.get("status") in ("completed", "incomplete")


def rows_of(route: str, request: Json, headers: Mapping[str, str], reply: Json) -> list[Json]:
    """Return a row for each answer: with its token ids, or else as text."""
    common = {
        "endpoint": route,
        "model": reply.get("model") or request.get("model"),
        "sampling": _only(_SAMPLING, request),
        "session_id": _session_id(request, headers),
    }
    rows = [
        {
            "finish_reason": each.finish_reason,
            "text": each.excerpt,
            "prompt_token_ids": each.prompt,
            "token_ids": each.answer,
        }
        for each in served_answers(reply)
    ]
    if not rows and route != COMPLETIONS:  # a run would take its raw prompt for a user's message
        rows = _text_rows(request, reply)
    return [common | row for row in rows]


def _text_rows(request: Json, reply: Json) -> list[Json]:
    prompt = _without_credentials(_only(_PROMPT, request))
    response = _only(_REPLY, reply)
    if "choices" not in reply:
        reason = reply.get("stop_reason") or reply["status"]
        return [{"finish_reason": reason, "request": prompt, "response": response}]
    if len(reply["choices"]) > 1:
        response.pop("usage", None)  # it counts all answers together
    return [
        {
            "finish_reason": choice["finish_reason"],
            "request": prompt,
            "response": response | {"choices": [_only(_CHOICE, choice)]},
        }
        for choice in reply["choices"]
    ]


def _without_credentials(holder: Json) -> Json:
    """A remote tool has them beside its definition, and a tool may be a group of tools."""
    if "tools" not in holder:
        return holder
    tools = [{name: tool[name] for name in tool if name in _TOOL} for tool in holder["tools"]]
    return holder | {"tools": [_without_credentials(tool) for tool in tools]}


def _session_id(request: Json, headers: Mapping[str, str]) -> str | None:
    metadata = request["metadata"] if isinstance(request.get("metadata"), dict) else {}
    candidates = [fields.get(name) for fields in (request, metadata) for name in SESSION_FIELDS]
    candidates += [headers.get(name) for name in _SESSION_HEADERS]
    candidates += _SESSION_IN_USER_ID.findall(str(metadata.get("user_id")))
    return next((str(each) for each in candidates if each), None)


def _only(names: tuple[str, ...], fields: Json) -> Json:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def add_chunk(reply: Json, chunk: Json) -> None:
    """Add a chunk of any recorded route to `reply`, which becomes what an unstreamed request would get."""
    match chunk.get("type"):
        case None:  # chat and completions
            _merge(reply, chunk)
        case "response.completed" | "response.incomplete":
            reply.update(chunk["response"])
        case "message_start":
            reply.update(chunk["message"], content=[])
        case "content_block_start":
            _merge(_entry(reply["content"], chunk), chunk["content_block"])
        case "content_block_delta":
            block = _entry(reply["content"], chunk)
            _merge(block, chunk["delta"] | {"type": block["type"]})
        case "message_delta":
            _merge(reply, chunk["delta"] | {"usage": chunk.get("usage")})
            _parse_tool_inputs(reply)
        case "error":
            reply["error"] = chunk


def _parse_tool_inputs(message: Json) -> None:
    for block in [block for block in message["content"] if block.get("partial_json")]:
        try:
            block["input"] = json.loads(block.pop("partial_json"))
        except ValueError:
            if message["stop_reason"] != "max_tokens":
                raise
            message["content"].remove(block)  # the answer was cut off within this call


def _merge(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        if value is None or name == "logprobs":
            continue
        if name in ("choices", "tool_calls"):  # their pieces interleave
            for item in value:
                _merge(_entry(whole.setdefault(name, []), item), item)
        elif isinstance(value, dict):
            _merge(whole.setdefault("message" if name == "delta" else name, {}), value)
        elif name in _GROWING and name in whole:
            whole[name] += value
        else:
            whole[name] = value


def _entry(entries: list[Json], piece: Json) -> Json:
    """Return the entry that has the piece's index, and add it if it is new."""
    index = piece.get("index", 0)
    for entry in entries:
        if entry["index"] == index:
            return entry
    entries.append({"index": index})
    return entries[-1]
