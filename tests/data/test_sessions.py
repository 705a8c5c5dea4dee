"""Requests that repeat the one before."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle3pipe.data.prompts import prepare_evaluation
from eagle3pipe.data.tally import describe
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.evaluate import EvaluateSettings
from tests.data.examples import assistant, tokens, turns, user
from tests.data.layouts import APIS, ENVELOPES, answer, openai
from tests.data.tiktoken_tokenizer import save_tiktoken_tokenizer

END = "<|im_end|>"


@pytest.fixture(scope="module")
def thinker(preparer):
    return preparer(save_tiktoken_tokenizer, trust_remote_code=True)


def requests(name, count, api=openai, forgetful=False, system=lambda number: "S"):
    """A `forgetful` client does not send reasoning back."""
    answers = [
        answer("", f"{name} {n}.", [(f"c{n}", "tide", {"port": f"{name}{n}"}, "low")]) for n in range(count)
    ]
    history = [each | {"reasoning": ""} for each in answers] if forgetful else answers
    return [
        ENVELOPES["nested"](*api(system(number), f"Task {name}", [*history[:number], answers[number]]))
        for number in range(count)
    ]


def thoughts(prepare, samples):
    return Counter(text.partition("</think>")[0] for sample in samples for text in prepare.supervised(sample))


def once(**counts):
    return {f"{name} {number}.": 1 for name, count in counts.items() for number in range(count)}


@settings(max_examples=20)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_in_any_order_layout_and_file_they_give_the_samples_of_the_last_ones(thinker, counts, rng):
    sessions = [requests(f"s{n}", count, rng.choice(APIS)) for n, count in enumerate(counts)]
    rows = [
        row
        for session in sessions
        for row in rng.sample(session[:-1], len(session[:-1]) // 2 + len(session[:-1]) % 2)
    ]
    rows += [session[-1] for session in sessions] * 2
    rng.shuffle(rows)
    files = [{"path": str(thinker.write(rows[start::2]))} for start in range(2)]
    samples = thinker(None, mix=files)
    assert sorted(tokens(samples)) == sorted(tokens(thinker([session[-1] for session in sessions])))
    summary = samples.summary
    assert summary["samples"] + summary["merged"] + summary["duplicates"] == summary["rows"] == len(rows)


def test_the_summary_says_what_merging_saved(thinker):
    rows = requests("a", 3)
    saved = sum(thinker([row]).summary["tokens"] for row in rows[:2])
    assert f"2 earlier requests merged into their sessions (saving {saved:,} tokens)" in describe(
        thinker(rows)
    )


@pytest.mark.parametrize("client", [{"forgetful": True}, {"system": "It is {}.".format}])
def test_a_history_that_the_client_alters_is_supervised_only_as_it_was_written(thinker, client):
    rows = [row for name in "abcdefgh" for row in requests(name, 3, **client)]
    random.Random(0).shuffle(rows)
    samples = thinker(rows, held_out=0.5)
    assert thoughts(thinker, samples) == once(**dict.fromkeys("abcdefgh", 3))
    assert samples.summary["altered"] == 16
    sides = {(thinker.supervised(sample)[0][0], sample.held_out) for sample in samples}
    assert len(sides) == 8 and {held for _, held in sides} == {True, False}


def test_requests_with_one_session_id_share_a_side_whatever_their_history(thinker):
    rows = [
        turns(f"Summary {number}", "A") | {"metadata": {"session_id": number % 5}} for number in range(40)
    ]
    assert len({(sample.row % 5, sample.held_out) for sample in thinker(rows, held_out=0.5)}) == 5


def test_branches_supervise_their_common_answer_once_and_a_later_one_changes_no_sample(chatml):
    trunk = ["Q", "A"]
    rows = [turns(*trunk, "R", "B"), turns(*trunk), turns(*trunk, "S", "C", "T", "D")]
    first, second = chatml(rows)
    assert [chatml.supervised(each) for each in (first, second)] == [
        ["A" + END, "B" + END],
        ["C" + END, "D" + END],
    ]
    assert first.id == next(iter(chatml(rows[:1]))).id
    assert first.held_out == second.held_out


def test_other_answers_or_system_texts_are_other_samples(thinker):
    rows = [turns("Q", "R</think>A"), turns("Q", "S</think>A"), turns("Q", "A")]
    rows += [turns("T", "A", "U", "B") | {"system": system} for system in "XY"]
    assert [len(thinker.supervised(sample)) for sample in thinker(rows)] == [1, 1, 1, 2, 2]


def test_requests_that_weight_only_their_own_answer_make_one_sample(chatml):
    history = [user("Q"), assistant("A", weight=0), user("R")]
    (sample,) = chatml([{"messages": [*history, assistant("B")]}, turns("Q", "A")])
    assert chatml.supervised(sample) == ["A" + END, "B" + END]


def test_a_failed_request_adds_no_second_copy(thinker):
    rows = requests("a", 3, forgetful=True)
    samples = thinker([rows[2] | {"response": {"error": "overloaded"}}, *rows])
    assert thoughts(thinker, samples) == once(a=3) and len(samples) == 3
    assert samples.summary["losses"] == {"a response, which the log lacks": 1}


def test_a_fault_costs_only_the_requests_that_have_it(chatml):
    texts = ["Q", "A", "R", "B", "S", f"C{END}", "T", "D"]
    samples = chatml([turns(*texts[:end]) for end in (8, 2, 6, 4)])
    assert [(sample.row, chatml.supervised(sample)) for sample in samples] == [(4, ["A" + END, "B" + END])]
    assert [(each["line"], each["reason"]) for each in chatml.rejected()] == [
        (line, "stop token in answer") for line in (1, 3)
    ]


def test_the_limit_counts_samples_and_no_answer_comes_twice_when_more_rows_are_needed(thinker):
    rows = [row for name in "abc" for row in requests(name, 3)]
    assert thoughts(thinker, thinker(rows, max_samples=3, shuffle=False)) == once(a=3, b=3, c=1)
    faulty = turns("Q", f"A{END}B")  # found only once the first batch is converted
    samples = thinker([*rows[:2], faulty, rows[0], rows[2]], max_samples=2, shuffle=False)
    assert thoughts(thinker, samples) == once(a=3) and samples.summary["rows"] == 5


def test_prompts_to_answer_are_merged_too(thinker):
    rows = requests("a", 4)
    samples = thinker(rows[::-1], responses="generate")
    assert [each.id for each in samples] == [each.id for each in thinker(rows[-1:], responses="generate")]
    assert samples.summary["merged"] == 3 and samples.summary["saved_tokens"] > 3 * samples.summary["tokens"]


def test_held_out_sessions_are_evaluated_at_any_of_their_requests(thinker):
    samples = thinker([requests(f"s{number}", 4)[-1] for number in range(30)], held_out=0.9)
    arguments = (thinker.model, thinker.target, samples, thinker.folder())
    prompts = [
        thinker.text(each) for each in prepare_evaluation(EvaluateSettings(), DataSettings(), *arguments)
    ]
    assert {text.count("low") for text in prompts} == {0, 1, 2, 3}
    assert all(text.endswith("<think>") for text in prompts)


def exchange(*texts, **fields):
    *history, last = turns(*texts)["messages"]
    return {"request": {"messages": history}, "response": {"choices": [{"message": last}]}} | fields


@pytest.mark.parametrize(
    "later",
    [
        pytest.param(
            [exchange("Q", "A", "R", "B"), exchange("Q", "A", "[cleared]", "B", "S", "C")], id="cleared"
        ),
        pytest.param([exchange("Q", "A", "R", "B"), exchange("Q", "B", "S", "C")], id="shortened"),
        pytest.param(
            [exchange("Q", "A", "R!", "B"), exchange("Q", "A", "R", "B", "S!", "C")], id="a reminder"
        ),
    ],
)
def test_a_history_that_the_client_rewrites_gives_no_answer_twice(chatml, later):
    samples = chatml([exchange("Q", "A"), *later])
    assert sorted(text for each in samples for text in chatml.supervised(each)) == [
        each + END for each in "ABC"
    ]
    assert len({each.held_out for each in samples}) == 1


def test_a_window_that_loses_the_first_words_needs_a_session_id(chatml):
    texts = ["Q", "A", "R", "B", "S", "C", "T", "D"]
    samples = chatml([exchange(*texts[max(end - 4, 0) : end], session_id="s") for end in (8, 6, 4, 2)])
    assert sorted(text for each in samples for text in chatml.supervised(each)) == [
        each + END for each in "ABCD"
    ]


def test_arguments_in_another_order_are_the_same_call(thinker):
    call, turned = (
        [("c", "tide", dict(each), "low")] for each in ([("a", 1), ("b", 2)], [("b", 2), ("a", 1)])
    )
    stories = [[answer(calls=call)], [answer(calls=turned), answer("Low.")]]
    assert thinker([ENVELOPES["flat"](*openai("S", "Q", each)) for each in stories]).summary["merged"] == 1


def test_a_rejected_branch_does_not_take_the_common_answer_with_it(chatml):
    samples = chatml([turns("Q", "A", "R", ""), turns("Q", "A", "S", "B")])
    assert [chatml.supervised(each) for each in samples] == [["A" + END], ["B" + END]]
    assert (samples.summary["rows"], samples.summary["rejected"]) == (2, {"empty answer": 1})


def test_a_datasets_rows_with_other_system_texts_are_unrelated(chatml):
    samples = chatml(
        [turns("Hi", "Hello") | {"system": "X"}, turns("Hi", "Hello", "R", "B") | {"system": "Y"}]
    )
    assert [(len(chatml.supervised(each)), each.held_out) for each in samples] == [(1, False), (2, True)]


def test_an_answer_that_is_given_again_is_supervised_again(chatml):
    (sample,) = chatml([exchange("Q", "A", "R", "A")])
    assert chatml.supervised(sample) == ["A" + END] * 2
