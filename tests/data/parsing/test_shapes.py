import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from eagle3pipe.data.convert import Converter
from eagle3pipe.data.parsing.shapes import ParseOptions, parse_row
from eagle3pipe.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, Row
from eagle3pipe.data.sessions import row_results
from eagle3pipe.settings.data import Source
from tests.data.examples import alarm, assistant, turns, user

PAIR = [user("Q"), assistant("A")]
SYSTEM = {"role": "system", "content": "S"}


def read(row, answers=True, **source):
    return parse_row(Row("file", 1, json.dumps(row)), ParseOptions(Source(**source), answers))[0].messages


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PAIR},
        PAIR,
        {"messages": json.dumps(PAIR)},
        {"messages": [json.dumps(message) for message in PAIR]},
        {"Messages": [{"Role": "USER", "Content": "Q"}, {"Role": " Assistant", "Content": "A"}]},
        {"messages": [user("Q"), assistant("A", tool_calls=None, reasoning_content=None)], "tools": None},
        {"messages": [{"role": "system", "content": ""}, *PAIR], "system": None, "images": []},
        {"messages": PAIR, "prompt": "a summary", "input_ids": [1, 2]},
        {"messages": None, "prompt": "Q", "response": "A"},
        {"messages": [user("Q")], "response": "A"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}},
        turns([{"type": "text", "text": "Q"}], [{"type": "output_text", "text": "A"}]),
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "input": float("nan"), "output": "A"},
        {"instruction": "", "input": "Q", "output": "A"},
        {"input": "Q", "output": "A"},
        {"input": [user("Q")], "output": "A", "reasoning": "off"},
        {"prompt": "Q", "response": "A", "thinking": False},
        {" Question ": "Q", "ANSWER": "A", "id": 7},
        {"prompt": "Q", "question": "Q", "completion": "A", "response": None},
        {"prompt": [user("Q")], "completion": [assistant("A")]},
        {"prompt": "Q", "chosen": PAIR, "rejected": [user("Q"), assistant("B")]},
        {"chosen": PAIR, "rejected": [user("Q"), assistant("B")]},
    ],
)
def test_shapes_of_one_question_and_answer(row):
    assert read(row) == PAIR


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"System Prompt": "S", "prompt": "Q", "response": "A"}, [SYSTEM, *PAIR]),
        ({"system": "S", "messages": [SYSTEM, *PAIR]}, [SYSTEM, *PAIR]),
        ({"instruction": "Q", "input": "I", "output": 12}, [user("Q\n\nI"), assistant("12")]),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, [user("q"), assistant("a"), *PAIR]),
        (turns([{"text": "one"}, "two"], "A"), [user("one\ntwo"), assistant("A")]),
    ],
)
def test_further_fields(row, expected):
    assert read(row) == expected


@pytest.mark.parametrize(
    "row",
    ["Q", {"prompt": "Q"}, {"turns": [{"content": "Q"}]}, {"problem": "Q", "solution": "S", "answer": {}}],
)
def test_prompts_alone(row):
    assert read(row, answers=False) == [user("Q")]


def test_settings_name_columns_and_roles():
    row = {"problem": "Q", "solution": "A", "answer": "4", "Ask": "other", "messages": None}
    assert read(row, columns={"answer": "solution"}) == PAIR
    assert read(row, columns={"prompt": "ask", "answer": "answer"}) == [user("other"), assistant("4")]
    row = {"log": [{"from": "Customer", "value": "Q"}, {"from": "agent", "value": "A"}]}
    assert read(row, columns={"messages": "log"}, roles={"customer": "user", "Agent": "assistant"}) == PAIR
    with pytest.raises(BadRow, match=r"data\.columns\.prompt=promt is not among"):
        read({"prompt": "Q", "response": "A"}, columns={"prompt": "promt"})


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("line", "reason", "detail"),
    [
        ({"messages": []}, "no messages", "empty"),
        (turns("Q"), "no answer", "data.responses=generate"),
        (turns("Q", " "), "empty answer", "data.responses=generate"),
        (turns("", "A"), "empty prompt", "no text"),
        ({"messages": [SYSTEM, assistant("A")]}, "no prompt", "user"),
        ({"messages": [{"content": "Q"}]}, "no role", "role"),
        ({"messages": [user("Q"), {"role": "mine", "content": "A"}]}, "unknown role", "data.roles.mine="),
        (turns([{"type": "image_url", "image_url": "cat.png"}], "A"), "image content", "only text"),
        ({"prompt": "Q", "response": "A", "images": ["cat.png"]}, "image content", "only text"),
        ({"text": "Q"}, "unknown columns", "data.columns.prompt"),
        ({"problem": "Q", "solution": "S", "answer": "A"}, "ambiguous columns", "data.columns.answer"),
        ({"prompt": {"0": "Q"}, "response": {"0": "A"}}, "wrong type", "must be text"),
        ({"prompt": ["Q", "R"], "response": ["A", "B"]}, "wrong type", "both lists"),
        (turns("Q", "A") | {"tools": [{"function": {"name": None}}]}, "wrong type", "needs a name"),
        (turns("Q", "A<|im_end|>B"), "stop token in answer", "<|im_end|>"),
        (turns("Q" * 100, "A"), "answer truncated away", "data.max_length=64"),
        (turns("Q \ud83d", "A"), "not UTF-8", "UTF-8"),
        (alarm(12), "template cannot render tool calls", "drop"),
        ({"input_ids": [5, 6, 272], "loss_mask": [0, 1, 1]}, "token outside the vocabulary", "272"),
        ({"input_ids": [5, -1, 7], "loss_mask": [0, 1, 1]}, "token outside the vocabulary", "-1"),
        ({"input_ids": [5, 6, 7], "loss_mask": [0, 1]}, "bad tokens", "length 3 and loss_mask 2"),
        ({"input_ids": [5, 6, 7]}, "bad tokens", "loss_mask"),
        ({"input_ids": [5, 6, 7], "loss_mask": [1, 1, 0]}, "no answer", "first two"),
        ('{"prompt": "cut of', "broken JSON", "Unterminated"),
        pytest.param(f'{{"x": {nested(MAX_NESTING)}}}', "nested too deeply", "64", id="deep"),
        pytest.param(nested(100_000), "nested too deeply", "64", id="deeper than Python's stack"),
        pytest.param(turns("Q" * MAX_ROW_CHARACTERS, "A"), "row too large", "4,000,000", id="large"),
    ],
)
def test_a_bad_row_is_listed_with_its_line_and_reason(chatml, tmp_path, line, reason, detail):
    path = tmp_path / "rows.jsonl"
    lines = [json.dumps(turns("1", "A")), "", line if isinstance(line, str) else json.dumps(line)]
    path.write_text("\n".join([*lines, json.dumps(turns("2", "A"))]))
    samples = chatml(path, max_length=64)
    (entry,) = chatml.rejected()
    assert [sample.row for sample in samples] == [1, 4]
    assert (entry["file"], entry["line"], entry["reason"]) == (str(path), 3, reason)
    assert detail in entry["detail"]
    assert samples.summary["rejected"] == {reason: 1}


WORDS = [
    "role",
    "content",
    "user",
    "assistant",
    "tool",
    "type",
    "text",
    "tool_calls",
    "function",
    "name",
    "id",
]
values = st.recursive(
    st.sampled_from([None, True, 1, 2.5, "", "[", '{"', *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=8,
)
FIELDS = ["messages", "prompt", "input", "chosen", "tools", "system", "history", "input_ids", "loss_mask"]


@pytest.mark.parametrize("reasoning_template", ["own"], indirect=True)
@given(value=values)
@example(value={"role": []})
def test_any_value_anywhere_gives_samples_or_a_rejection(thinker, value):
    rows = [value, *({"prompt": "Q", "chosen": "A", "loss_mask": [1], field: value} for field in FIELDS)]
    for index in range(4):
        for key in ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"):
            rows.append(alarm(12))
            rows[-1]["messages"][index][key] = value
    for generate in (True, False):
        converter = Converter(thinker.chat, [ParseOptions(Source(), not generate)], 2048, 8)
        numbered = ((0, Row("file", number, json.dumps(row))) for number, row in enumerate(rows))
        results = list(row_results(converter, numbered, None, lambda: 99, 1))
        assert sorted(result.line for result in results) == list(range(len(rows)))
        assert all(generate or 1 in packed.loss_mask for each in results for packed in each.samples)
