"""The rows in chats/, each of which stands for a kind that is easy to misread."""

import json

import pytest

from eagle3pipe.samples import CannotGoOn
from eagle3pipe.system.errors import Refusal
from tests.data.examples import CHATS, assistant, tokens, turns, user

STOP = "<|stop|>"
CALL = '<|call|>tide{"port": "Leith"}' + STOP


def rows_of(name):
    return [json.loads(line) for line in (CHATS / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "row", "template", "supervised"),
    [
        ("call_arguments", 0, "think", [f"</think>{CALL}", f"</think>Low.{STOP}"]),
        ("other_calls", 0, "think", [f"Ask.</think>{CALL}", f"</think>Low.{STOP}"]),
        ("other_calls", 1, "think", [f"Ask.</think>{CALL}", f"</think>Low.{STOP}"]),
        ("other_calls", 2, "think", [f"</think>{CALL}", f"</think>Low.{STOP}"]),
        ("calls_as_text", 0, "think", [f"</think>{CALL}", f"</think>Low.{STOP}"]),
        ("other_fields", 1, "think", [f"</think>Hi.{STOP}", f"</think>Oak.{STOP}"]),
        ("weight_zero", 0, "think", [f"</think>4{STOP}"]),
        ("tag_in_answer", 0, "think", [f"They mean the closing one.</think>Write </think> there.{STOP}"]),
        ("think_newlines", 0, "spaced", [f"Any will do.\n</think>\n\nOak.{STOP}"]),
        ("reasoning_as_part", 0, "strict", [f"<|ponder|>Any will do.<|done|>Oak.{STOP}"]),
        ("inline_think_in_channel", 0, "channels", [f"<|inner|>Any will do.<|end|><|aloud|>Oak.{STOP}"]),
        ("text_arguments", 0, "text_arguments", [CALL, f"Low.{STOP}"]),
        ("closed_cue", 0, "closed_cue", [f"Oak.{STOP}"]),
    ],
)
def test_what_is_supervised(imitation, name, row, template, supervised):
    prepare = imitation(template)
    samples = prepare([rows_of(name)[row]], max_rejected=0)
    assert [text for sample in samples for text in prepare.supervised(sample)] == supervised
    assert samples.summary["losses"] == {}


@pytest.mark.parametrize(
    ("name", "template", "text"),
    [
        ("other_fields", "think", "<|sys|>Answer in French.#<|user|>Hello.#<|bot|><think></think>Bonjour.#"),
        ("unclosed_think", "think", "<|user|>Count.#<|bot|><think>One, two, thr"),
        ("unclosed_think", "spaced", "<|user|>Count.#<|bot|><think>\nOne, two, thr"),
        ("unclosed_think", "strict", "<|user|>Count.<|bot|><|ponder|>One, two, thr"),
        ("think_newlines", "spaced", "<|user|>Name a tree.#<|bot|><think>\nAny will do.\n</think>\n\nOak.#"),
        ("closed_cue", "closed_cue", "<|user|>Name a tree.#<|bot|><|ponder|><|done|>Oak.#"),
        ("weight_zero", "text_arguments", "<|user|>2+2?#<|bot|>5#<|user|>Again.#<|bot|>4#"),
    ],
)
def test_the_whole_text(imitation, name, template, text):
    prepare = imitation(template)
    (sample,) = prepare(rows_of(name)[:1])
    assert prepare.text(sample) == text.replace("#", STOP) and sample.loss_mask[-1]


def test_request_logs(imitation):
    prepare, (nested, flat, batch) = imitation("think"), rows_of("request_logs")
    (sample,) = prepare([nested])
    assert tokens([sample]) == tokens(prepare([flat]))
    assert prepare.supervised(sample)[-1] == f"</think>def f(x):\n    return x  # 0{STOP}"
    (prompt,) = prepare([batch], responses="generate")
    last = prepare.chat.next_prompt(prompt, [prepare.chat.encode(f"</think>Hm.{STOP}")])
    assert last == sample.input_ids[: len(last)] and prepare.chat.decode(last).endswith("<|bot|><think>")
    assert "def f(x): pass" in prepare.chat.decode(last)


def test_agent_session(thinker):
    samples = thinker(CHATS / "agent_session.jsonl")
    assert tokens(samples) == tokens(thinker(rows_of("agent_session")[-1:]))
    (sample,) = samples
    reasoning = [text.partition("</think>")[0] for text in thinker.supervised(sample)]
    assert reasoning == [f"Look at file {number}." for number in range(4)] + ["Done."]
    alone = sum(thinker([row]).summary["tokens"] for row in rows_of("agent_session")[:-1])
    assert (samples.summary["merged"], samples.summary["saved_tokens"]) == (4, alone)


@pytest.mark.parametrize(
    ("name", "template", "written", "ending"),
    [
        ("calls_as_text", "think", "</think>No.", f"{CALL}<|result|>low{STOP}<|bot|><think>"),
        ("two_turns", "strict", "Ash.", f"<|bot|>Ash.{STOP}<|user|>Another.<|bot|>"),
        (
            "two_turns",
            "channels",
            "<|inner|>Any will do.<|end|><|aloud|>Ash.",
            f"<|bot|><|aloud|>Ash.{STOP}<|user|>Another.<|end|><|bot|>",
        ),
        (
            "two_turns",
            "channels",
            "<|aloud|>Ash.",
            f"<|bot|><|aloud|>Ash.{STOP}<|user|>Another.<|end|><|bot|>",
        ),
    ],
)
def test_the_second_prompt(imitation, name, template, written, ending):
    prepare = imitation(template)
    (sample,) = prepare(rows_of(name), responses="generate")
    second = prepare.chat.next_prompt(sample, [prepare.chat.encode(written + STOP)])
    assert prepare.chat.decode(second).endswith(ending)


def test_a_call_in_any_notation_stays_before_its_result(imitation):
    prepare = imitation("think")
    messages = [user("Tide?"), assistant("Action: tide Leith"), {"role": "tool", "content": "low"}]
    (sample,) = prepare([{"messages": messages}], responses="generate")
    second = prepare.chat.next_prompt(sample, [prepare.chat.encode(f"</think>No.{STOP}")])
    assert f"Action: tide Leith{STOP}<|result|>low" in prepare.chat.decode(second)


def test_an_answer_that_the_template_turns_down_does_not_pass_for_the_end(imitation):
    prepare = imitation("strict")
    (sample,) = prepare(rows_of("two_turns"), responses="generate")
    with pytest.raises(CannotGoOn, match="may not be empty"):
        prepare.chat.next_prompt(sample, [prepare.chat.encode(STOP)])


@pytest.mark.parametrize("responses", ["keep", "generate"])
def test_template_drops(imitation, responses):
    prepare = imitation("channels")
    with pytest.raises(Refusal, match="2 x template drops part of the row"):
        prepare(CHATS / "template_drops.jsonl", responses=responses)
    call, system = (entry["detail"] for entry in prepare.rejected())
    assert "a tool call, «'tide'»" in call and "system, «'Answer in French.'»" in system


def test_reasoning_in_two_places_must_agree(imitation):
    prepare = imitation("think")
    same, other = (
        {"messages": [user("Q"), assistant("<think>R</think>A", reasoning_content=each)]} for each in "RS"
    )
    assert tokens(prepare([turns("Q", "R</think>A")])) == tokens(prepare([same, other]))
    assert [entry["reason"] for entry in prepare.rejected()] == ["ambiguous reasoning"]
