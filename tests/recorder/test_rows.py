"""What is recorded on each route, and what a run makes of it."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.recorder.rows import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from eagle3pipe.recorder.tap import Tap
from tests.recorder.servers import ANSWER, PROMPT, asking, chat_events, chat_reply, event


def tapped(route, request, reply, headers=None):
    """Returns the rows, and what the client got. A list is a stream."""
    tap = Tap(route, json.dumps(request).encode(), headers or {})
    if isinstance(reply, list):
        shown = b"".join(tap.pass_events(each) for each in map(event, reply))
    else:
        shown = tap.pass_body(json.dumps(reply).encode())
    return tap.rows(), shown


def test_a_row_has_the_ids_and_the_facts_of_its_request():
    began = time.time() - 0.001
    request = asking(temperature=0.6, top_p=0.95, max_tokens=9, session_id="s1", api_key="sk-1", user="ann")
    (row,), _ = tapped(CHAT, request, chat_reply({"return_token_ids": True}), {"authorization": "sk-2"})
    assert began <= row.pop("began") <= row.pop("ended") <= time.time() + 0.001
    assert (list(row.pop("prompt_token_ids")), list(row.pop("token_ids"))) == (PROMPT, ANSWER)
    assert row == {
        "endpoint": CHAT,
        "model": "tiny",
        "sampling": {"temperature": 0.6, "top_p": 0.95, "max_tokens": 9},
        "session_id": "s1",
        "finish_reason": "stop",
        "text": "Oak",
    }


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"metadata": {"conversation_id": "a-1"}}, {}),
        ({"metadata": {"user_id": "user_9f_account__session_a-1"}}, {}),
        ({"metadata": {"user_id": '{"device_id":"9f","session_id":"a-1"}'}}, {}),
        ({"metadata": "a note"}, {"x-session-id": "a-1"}),
    ],
)
def test_the_session_is_found_where_clients_put_it(fields, headers):
    (row,), _ = tapped(CHAT, asking(**fields), chat_reply({}), headers)
    assert row["session_id"] == "a-1"


@given(st.lists(st.integers(0, 900)), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_may_arrive_in_any_pieces(cuts, newline):
    sent, expected = (
        b"".join(chat_events({"n": 2, "return_token_ids": ids})).replace(b"\n", newline)
        for ids in (True, False)
    )
    tap, places = Tap(CHAT, json.dumps(asking(stream=True)).encode(), {}), sorted({0, *cuts, len(sent)})
    pieces = [sent[start:stop] for start, stop in zip(places, places[1:], strict=False)]  # noqa: RUF007
    assert b"".join(tap.pass_events(piece) for piece in pieces) == expected
    assert [list(row["token_ids"]) for row in tap.rows()] == [ANSWER, [id + 1 for id in ANSWER]]


def test_ids_that_fall_short_of_the_servers_count_are_not_recorded():
    reply = chat_reply({"return_token_ids": True}) | {"usage": {"completion_tokens": 5}}
    with pytest.raises(ValueError, match="wrote 5 tokens, and gave the ids of 4"):
        tapped(CHAT, asking(), reply)


def test_a_completion_that_echoes_its_prompt_is_left_as_it_is():
    body = json.dumps({"prompt": "A", "echo": True}).encode()
    tap = Tap(COMPLETIONS, body, {})
    assert tap.request_body() == body
    tap.pass_body(b'{"choices": [{"text": "AB", "finish_reason": "length"}]}')
    assert tap.rows() == []


def test_a_text_row_has_no_key_from_the_request_or_its_echo():
    tools = [
        {
            "type": "mcp",
            "server_url": "https://a.example/sk-1",
            "authorization": "sk-2",
            "headers": {"a": "sk-3"},
        }
    ]
    tools.append({"type": "namespace", "tools": list(tools)})
    request = {"input": "Hi", "tools": tools, "api_key": "sk-4", "metadata": {"token": "sk-5"}}
    rows, _ = tapped(RESPONSES, request, request | {"status": "completed", "output": []})
    assert rows[0]["request"]["input"] == "Hi" and "sk-" not in json.dumps(rows)


def anthropic_events():
    blocks = [
        ({"type": "thinking", "thinking": ""}, "thinking", ["Look ", "it up."]),
        ({"type": "text", "text": ""}, "text", ["One ", "moment."]),
        (
            {"type": "tool_use", "id": "c1", "name": "tide", "input": {}},
            "partial_json",
            ['{"port": "Ob', 'an"}'],
        ),
    ]
    yield {
        "type": "message_start",
        "message": {"role": "assistant", "content": [], "usage": {"input_tokens": 9}},
    }
    for index, (block, name, pieces) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for piece in pieces:
            yield {"type": "content_block_delta", "index": index, "delta": {"type": "delta", name: piece}}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 7}}
    yield {"type": "message_stop"}


def chat_chunks():
    call = {"index": 0, "id": "c1", "type": "function", "function": {"name": "tide", "arguments": ""}}
    deltas = [
        {"role": "assistant"},
        {"reasoning": "Look "},
        {"reasoning": "it up."},
        {"content": "One moment."},
    ]
    deltas.append({"tool_calls": [call]})
    deltas += [
        {"tool_calls": [{"index": 0, "function": {"arguments": each}}]} for each in ('{"port": "Ob', 'an"}')
    ]
    yield from ({"choices": [{"index": 0, "delta": delta}]} for delta in deltas)
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}


def responses_events():
    output = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look it up."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"port": "Oban"}'},
    ]
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    yield {"type": "response.completed", "response": {"status": "completed", "output": output}}


STREAMS_WITHOUT_IDS = {
    MESSAGES: (asking("Tide?", system="Be brief.", stop_sequences=["Z"]), list(anthropic_events())),
    CHAT: (
        {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tide?"}]},
        list(chat_chunks()),
    ),
    RESPONSES: ({"instructions": "Be brief.", "input": "Tide?"}, list(responses_events())),
}


@pytest.mark.parametrize("route", STREAMS_WITHOUT_IDS)
def test_a_stream_without_its_end_gives_no_row(route):
    request, events = STREAMS_WITHOUT_IDS[route]
    assert tapped(route, request, events[:-2])[0] == []


def test_an_aborted_answer_gives_no_row():
    reply = chat_reply({"return_token_ids": True})
    reply["choices"][0]["finish_reason"] = "abort"
    assert tapped(CHAT, asking(), reply)[0] == []


def test_a_tool_call_that_the_limit_cut_off_is_left_out_of_its_row():
    *begun, _, block_stop, ending, _ = anthropic_events()
    (row,), _ = tapped(
        MESSAGES, asking(), [*begun, block_stop, ending | {"delta": {"stop_reason": "max_tokens"}}]
    )
    assert [block["type"] for block in row["response"]["content"]] == ["thinking", "text"]
    with pytest.raises(ValueError, match="not what the API describes"):
        tapped(MESSAGES, asking(), [*begun, block_stop, ending])
