"""Streamed chunks, put together into the reply that an unstreamed request would get."""

import json

from eagle3pipe.recorder.options import Json

_GROWING = {
    "text",
    "content",
    "reasoning",
    "reasoning_content",
    "thinking",
    "arguments",
    "partial_json",
    "token_ids",
}


def add_chunk(reply: Json, chunk: Json) -> None:
    """Add a chunk of any recorded route to `reply`."""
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
