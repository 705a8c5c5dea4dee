import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.data.parsing.shapes import Conversation
from eagle3pipe.system.errors import Refusal
from tests import tiny
from tests.data.examples import alarm, assistant, tokens, turns, user
from tests.data.tiktoken_tokenizer import IDS, save_tiktoken_tokenizer

END = "<|im_end|>"
CUE = "<|im_assistant|>assistant<|im_middle|><think>"
CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.set_alarm:0<|tool_call_argument_begin|>"
    '{"when": %s}<|tool_call_end|><|tool_calls_section_end|><|im_end|>'
)
REASONED = {"messages": [user("What is 2+3?"), assistant("5", reasoning_content="Add them.")]}


def test_a_conversation_is_one_sample_and_equals_what_transformers_renders(chatml):
    from transformers import AutoTokenizer

    row = turns("One?", "First.", "Two?", "Second.")
    (sample,) = chatml([row])
    whole = AutoTokenizer.from_pretrained(chatml.model.path).apply_chat_template(row["messages"])
    assert sample.input_ids == whole["input_ids"][:-1]  # less the newline after the last turn
    assert chatml.supervised(sample) == ["First." + END, "Second." + END]


def test_a_greeting_and_an_unanswered_question_are_not_supervised(chatml):
    (sample,) = chatml([{"messages": [assistant("Welcome."), user("Hi"), assistant("Hello."), user("Bye")]}])
    assert chatml.supervised(sample) == ["Hello." + END]
    assert "Welcome." in chatml.text(sample) and "Bye" not in chatml.text(sample)


PIECES = ["a", "th", " ", "\n", "é", "你", "zebra", "assistant\n", "Probe answer", "Probe question"]
MARKERS = [END, "<|im_start|>", "<|im_start|>assistant\n", CUE, "</think>"]
prompts = st.lists(st.sampled_from(PIECES + MARKERS), min_size=1, max_size=6).map("".join)
answers = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)
dialogues = st.lists(st.tuples(prompts, answers, st.just("") | answers), min_size=1, max_size=4)


def messages_of(dialogue):
    return [
        message
        for prompt, answer, reasoning in dialogue
        for message in (user(prompt), assistant(answer, reasoning_content=reasoning))
    ]


def assert_each_answer_follows_its_prompt(prepare, dialogue, expected):
    messages, chat = messages_of(dialogue), prepare.chat
    sequences = chat.with_answers(Conversation(messages, []), 10_000).sequences
    assert [text for sequence in sequences for text in prepare.supervised(sequence)] == expected
    shown = [
        chat.decode(sequence.input_ids[:index])
        for sequence in sequences
        for index in range(1, len(sequence.loss_mask))
        if sequence.loss_mask[index] > sequence.loss_mask[index - 1]
    ]
    assert shown == [chat.template.render(messages[:end], prompt=True) for end in range(1, len(messages), 2)]
    return sequences


@given(dialogues)
def test_exactly_the_answers_are_supervised_whatever_the_user_types(chatml, dialogue):
    expected = [answer + END for _, answer, _ in dialogue]
    assert len(assert_each_answer_follows_its_prompt(chatml, dialogue, expected)) == 1


@given(dialogues)
def test_a_conversation_splits_only_where_the_template_drops_reasoning(thinker, dialogue):
    expected = [f"{reasoning}</think>{answer}{END}" for _, answer, reasoning in dialogue]
    sequences = assert_each_answer_follows_its_prompt(thinker, dialogue, expected)
    assert len(sequences) == 1 + sum(bool(reasoning) for *_, reasoning in dialogue[:-1])


@pytest.mark.parametrize(
    "row",
    [
        REASONED,
        turns("What is 2+3?", "<think>Add them.</think>5"),
        turns("What is 2+3?", "Add them.</think>5"),
        turns("What is 2+3?", [{"type": "thinking", "thinking": "Add them."}, {"type": "text", "text": "5"}]),
        {"question": "What is 2+3?", "reasoning": "Add them.", "answer": 5},
    ],
)
def test_reasoning_follows_the_generation_prompt(thinker, row):
    (sample,) = thinker([row])
    assert (
        thinker.text(sample) == f"<|im_user|>user<|im_middle|>What is 2+3?{END}{CUE}Add them.</think>5{END}"
    )
    assert thinker.supervised(sample) == ["Add them.</think>5" + END]
    assert sample.input_ids.count(IDS["<think>"]) == sample.input_ids.count(IDS["</think>"]) == 1


def test_with_thinking_off_the_reasoning_is_left_out(preparer, reasoning_template):
    prepare = preparer(save_tiktoken_tokenizer, reasoning_template, trust_remote_code=True, thinking=False)
    (sample,) = prepare([REASONED, turns("What is 2+3?", "<think>Add them.</think>5")])
    assert prepare.text(sample).endswith(f"{CUE}</think>5{END}")
    assert prepare.supervised(sample) == ["5" + END]


def test_calls_are_supervised_with_their_types_and_results_are_not(thinker):
    noon, twelve = thinker([alarm("noon"), alarm(12)])
    assert thinker.supervised(noon) == ["</think>" + CALL % '"noon"', "</think>It is set." + END]
    assert thinker.supervised(twelve)[0] == "</think>" + CALL % "12"
    assert "alarm 7 saved" in thinker.text(noon)
    assert "tool_declare<|im_middle|>type set_alarm;" in thinker.text(noon)  # from the tokenizer's own code


def test_reasoning_stays_in_a_chain_of_calls(thinker):
    (sample,) = thinker([alarm(12, reasoning_content="Use the tool.")])
    assert thinker.supervised(sample) == ["Use the tool.</think>" + CALL % "12", "</think>It is set." + END]


def test_other_spellings_of_a_call_give_the_same_tokens(thinker):
    speakers = ["human", "function_call", "observation", "gpt"]
    call = json.dumps({"name": "set_alarm", "arguments": '{"when":12}'})
    values = ["Wake me.", call, "alarm 7 saved", "It is set."]
    sharegpt = {
        "conversations": [{"from": who, "value": value} for who, value in zip(speakers, values, strict=True)],
        "tools": json.dumps([{"name": "set_alarm", "parameters": {"type": "object"}}]),
    }
    expected = tokens(thinker([alarm(12)]))
    assert tokens(thinker([sharegpt])) == tokens(thinker([alarm(12, "call_a1b2")])) == expected


def test_stop_tokens_are_the_end_of_turn_and_then_the_eos(thinker):
    samples = thinker([REASONED])
    assert samples.stop_token_ids == [IDS[END], IDS["[EOS]"]]
    text, ids = samples.tokenizer_probe
    assert thinker.chat.decode(ids) == text and {IDS["<think>"], IDS["</think>"], IDS[END]} <= set(ids)


def test_a_conversation_is_planned_as_one_sequence_only_where_history_is_kept(chatml, thinker):
    for prepare, sequences in ((chatml, 1), (thinker, 3)):
        (sample,) = prepare([{"turns": ["One?", "Two?", "Three?"]}], responses="generate")
        assert len(prepare.chat.outline(sample, 10**6)) == sequences
        assert prepare.chat.outline(sample, 10**6)[-1][1] == 3
        assert prepare.chat.outline(sample, len(sample.input_ids) + 1) == [(len(sample.input_ids), 1)]


def test_remote_code_runs_only_when_trusted(preparer):
    with pytest.raises(Refusal, match=r"model\.trust_remote_code=true"):
        preparer(save_tiktoken_tokenizer)([REASONED])


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('Never.') }}", "Never")]
)
def test_a_model_without_a_usable_template_is_refused(preparer, template, cause):
    with pytest.raises(Refusal, match=cause):
        preparer(tiny.save_tokenizer, template)([REASONED])


def template_of(answer, cue, question="<|im_start|>{{ m.content }}"):
    return (
        f"{{% for m in messages %}}{{% if m.role == 'user' %}}{question}{{% else %}}{answer}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{cue}{{% endif %}}"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            template_of("A:{{ m.content }}" + END, "A:<think>"),
            "Add them.</think>5" + END,
            id="only the generation prompt opens the tag",
        ),
        pytest.param(
            template_of("A:</think>{{ m.content }}" + END, "A:<think>"),
            "Add them.</think>5" + END,
            id="history has only the closing tag",
        ),
        pytest.param(
            template_of("A:<think> {{ m.reasoning_content }} </think>{{ m.content }}" + END, "A:"),
            "<think> Add them. </think>5" + END,
            id="the template writes the reasoning",
        ),
        pytest.param(
            template_of("A:({{ m.thinking }}){{ m.content }}" + END, "A:"),
            "(Add them.)5" + END,
            id="reasoning has another name",
        ),
        pytest.param(
            template_of("A:{{ m.content.split('</think>')[-1] }}" + END, "A:"),
            "<think>Add them.</think>5" + END,
            id="the model opens the tag",
        ),
        pytest.param(
            template_of("A:{{ m.content }}", "A:"), "5<|im_start|>", id="the next turn ends this one"
        ),
        pytest.param(
            template_of("A: {{ m.content }}", "A:", "Q: {{ m.content }}"), " 5" + END, id="no markers"
        ),
        pytest.param(
            template_of("A:{{ m.content }}" + END + "\n<|endoftext|>", "A:"),
            "5" + END,
            id="more after the end",
        ),
    ],
)
def test_other_kinds_of_template(preparer, template, expected):
    prepare = preparer(tiny.save_tokenizer, template)
    (sample,) = prepare([REASONED])
    assert prepare.supervised(sample) == [expected]
    assert sample.input_ids[-1] == prepare.chat.stop_token_ids[0]


def test_without_an_end_marker_a_call_ends_with_the_marker_of_its_result(preparer):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.when }}){% endfor %}"
    turn = "{% if m.role == 'tool' %}<|endoftext|>{% else %}A:{% endif %}{{ m.content }}" + calls
    prepare = preparer(tiny.save_tokenizer, template_of(turn, "A:"))
    assert prepare.supervised(*prepare([alarm(12)])) == [
        "set_alarm(12)<|endoftext|>",
        "It is set.<|im_start|>",
    ]


def test_a_generation_prompt_unlike_any_history_serves_only_for_generated_answers(preparer):
    prepare = preparer(tiny.save_tokenizer, template_of("A:{{ m.content }}" + END, "A:<plan>"))
    assert prepare.text(*prepare([REASONED], responses="generate")).endswith("A:<plan>")
    with pytest.raises(Refusal, match=r"template error.*data\.responses=generate"):
        prepare([REASONED])


def test_a_date_in_the_template_is_fixed(preparer):
    prepare = preparer(tiny.save_tokenizer, "{{ strftime_now('%F %T') }}" + tiny.CHATML)
    assert prepare.text(*prepare([REASONED])).startswith("2026-01-01 00:00:00")


def save_space_tokenizer(folder):
    """It adds a BOS token and a space to the start of every text, as SentencePiece does."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tiny.save_tokenizer(folder)
    special = ["<|endoftext|>", "<|im_start|>", END]
    alphabet = [*special, "▁", "\n", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))


def test_no_space_or_bos_slips_in_between_the_pieces(preparer):
    prepare, row = preparer(save_space_tokenizer), turns("One?", " First.", "Two?", "Second.")
    chat = prepare.chat
    (sample,) = prepare([row])
    assert sample.input_ids == chat.encode(chat.template.render(row["messages"], prompt=False))[:-1]
    assert 0 not in sample.input_ids
    (prompt,) = prepare([row], responses="generate")
    answer = sample.input_ids[len(prompt.input_ids) :][: len(" First.") + 1]
    assert chat.next_prompt(prompt, [answer]) == sample.input_ids[: -len("Second.") - 1]


def test_later_prompts_hold_the_targets_own_answers_id_for_id(thinker):
    (sample,) = thinker([turns("One?", "unused", "Two?", "unused", "Three?")], responses="generate")
    chat = thinker.chat
    answer = [IDS["</think>"], ord("t"), ord("h"), IDS[END]]  # the tokenizer would make one token of "th"
    second = chat.next_prompt(sample, [answer])
    assert chat.next_prompt(sample, []) == sample.input_ids
    assert second == sample.input_ids + answer + chat.encode(f"<|im_user|>user<|im_middle|>Two?{END}{CUE}")
    third = chat.next_prompt(sample, [answer, answer])
    assert third[: len(second) + len(answer)] == second + answer
    assert "Three?" in chat.decode(third) and "unused" not in chat.decode(third)
    assert chat.next_prompt(sample, [answer] * 3) is None


def test_generated_reasoning_is_dropped_from_the_next_prompt(thinker):
    (sample,) = thinker([{"turns": ["One?", "Two?"]}], responses="generate")
    chat = thinker.chat
    second = chat.decode(chat.next_prompt(sample, [chat.encode("Hmm.</think>First." + END)]))
    assert second == f"{thinker.text(sample)}</think>First.{END}<|im_user|>user<|im_middle|>Two?{END}{CUE}"


def test_a_tool_result_follows_the_call_that_it_answers(thinker):
    (sample,) = thinker([alarm(12)], responses="generate")
    chat = thinker.chat
    answer = chat.encode("</think>No tool is needed." + END)
    second = chat.decode(chat.next_prompt(sample, [answer]))
    assert CALL % "12" in second and "alarm 7 saved" in second and "No tool" not in second
    assert chat.next_prompt(sample, [answer, answer]) is None
