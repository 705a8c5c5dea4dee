"""No text of a row is lost in silence."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle3pipe.data.convert import Converter
from eagle3pipe.data.parsing.shapes import ParseOptions
from eagle3pipe.data.rows import Row
from eagle3pipe.data.sessions import row_results
from eagle3pipe.settings.data import Source
from tests.data.examples import CHATS, TOOLS, assistant, turns, user
from tests.data.layouts import APIS, ENVELOPES, answer

TEMPLATES = [path.stem for path in sorted((CHATS / "templates").iterdir())]
STRAY_KEYS = ["note", "extra", "system", "content", "text", "reasoning", "args", "output", "instructions"]


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = [entry for key, entry in value.items() if key not in ("usage", "cache_control")]
    for entry in value if isinstance(value, list) else []:
        yield from objects_in(entry)


@st.composite
def rows(draw):
    """A row of any layout in which each text is a word of its own, some in fields where none belongs."""
    numbers = itertools.count()

    def word(chance=True):
        return f"w{next(numbers)}w" if chance or draw(st.booleans()) else ""

    answers = []
    for last in [False] * draw(st.integers(0, 2)) + [True]:
        count = draw(st.integers(0 if last else 1, 2))
        calls = [
            (f"c{len(answers)}{n}", word(), {"a": word(), "b": [word()]}, "" if last else word())
            for n in range(count)
        ]
        text = word(not calls) + draw(st.sampled_from(["", "", "", "</think>", "\n"])) + word(False)
        answers.append(answer(text, word(False), calls))
    request, response = draw(st.sampled_from(APIS))(word(), word(), answers, cut=draw(st.booleans()))
    request["tools"] = None
    for _ in range(draw(st.integers(0, 2))):
        holder = draw(st.sampled_from(list(objects_in([request, response]))))
        holder.setdefault(draw(st.sampled_from(STRAY_KEYS)), word())
    request |= draw(st.sampled_from([{}, {}, {"enable_thinking": False}]))
    return ENVELOPES[draw(st.sampled_from(list(ENVELOPES)))](request, response)


@settings(max_examples=60)
@given(rows())
def test_each_text_is_in_a_sample_or_its_row_is_rejected_or_counted(imitation, chatml, row):
    for prepare in [*map(imitation, TEMPLATES), chatml]:
        converter = Converter(prepare.chat, [ParseOptions(Source(), True)], 4096, 8)
        (result,) = row_results(converter, iter([(0, Row("file", 1, row))]), None, lambda: 9, 1)
        shown = "".join(
            prepare.chat.decode(list(memoryview(each.input_ids).cast("I"))) for each in result.samples
        )
        missing = [word for word in re.findall(r"w\d+w", str(row)) if word not in shown]
        assert result.rejection or bool(missing) == bool(result.losses)


@pytest.mark.parametrize(
    ("row", "loss"),
    [
        (turns("Q", "A") | {"hint": "Think of trees."}, "the field «hint»"),
        ({"messages": [user("Q"), assistant("A", critique="Too short.")]}, "the field «messages.critique»"),
        (
            {"prompt": "Q", "choices": [{"message": assistant(each)} for each in "AB"]},
            "«choices.message.content»",
        ),
        (turns("Q", "A", "Bye"), "messages after the last answer"),
        ({"messages": [user("Q"), assistant("A", reasoning="Hm.")]}, "reasoning"),
        (turns("Q", "A") | {"tools": TOOLS}, "tool definitions"),
    ],
)
def test_a_loss_is_counted_and_logged_with_its_first_row(chatml, caplog, row, loss):
    samples = chatml([turns("Other", "A") | {"id": "x1", "created_at": "Monday", "score": 3}, row])
    ((reason, count),) = samples.summary["losses"].items()
    assert loss in reason and count == 1
    assert re.search(rf"1 x {re.escape(reason)}, first at .*:2", caplog.text)


def test_the_kinds_of_loss_are_bounded(chatml):
    losses = chatml([turns(f"Q{n}", "A") | {f"f{n}": "lost"} for n in range(50)]).summary["losses"]
    assert len(losses) == 21 and sum(losses.values()) == 50


def test_answers_that_the_target_replaces_are_no_loss(chatml):
    row = {"question": "Q", "reasoning": "Hm.", "answer": "Unused."}
    assert chatml([row, turns("R", "Unused.")], responses="generate").summary["losses"] == {}
