"""The inputs of ../shared/data, with the results that its README states."""

import json

import pytest

from eagle3pipe.system.errors import Refusal
from tests import tiny
from tests.data.examples import tokens

pytestmark = tiny.needs_shared
DATA = tiny.SHARED / "data"
SHAPES = DATA / "shapes"
END = "<|im_end|>"


def rows_of(name):
    return [json.loads(line) for line in (SHAPES / name).read_text().splitlines()]


def test_clean(chatml):
    expected = [[row["messages"][1]["content"] + END] for row in rows_of("clean.jsonl")]
    assert [chatml.supervised(sample) for sample in chatml(SHAPES / "clean.jsonl")] == expected


@pytest.mark.parametrize("name", ["alpaca.jsonl", "content_parts.jsonl", "sharegpt.json", "spreadsheet.csv"])
def test_same_as_clean(thinker, name):
    assert tokens(thinker(SHAPES / f"same_{name}", max_rejected=0)) == tokens(thinker(SHAPES / "clean.jsonl"))


def test_system_field(chatml):
    (field,), (message,) = (chatml([row]) for row in rows_of("system_field.jsonl"))
    assert tokens([field]) == tokens([message])
    assert chatml.text(field).count("<|im_start|>system\nAnswer briefly.") == 1
    assert chatml.supervised(field) == ["Jupiter is the largest planet." + END]


def test_alpaca_input(chatml):
    assert f"user\nTranslate to English.\n\nle chat{END}" in chatml.text(
        *chatml(SHAPES / "alpaca_input.jsonl")
    )


def test_reasoning(thinker):
    for row in rows_of("reasoning.jsonl"):
        (sample,) = thinker([row])
        assert thinker.text(sample).endswith(f"assistant<|im_middle|><think>Add them.</think>5{END}")
        assert thinker.supervised(sample) == [f"Add them.</think>5{END}"]


def test_tool_calls(thinker, chatml):
    for sample, when in zip(thinker(SHAPES / "tool_calls.jsonl"), ['"noon"', "12"], strict=True):
        call, answer = thinker.supervised(sample)
        assert f'{{"when": {when}}}' in call and answer == f"</think>Your alarm is set.{END}"
        assert "alarm 7 saved" in thinker.text(sample) and "alarm 7 saved" not in call
    with pytest.raises(Refusal, match="2 x template cannot render tool calls"):
        chatml(SHAPES / "tool_calls.jsonl")


def test_marker_in_user_text(chatml):
    assert chatml.supervised(*chatml(SHAPES / "marker_in_user_text.jsonl")) == [
        "Those are chat markers." + END
    ]


def test_bad_rows(chatml):
    assert [sample.row for sample in chatml(SHAPES / "bad_rows.jsonl", max_rejected=1)] == [1, 8]
    reasons = ["no messages", "no answer", "unknown role", "empty answer", "image content", "broken JSON"]
    assert [(entry["line"], entry["reason"]) for entry in chatml.rejected()] == list(enumerate(reasons, 2))
    with pytest.raises(Refusal, match=r"(?s)data\.max_rejected.*data\.roles\.my_model"):
        chatml(SHAPES / "bad_rows.jsonl", max_rejected=0.2)


def test_prompts_only(chatml):
    assert [sample.generate for sample in chatml(SHAPES / "prompts_only.jsonl", responses="generate")] == [
        True
    ] * 3
    with pytest.raises(Refusal, match=r"data\.responses=generate"):
        chatml(SHAPES / "prompts_only.jsonl")


@pytest.mark.parametrize("reasoning_template", ["kimi"], indirect=True)
@pytest.mark.parametrize(
    ("name", "rows", "responses"),
    [
        ("gsm8k_train.jsonl", 4000, "generate"),
        ("gsm8k_test.jsonl", 200, "keep"),
        ("alpaca_en.json", 999, "keep"),
        ("glaive_toolcall.json", 300, "keep"),
        ("glaive_toolcall.json", 300, "generate"),
    ],
)
def test_public_files_prepare_without_a_rejection(thinker, name, rows, responses):
    summary = thinker(DATA / name, responses=responses, max_length=32_768).summary
    assert (summary["rows"], summary["rejected"], summary["truncated"]) == (rows, {}, 0)
    assert summary["samples"] + summary["duplicates"] + summary["merged"] == rows
