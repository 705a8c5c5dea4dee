"""The official clients talk to a real vLLM through the recorder, and a run reads what it recorded."""

from collections import Counter

import pytest
import zstandard

from scripts.tools.check_recorder import KEY, run_check
from tests import tiny
from tests.vllm.environment import needs_vllm, serving

pytestmark = [pytest.mark.vllm, needs_vllm]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("recorder")


@pytest.fixture(scope="module")
def outcome(work):
    model = tiny.save_llama(work / "model")
    with serving(
        model, work / "vllm.log", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    ) as url:
        return run_check(url, str(model), work, sessions=2)


def test_the_replies_equal_those_without_the_recorder(outcome):
    assert len(outcome.check.sent) == 25 and outcome.check.unequal == []


def test_each_answer_is_supervised_once_with_the_servers_own_ids(outcome):
    assert len(outcome.check.with_ids) == 20
    assert Counter(outcome.check.with_ids) <= outcome.sampled and set(outcome.sampled.values()) == {1}
    assert "24 rows (4 as text)" in outcome.status and "rejected" not in outcome.summary


def test_hanging_up_stops_the_server(outcome):
    assert outcome.tokens_after_hanging_up < 400 and "1 x the client hung up" in outcome.status


def test_the_clients_key_is_not_recorded(outcome, work):
    (file,) = (work / "logs").iterdir()
    with zstandard.open(file, "rt") as content:
        text = content.read()
    assert '"endpoint":"/v1/messages"' in text and KEY not in text
