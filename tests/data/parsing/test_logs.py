"""Rows that hold a request and its response."""

import json

import pytest

from eagle3pipe.data.tally import describe
from tests.data.examples import assistant, tokens, turns, user
from tests.data.layouts import APIS, ENVELOPES, answer, gemini, openai
from tests.data.tiktoken_tokenizer import save_tiktoken_tokenizer

END = "<|im_end|>"
CALLS = [("a", "tide", {"port": "Leith"}, "low"), ("b", "tide", {"port": "Cork"}, "high")]
STORY = (
    "Be brief.",
    "Tides?",
    [answer("I will look.", "Two ports.", CALLS), answer("Low, high.", "Both are in.")],
)


@pytest.fixture(scope="module")
def thinker(preparer):
    return preparer(save_tiktoken_tokenizer, trust_remote_code=True)


def logged(*story, **options):
    return ENVELOPES["nested"](*openai(*story, **options))


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize("api", APIS)
def test_every_layout_gives_the_sample_of_the_plain_conversation(thinker, imitation, api, envelope):
    for prepare in (thinker, imitation("think")):  # the second shows the tools as they are given
        for count in (1, 2):
            story = (*STORY[:2], STORY[2][:count])
            request, response = openai(*story)
            plain = {
                "messages": [*request["messages"], response["choices"][0]["message"]],
                "tools": request["tools"],
            }
            row = ENVELOPES[envelope](*api(*story))
            for responses in ("keep", "generate"):
                samples = prepare([row], responses=responses)
                assert tokens(samples) == tokens(
                    prepare([plain if responses == "keep" else request], responses=responses)
                )
                assert samples.summary["losses"] == {}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("last", "supervised"), [(answer("Lo", "Hm."), "Hm.</think>Lo"), (answer("", "One, tw"), "One, tw")]
)
def test_an_answer_that_hit_the_limit_has_no_stop_token(thinker, api, last, supervised):
    (sample,) = thinker([ENVELOPES["batch"](*api("S", "Q", [last], cut=True))])
    assert thinker.supervised(sample) == [supervised]


def test_the_limit_is_also_read_from_a_column_or_a_message(thinker):
    rows = [
        {"prompt": "Q", "response": "Lo", "finish_reason": "length"},
        {"messages": [user("R"), assistant("Lo", finish_reason="length")]},
    ]
    assert [thinker.supervised(sample) for sample in thinker(rows)] == [["</think>Lo"]] * 2


def test_a_call_that_hit_the_limit_is_counted_as_lost(thinker):
    row = logged("S", "Q", [answer("Wait.", "Hm.", CALLS[:1])], cut=True)
    row["response"]["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = '{"port": "Lei'
    samples = thinker([row])
    assert thinker.supervised(*samples) == ["Hm.</think>Wait."]
    assert "1 used without the field «response.choices.message.tool_calls" in describe(samples)


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"thinking": False}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning_effort": "none"},
        {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
    ],
)
def test_a_row_may_turn_thinking_off(thinker, switch):
    request, response = openai("S", "Q", [answer("Write </think> there.")])
    (sample,) = thinker([{"request": request | switch, "response": response}])
    assert thinker.supervised(sample) == [f"Write </think> there.{END}"]
    (prompt,) = thinker([turns("Q", "A", "R") | switch], responses="generate")
    second = thinker.chat.next_prompt(prompt, [thinker.chat.encode(f"A{END}")])
    assert all(thinker.chat.decode(ids).endswith("<think></think>") for ids in (prompt.input_ids, second))


def test_a_row_may_turn_thinking_on(preparer):
    prepare = preparer(save_tiktoken_tokenizer, trust_remote_code=True, thinking=False)
    row = turns("Q", "<think>R</think>A")
    samples = prepare([row | {"thinking": {"type": "enabled", "budget_tokens": 99}}, row])
    assert [prepare.supervised(sample) for sample in samples] == [[f"R</think>A{END}"], [f"A{END}"]]
    assert list(samples.summary["losses"].values()) == [1]


@pytest.mark.parametrize(
    "columns",
    [
        {"messages": "log.sent.messages", "answer": "log.got.choices.0.message"},
        {"messages": "log.sent", "answer": "log.got"},
        {"messages": "Log.Sent.Messages", "answer": "log.got.choices[0]"},
    ],
)
def test_columns_take_dotted_paths(thinker, columns):
    request, response = openai(*STORY, cut=True)
    decoy = dict(zip(("request", "response"), openai("S", "Other", [answer("Other")]), strict=True))
    samples = thinker([decoy | {"log": {"sent": request, "got": response}}], columns=columns)
    assert tokens(samples) == tokens(thinker([logged(*STORY, cut=True)]))


def test_a_dotted_path_may_lead_to_text_or_be_a_columns_own_name(thinker):
    rows = [
        {"a": {"ask": "Q"}, "b": [{"say": "A"}]},
        {"a.ask": "Q", "b.0.say": "A"},
        {"a": {"ask": "Q"}, "b": []},
    ]
    samples = thinker(rows, columns={"prompt": "a.ask", "answer": "b.0.say"})
    assert tokens(samples) == tokens(thinker([turns("Q", "A")])) and samples.summary["duplicates"] == 1
    assert samples.summary["rejected"] == {"missing column": 1}


def test_requests_that_cannot_be_used_say_why(thinker):
    request, response = openai("S", "Q", [answer("A")])
    rows = [
        {"request": request, "response": response},
        {"request": request, "response": {"error": {"message": "overloaded"}}},
        {"request": {"model": "kimi", "input": "Go on.", "previous_response_id": "resp_1"}},
        {"contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": ""}}]}]},
        {"messages": [user("Q"), assistant("", tool_calls=[{"name": "tide", "with": {"port": 7}}])]},
        {"request": request, "response": json.dumps(response)[:-40]},
        {"request": request, "response": 'data: {"choices": [{"delta": {"content": "A"}}]}\n\ndata: [DONE]'},
    ]
    assert len(thinker(rows)) == 1
    reasons = [
        "no answer",
        "history not in the row",
        "image content",
        "unknown content",
        *["broken JSON"] * 2,
    ]
    assert [entry["reason"] for entry in thinker.rejected()] == reasons


def test_each_source_of_a_mix_has_its_own_responses(thinker):
    logs, public = thinker.write([logged(*STORY)]), thinker.write([turns("Q", "A")])
    for default, entries in (
        ("generate", ({"responses": "keep"}, {})),
        ("keep", ({}, {"responses": "generate"})),
    ):
        mix = [{"path": str(path)} | entry for path, entry in zip((logs, public), entries, strict=True)]
        assert [sample.generate for sample in thinker(None, mix=mix, responses=default)] == [False, True]


REPLY = json.dumps({"choices": [{"message": assistant("A")}]})
ASK = {"messages": [user("Q")]}


@pytest.mark.parametrize(
    ("row", "supervised"),
    [
        ({"request": ASK, "response": json.dumps(assistant("A"))}, "A" + END),
        ({"request": ASK, "response": "A"}, "A" + END),
        (
            {"messages": [user("Q"), assistant('{"a":')], "content": " 1}", "stop_reason": "end_turn"},
            '{"a": 1}' + END,
        ),
        ({"messages": [user("Q"), assistant("A")], "choices": [{"message": assistant("A")}]}, "A" + END),
        (
            {"request": ASK, "response": {"output": {"message": assistant("A")}, "stopReason": "max_tokens"}},
            "A",
        ),
        (ASK | {"choices": [{"message": assistant("A"), "finish_reason": "FinishReason.MAX_TOKENS"}]}, "A"),
        (turns("Q", "A") | {"judge": {"choices": [{"message": assistant("Good.")}]}}, "A" + END),
        ({"prompt": json.dumps(ASK), "response": REPLY}, REPLY + END),
        ({"prompt": '{"add": 1}', "response": "2", "meta": {"model": "m", "prompt": "A form"}}, "2" + END),
    ],
)
def test_other_responses(chatml, row, supervised):
    (sample,) = chatml([row])
    assert chatml.supervised(sample) == [supervised] and "A form" not in chatml.text(sample)


@pytest.mark.parametrize(
    "failure",
    [
        {"response": "<html>Bad Gateway</html>", "status_code": 502},
        {"response": '{"object": "error", "message": "No."}'},
        {"response": '{"detail": "Not Found"}'},
        {"response": {"status_code": 400, "body": {}}},
    ],
)
def test_a_servers_error_is_no_answer(chatml, failure):
    assert chatml([turns("R", "A"), {"request": ASK} | failure]).summary["rejected"] == {"no answer": 1}


def test_options_may_lie_in_an_object_of_their_own(thinker):
    request, response = gemini("S", "Q", [answer("A")])
    config = {"system_instruction": "S", "tools": request["tools"], "thinking_config": {"thinking_budget": 0}}
    row = {"contents": request["contents"], "config": config} | response
    assert tokens(thinker([row])) == tokens(thinker([request | response | {"enable_thinking": False}]))
