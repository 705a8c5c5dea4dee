"""The judgement of vLLM's counters. tests/vllm takes them from a real server."""

import pytest

from eagle3pipe.errors import Refusal
from eagle3pipe.evaluation.served import Measured, compare, measure_served, read_counters
from eagle3pipe.settings import Settings

TURNS = [([1], [7] * 101)] * 10
REPLAYED = {
    "acceptance_length": 2.0,
    "confidence_interval": [1.9, 2.1],
    "samples": 10,
    "tokens": 1010,
    "drafts": 500,
    "draft_tokens": 2,
}


def measured(drafts, by_position, token=7):
    """As two engines behind one server report it."""
    counts = [("num_drafts", "", drafts), ("num_accepted_tokens", "", sum(by_position))]
    counts += [("num_accepted_tokens_per_pos", f',position="{n}"', c) for n, c in enumerate(by_position)]
    text = "".join(
        f"# TYPE vllm:spec_decode_{name}_total counter\n"
        f'vllm:spec_decode_{name}_total{{engine="{engine}"{label}}} {count / 2}\n'
        f'vllm:spec_decode_{name}_created{{engine="{engine}"{label}}} 1.7e9\n'
        for name, label, count in counts
        for engine in (0, 1)
    )
    return Measured([[token] * 101] * 10, read_counters(text), 20.0, 100.0)


PLAIN = measured(0, [])


def test_tokens_accepted_past_the_end_of_answers_are_reported_but_are_no_disagreement():
    served = compare(measured(500, [310, 210]), PLAIN, TURNS, REPLAYED)
    assert (served["acceptance_length"], served["acceptance_by_position"]) == (2.04, [0.62, 0.42])
    assert (served["agrees"], served["identical_answers"], served["warnings"]) == (True, 10, [])


def test_two_percent_more_drafts_for_the_same_answers_is_loud():
    served = compare(measured(510, [300, 190]), PLAIN, TURNS, REPLAYED)
    assert not served["agrees"]
    assert "DISAGREES" in served["warnings"][0]


@pytest.mark.parametrize(("drafts", "agrees"), [(510, True), (600, False)])
def test_other_answers_leave_room_for_chance_and_no_more(drafts, agrees):
    served = compare(measured(drafts, [300, 700 - drafts], token=8), PLAIN, TURNS, REPLAYED)
    assert (served["agrees"], served["identical_answers"]) == (agrees, 0)
    assert ("inconclusive" in served["warnings"][0]) == agrees
    assert "10 of 10 answers differ" in served["warnings"][-1]


def test_a_server_that_did_not_speculate_gives_no_figure():
    with pytest.raises(Refusal, match="no drafts"):
        compare(PLAIN, PLAIN, TURNS, REPLAYED)


def test_without_vllm_the_user_is_told_how_to_get_it(tmp_path):
    settings = Settings(model={"path": "x"}, engine={"python": str(tmp_path / "python")})
    with pytest.raises(Refusal, match="scripts/install-engine"):
        measure_served(settings, None, tmp_path, None, [], [], REPLAYED, tmp_path)
