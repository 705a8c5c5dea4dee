"""Logs with token ids: recordings, vLLM's replies and SGLang's request log."""

import csv
import gzip
import json
import random
from array import array
from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.data.prompts import prepare_evaluation
from eagle3pipe.recorder.rows import CHAT
from eagle3pipe.samples import Tokens, turns_of
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.store.recordings import RecordingFile
from eagle3pipe.system.errors import Refusal
from tests import tiny
from tests.recorder.servers import asking, chat_reply
from tests.recorder.test_rows import STREAMS_WITHOUT_IDS, tapped


def asked(preparer, text, history=()):
    """The prompt of a turn, in ChatML."""
    turn = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    return [*history, *preparer.chat.encode("\n" + turn if history else turn)]


def written(preparer, text, end="<|im_end|>"):
    return preparer.chat.encode(text + end)


def logged(preparer, prompt, *answers, **request):
    """A row of a gateway's log, whose request holds other text than its ids."""
    choices = [
        {"message": {"content": preparer.chat.decode(ids).removesuffix("<|im_end|>")}, "token_ids": ids}
        for ids in answers
    ]
    return {
        "request": asking("Other text", **request),
        "response": {"choices": choices, "prompt_token_ids": prompt},
    }


def turns_in(samples):
    return [turn for sample in samples for turn in turns_of(Tokens(sample.input_ids, sample.loss_mask))]


def record(preparer, rows):
    folder = preparer.run_dir.parent / f"logs{next(preparer.numbers)}"
    folder.mkdir()
    file = RecordingFile(folder / "a.recording.zst")
    for row in rows:
        file.append(row)
    file.close(finish=True)
    return folder


def recorded(prompt, answer, **more):
    return {"prompt_token_ids": array("I", prompt), "token_ids": array("I", answer), **more}


def session(preparer):
    """Three requests. The second answer was cut off, so the template ended that turn."""
    first = asked(preparer, "Tree?"), written(preparer, "Oak.")
    second = asked(preparer, "Bird?", first[0] + first[1]), written(preparer, "A wr", end="")
    third = asked(preparer, "Fish?", [*second[0], *second[1], 2]), written(preparer, "Cod.")
    return [first, second, third]


def test_a_session_is_one_sample_of_its_ids_in_any_order(chatml):
    turns = session(chatml)
    for order in permutations(turns):
        samples = chatml([logged(chatml, *turn) for turn in order])
        assert turns_in(samples) == turns and len(samples) == 1
        assert (samples.summary["merged"], samples.summary["losses"]) == (2, {})
        assert next(iter(samples)).row == order.index(turns[-1]) + 1


def test_an_answer_in_the_history_is_supervised_only_if_the_log_has_it(chatml):
    first, _, third = session(chatml)
    assert turns_in(chatml([logged(chatml, *first), logged(chatml, *third)])) == [first, third]


@given(st.data())
def test_in_any_tree_of_requests_each_answer_is_supervised_once(chatml, data):
    turns = []
    for _ in range(data.draw(st.integers(1, 12))):
        history = data.draw(st.sampled_from([[], *(prompt + answer for prompt, answer in turns)]))
        question, answer = data.draw(st.sampled_from("ab")), data.draw(st.sampled_from(["x", "y", "xy"]))
        turns.append((asked(chatml, question, history), written(chatml, answer)))
    order = data.draw(st.permutations(turns))
    samples = chatml(record(chatml, [recorded(*turn) for turn in order]))
    assert Counter(map(str, turns_in(samples))) == Counter(set(map(str, turns)))
    wholes = {bytes(array("I", prompt + answer)) for prompt, answer in turns}
    assert len(samples) == sum(
        not any(other != each and other.startswith(each) for other in wholes) for each in wholes
    )
    summary = samples.summary
    assert summary["rows"] == len(turns) == len(samples) + summary["merged"] + summary["duplicates"]


def test_every_layout_of_ids_gives_the_same_sample(chatml, tmp_path):
    prompt, answer = asked(chatml, "Tree?"), written(chatml, "Oak.")
    ids = {"prompt_token_ids": prompt, "token_ids": answer}
    choice = {"finish_reason": "stop", "message": {"content": "Oak."}}
    messages = {
        "input_messages": [{"tokens": prompt}],
        "output_messages": [{"tokens": answer, "message": "Oak."}],
    }
    layouts = [
        ids,
        {
            "request": {"prompt": "Raw"},
            "response": json.dumps({"choices": [ids | {"text": "Oak.", "finish_reason": "stop"}]}),
        },
        {"choices": [choice | {"prompt_token_ids": prompt, "response_token_ids": answer}]},
        {"choices": [choice], "sglext": {"input_ids": prompt, "output_ids": [answer]}},
        {"request": {"input": "Raw"}, "response": {"output": [{"type": "message"}], **messages}},
    ]
    for row in layouts:
        assert turns_in(chatml([row])) == [(prompt, answer)]
    with (tmp_path / "ids.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", *ids], ["Tree?", *ids.values()]])
    assert turns_in(chatml(tmp_path / "ids.csv")) == [(prompt, answer)]


def test_each_choice_is_a_sample_and_all_are_on_one_side(chatml):
    rows = [
        logged(chatml, asked(chatml, n), written(chatml, "Oak."), written(chatml, "Ash.")) for n in range(30)
    ]
    samples = list(chatml(rows, held_out=0.5))
    assert [chatml.supervised(sample)[0][:3] for sample in samples] == ["Oak", "Ash"] * 30
    assert [each.held_out for each in samples[::2]] == [each.held_out for each in samples[1::2]]


def test_a_session_whose_history_changes_stays_on_one_side_as_ids_or_text(thinker):
    """The template drops earlier reasoning, so no request continues another. They share a system text."""
    rows, template = [], thinker.chat.template
    for number in range(30):
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Question {number}"},
        ]
        if number % 2:
            messages.insert(1, {"role": "user", "content": "Notes that every session begins with."})
        for turn in range(2):
            prompt = thinker.chat.encode(template.render(messages, prompt=True))
            rows.append(recorded(prompt, written(thinker, f"Hm.</think>Answer {turn}")))
            messages = [
                *messages,
                {"role": "assistant", "content": f"Answer {turn}"},
                {"role": "user", "content": "And?"},
            ]
        rows += tapped(CHAT, {"messages": messages}, chat_reply({}))[0]
    samples = list(thinker(record(thinker, rows), held_out=0.5))
    sides = [{each.held_out for each in samples[start : start + 3]} for start in range(0, 90, 3)]
    assert len(samples) == 90 and {frozenset(each) for each in sides} == {
        frozenset([True]),
        frozenset([False]),
    }


def test_a_session_id_keeps_requests_with_nothing_else_in_common_on_one_side(chatml):
    rows = [recorded(asked(chatml, n), written(chatml, "Oak."), session_id=f"s{n // 2}") for n in range(60)]
    sides = [sample.held_out for sample in chatml(record(chatml, rows), held_out=0.5)]
    assert sides[::2] == sides[1::2] and len(set(sides)) == 2


def test_a_long_session_is_cut_and_a_long_prompt_is_rejected_with_the_length_that_fits(chatml):
    first, second, third = session(chatml)
    rows = [logged(chatml, *turn) for turn in (first, second, third, (asked(chatml, "x" * 1500), first[1]))]
    samples = chatml(rows, max_length=len(second[0]) + 2)
    assert turns_in(samples) == [first, (second[0], second[1][:2])] and samples.summary["truncated"] == 1
    ((line, detail),) = [(each["line"], each["detail"]) for each in chatml.rejected()]
    assert line == 4 and "data.max_length=2048 would fit" in detail


def test_max_samples_ends_the_reading(chatml):
    rows = [recorded(asked(chatml, n), written(chatml, "Oak.")) for n in range(50)]
    assert chatml(record(chatml, rows), max_samples=7).summary["rows"] == 7


def test_the_target_can_answer_recorded_prompts_anew_and_text_is_preferred_for_that(chatml):
    turns = session(chatml)
    folder = record(chatml, [recorded(*turn) for turn in turns])
    samples = chatml(folder, responses="generate")
    assert [(each.input_ids, each.generate, each.held_out) for each in samples] == [
        (prompt, True, False) for prompt, _ in turns
    ]
    evaluate = EvaluateSettings(path=str(folder))
    prompts = prepare_evaluation(evaluate, DataSettings(), chatml.model, chatml.target, None, chatml.folder())
    assert [each.input_ids for each in prompts] == [prompt for prompt, _ in turns]
    (sample,) = chatml([logged(chatml, [900_000], turns[0][1])], responses="generate")
    assert sample.input_ids == asked(chatml, "Other text")


def test_ids_of_another_tokenizer_are_refused_with_the_cause_and_the_fix(chatml):
    prompt, answer = asked(chatml, "Tree?"), written(chatml, "An old oak.")
    other = [id + 7 for id in answer]
    for row, reason in (
        (recorded([*prompt, 163_000], answer, text="An old oak."), "token outside the vocabulary"),
        (recorded(prompt, other, text="An old oak."), "ids of another tokenizer"),
        (recorded([id + 7 for id in prompt], [*other, 2]), "ids of another tokenizer"),
    ):
        with pytest.raises(Refusal, match=rf"{reason}.*set model\.path to the model that served"):
            chatml(record(chatml, [row]))


def test_a_parsers_changes_to_the_text_do_not_count_as_another_tokenizer(thinker):
    answer = written(thinker, "Think. </think>Its name is 橡树, or oa", end="")
    rows = [
        recorded([n, 5], answer, text=text)
        for n, text in enumerate([" Its name is 橡树, or", "橡\ufffd", "Think."])
    ]
    assert len(thinker(record(thinker, rows))) == 3


@pytest.mark.parametrize("ids", [[5, "...", 6], [5, -1], [5.5]])
def test_ids_that_are_no_numbers_are_rejected(chatml, ids):
    with pytest.raises(Refusal, match="bad tokens"):
        chatml([{"prompt_token_ids": ids, "token_ids": [2]}])


def test_a_flat_rows_ids_are_checked_against_its_answer_column(chatml):
    row = {"prompt": "Tree?", "response": "An old oak.", "prompt_token_ids": asked(chatml, "Tree?")}
    with pytest.raises(Refusal, match="ids of another tokenizer"):
        chatml([row | {"token_ids": [80, 90, 2]}])


def test_an_echo_of_the_prompt_and_an_answer_without_words_are_the_targets_own(chatml):
    texts = {" oak": "Of all the trees, my favourite is the oak", "?!": "?!", "\n<|im_end|>": ""}
    rows = [recorded([5, 6], written(chatml, answer, end=""), text=text) for answer, text in texts.items()]
    assert len(chatml(record(chatml, rows))) == 3


def test_ids_give_way_to_named_columns_and_to_a_loss_mask_and_junk_is_no_ids(chatml):
    prompt, wanted = asked(chatml, "Tree?"), written(chatml, "Ash.")
    ids = {"prompt_token_ids": prompt, "token_ids": written(chatml, "Oak.")}
    masked = {"input_ids": prompt + wanted, "loss_mask": [0] * len(prompt) + [1] * len(wanted)}
    for samples in (
        chatml([ids | {"q": "Tree?", "corrected": "Ash."}], columns={"prompt": "q", "answer": "corrected"}),
        chatml([ids | masked]),
        chatml([{"prompt": "Tree?", "answer": "Ash.", "prompt_token_ids": "n/a", "token_ids": "n/a"}]),
        chatml([{"prompt": "Tree?", "answer": "Ash.", "prompt_text": "Tree?", "token_ids": [5, 6]}]),
    ):
        assert turns_in(samples) == [(prompt, wanted)]


def test_ids_hold_the_history_that_a_request_only_names(chatml):
    turn = asked(chatml, "Tree?"), written(chatml, "Oak.")
    assert turns_in(chatml([logged(chatml, *turn, previous_response_id="r1")])) == [turn]


def test_a_prompt_with_an_image_is_rejected(preparer):
    seeing = preparer(tiny.save_tokenizer, config={"media_placeholder_token_id": 271})
    rows = [
        recorded([*image, *asked(seeing, "What is it?")], written(seeing, "Oak.")) for image in ([], [271])
    ]
    assert seeing(record(seeing, rows)).summary["rejected"] == {"image content": 1}


@pytest.mark.parametrize("route", STREAMS_WITHOUT_IDS)
def test_a_stream_that_was_recorded_as_text_is_read_whole(thinker, route):
    samples = thinker(record(thinker, tapped(route, *STREAMS_WITHOUT_IDS[route])[0]))
    (sample,) = samples
    (answer,) = thinker.supervised(sample)
    assert answer.startswith("Look it up.</think>One moment.") and '{"port": "Oban"}' in answer
    assert "Be brief." in thinker.text(sample) and samples.summary["losses"] == {}


def test_an_answer_whose_reasoning_was_withheld_is_not_taught(thinker, chatml):
    rows = tapped(CHAT, asking(include_reasoning=False), chat_reply({}))[0]
    with pytest.raises(Refusal, match="reasoning withheld"):
        thinker(record(thinker, rows))
    assert len(chatml(record(chatml, rows))) == 1


def sglang_line(event, request, output_ids=None, reason="stop", rid="a1", **facts):
    result = {
        "text": "Oak.",
        "output_ids": output_ids,
        "meta_info": {"finish_reason": {"type": reason}, **facts},
    }
    fields = {
        "timestamp": "2027-01-04T09:00:01",
        "event": f"request.{event}",
        "rid": rid,
        "obj": request,
        "out": result,
    }
    return f"[2027-01-04 09:00:01] {json.dumps(fields)}\n"


def test_sglangs_log_is_read_from_a_folder_with_its_rotated_files(chatml, tmp_path):
    first, answer = asked(chatml, "Tree?"), written(chatml, "Oak.")
    second, as_text = asked(chatml, "Again?", first + answer), asked(chatml, "As text")
    older = [
        sglang_line("received", {"input_ids": first}),
        sglang_line("finished", {"input_ids": first}, answer),
    ]
    newer = [
        sglang_line("finished", {"input_ids": second, "sampling_params": {"max_new_tokens": 0}}, []),
        sglang_line("finished", {"input_ids": second}, answer, completion_tokens=len(answer)),
        sglang_line("finished", {"input_ids": [5]}, answer, reason="abort"),
        sglang_line("finished", {"input_ids": [0]}, answer, rid="HEALTH_CHECK_1"),
        sglang_line("finished", {"input_ids": None, "text": chatml.chat.decode(as_text)}, answer),
    ]
    (tmp_path / "gpu.example_0.log.2027-01-04_08.gz").write_bytes(gzip.compress("".join(older).encode()))
    (tmp_path / "gpu.example_0.log").write_text("".join(newer), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "server.log").write_text("[2027-01-04 09:00:01] The server is up.\n")
    samples = chatml(tmp_path)
    assert turns_in(samples) == [(first, answer), (second, answer), (as_text, answer)]
    assert (samples.summary["rows"], samples.summary["rejected"]) == (3, {})


def test_what_sglang_has_cut_short_is_refused_with_the_option_to_set(chatml, tmp_path):
    answer = written(chatml, "Oak.")
    for line in (
        sglang_line("finished", {"input_ids": [5] * 1024 + ["..."] + [5] * 1024}, answer),
        sglang_line("finished", {"text": "a" * 1024 + "..." + "b" * 1024}, answer),
        sglang_line("finished", {"input_ids": [5]}, answer, completion_tokens=90),
        sglang_line("finished", {"rid": "a1"}),
    ):
        (tmp_path / "host_0.log").write_text(line)
        with pytest.raises(Refusal, match=r"cut by SGLang.*--log-requests-level 3"):
            chatml(tmp_path / "host_0.log")


def test_input_order_holds_across_rows_of_ids_and_text(chatml):
    rows = [logged(chatml, asked(chatml, n), written(chatml, "Oak.")) for n in range(10)]
    rows += [{"prompt": f"Tree {n}?", "answer": "Ash."} for n in range(10)]
    random.Random(0).shuffle(rows)
    assert [sample.row for sample in chatml(rows)] == list(range(1, 21))
