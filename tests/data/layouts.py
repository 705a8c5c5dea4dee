"""One request and its response, as each API would have logged them.

An answer is a dict with `text`, `reasoning` and `calls`, each of which is (id, name, arguments, result).
"""

import json

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "The tide at a port"}


def openai(system, prompt, answers, cut=False):
    def said(answer):
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for id, name, arguments, _ in answer["calls"]
        ]
        message = {
            "role": "assistant",
            "content": answer["text"] or None,
            "tool_calls": calls,
            "refusal": None,
        }
        return message | {"reasoning_content": answer["reasoning"]}

    messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    for answer in answers[:-1]:
        results = [
            {"role": "tool", "tool_call_id": id, "content": result} for id, _, _, result in answer["calls"]
        ]
        messages += [said(answer), *results]
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    choice = {"index": 0, "message": said(answers[-1]), "finish_reason": "length" if cut else "stop"}
    return (
        {"model": "kimi", "messages": messages, "tools": tools, "tool_choice": "auto", "user": "u-17"},
        {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice], "usage": {"total_tokens": 9}},
    )


def responses(system, prompt, answers, cut=False):
    def said(answer):
        thought = {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": answer["reasoning"]}],
        }
        text = {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": answer["text"]}],
        }
        calls = [
            {
                "type": "function_call",
                "id": "fc_1",
                "call_id": id,
                "name": name,
                "arguments": json.dumps(arguments),
            }
            for id, name, arguments, _ in answer["calls"]
        ]
        return [thought] * bool(answer["reasoning"]) + [text] * bool(answer["text"]) + calls

    items = [{"role": "user", "content": [{"type": "input_text", "text": prompt}]}]
    for answer in answers[:-1]:
        items += said(answer)
        items += [
            {"type": "function_call_output", "call_id": id, "output": result}
            for id, _, _, result in answer["calls"]
        ]
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    given = items if answers[1:] else prompt
    return (
        {"model": "kimi", "instructions": system, "input": given, "tools": tools, "user": "u-17"},
        {"object": "response", "output": said(answers[-1]), "status": "incomplete" if cut else "completed"},
    )


def anthropic(system, prompt, answers, cut=False):
    def said(answer):
        thought = {"type": "thinking", "thinking": answer["reasoning"], "signature": "c2ln"}
        calls = [
            {"type": "tool_use", "id": id, "name": name, "input": arguments}
            for id, name, arguments, _ in answer["calls"]
        ]
        return (
            [thought] * bool(answer["reasoning"])
            + [{"type": "text", "text": answer["text"]}] * bool(answer["text"])
            + calls
        )

    messages = [{"role": "user", "content": prompt}]
    for answer in answers[:-1]:
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": result}]}
            for id, _, _, result in answer["calls"]
        ]
        messages += [{"role": "assistant", "content": said(answer)}, {"role": "user", "content": results}]
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    reason = "max_tokens" if cut else "end_turn"
    return (
        {"model": "kimi", "system": blocks, "messages": messages, "tools": [TOOL | {"input_schema": SCHEMA}]},
        {"type": "message", "role": "assistant", "content": said(answers[-1]), "stop_reason": reason},
    )


def gemini(system, prompt, answers, cut=False):
    def said(answer):
        parts = [{"text": answer["reasoning"], "thought": True}] * bool(answer["reasoning"])
        parts += [{"text": answer["text"]}] * bool(answer["text"])
        parts += [
            {"functionCall": {"id": id, "name": name, "args": arguments}}
            for id, name, arguments, _ in answer["calls"]
        ]
        return {"role": "model", "parts": parts}

    contents = [{"parts": [{"text": prompt}]}]
    for answer in answers[:-1]:
        results = [
            {"functionResponse": {"name": name, "response": result}} for _, name, _, result in answer["calls"]
        ]
        contents += [said(answer), {"role": "user", "parts": results}]
    tools = [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}]
    return (
        {"systemInstruction": {"parts": [{"text": system}]}, "contents": contents, "tools": tools},
        {"candidates": [{"content": said(answers[-1]), "finishReason": "MAX_TOKENS" if cut else "STOP"}]},
    )


APIS = [openai, responses, anthropic, gemini]
ENVELOPES = {
    "flat": lambda request, response: request | response,
    "beside": lambda request, response: request | {"response": response},
    "nested": lambda request, response: {"ts": "2026-01-01 00:00", "request": request, "response": response},
    "as text": lambda request, response: {"request": json.dumps(request), "response": json.dumps(response)},
    "batch": lambda request, response: {
        **{"custom_id": "7", "method": "POST", "url": "/v1/x", "body": request},
        **{"response": {"status_code": 200, "request_id": "r", "body": response}, "error": None},
    },
    "deep": lambda request, response: {
        "input": {"inputBodyJson": request},
        "output": {"outputBodyJson": response},
    },
}


def answer(text="", reasoning="", calls=()):
    return {"text": text, "reasoning": reasoning, "calls": list(calls)}
