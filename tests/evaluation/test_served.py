"""The judgement of a server's replies. tests/vllm and tests/gpu take them from a real one."""

import random

import pytest

from eagle3pipe.drafts.acceptance import drafts_in
from eagle3pipe.evaluation.agreement import PROBE_TOKENS, compare, probe_starts, without_tokens
from eagle3pipe.evaluation.figures import Replayed, summarise
from eagle3pipe.evaluation.served import Trial, measure_served, rate_of_a_stream, require_drafts
from eagle3pipe.settings import Settings
from eagle3pipe.store.evaluations import StoredEvaluation
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import write_json

LENGTH = 120


def served(prompts=32, wrong=0.0, noise=0.0, strays=0.0, depths=(0, 0, 1, 2, 5), temperature=0, sampled=None):
    """A server whose drafts are `wrong` at some tokens, are others by `noise` at some of its steps, and whose
    answers leave the stored ones at a share of the tokens. Its whole answers may have `sampled` depths."""
    dice, stored = random.Random(0), list(range(LENGTH))
    replayed = [
        Replayed(str(n), 1, [min(dice.choice(depths), LENGTH - 1 - at) for at in stored[:-1]], LENGTH)
        for n in range(prompts)
    ]

    def changed(values, share):
        return [(each + 1) % 3 if dice.random() < share else each for each in values]

    own = [changed(each.depths, wrong) for each in replayed]

    def reply(turn, start, length):
        answer = stored[start : start + length]
        shared = next((n for n in range(len(answer)) if dice.random() < strays), len(answer))
        steps = changed(own[turn][start:], noise)[: len(answer) - 1]
        # A draft cannot be accepted on the stored answer beyond where the server has left that.
        steps = [
            min(each, max(shared - 1 - n, 0)) if shared < len(answer) else each
            for n, each in enumerate(steps)
        ]
        answer[shared:] = [-each - 1 for each in answer[shared:]]
        return {"answer": answer, "accepted": [accepted for _, accepted in drafts_in(steps, 3)]}

    replies = [reply(turn, 0, LENGTH) for turn in range(prompts)]
    for each in replies:
        if each["answer"] != stored or sampled:  # another answer has drafts of its own
            steps = [dice.choice(sampled or depths) for _ in stored[1:]]
            each["accepted"] = [accepted for _, accepted in drafts_in(steps, 3)]
    probes = [reply(turn, start, PROBE_TOKENS) for turn, start in probe_starts(replayed)]
    drafted = {"replies": replies, "probes": probes, "rates": {"1": 30, "8": 120, "12": 150}}
    plain = {
        "replies": [{"answer": stored, "accepted": []}] * prompts,
        "probes": [],
        "rates": {"1": 20, "8": 100, "12": 140},
    }
    trials = [without_tokens(each, [([1], stored)] * prompts, replayed) for each in (drafted, plain)]
    assert "answer" not in str(trials)
    return compare(*trials, replayed, 3, temperature), summarise(replayed, 3)


def test_a_server_that_drafts_as_the_replay_has_its_figures():
    found, replayed = served()
    keys = ("acceptance_length", "acceptance_by_position", "tokens", "drafts", "accepted", "samples")
    assert [found[key] for key in keys] == [replayed[key] for key in keys]
    assert (found["agrees"], found["agreement"]["rate"], found["warnings"]) == (True, 1, [])
    assert (found["tokens_per_second"], found["batched_tokens_per_second_without_draft"]) == (30, 140)


@pytest.mark.parametrize("strays", [0.02, 0.3])
def test_the_check_is_conclusive_although_nearly_every_answer_leaves_the_stored_one(strays):
    right, _ = served(strays=strays, noise=0.005)
    assert right["agrees"] and right["identical_answers"] < 8 and "answers differ" in right["warnings"][0]
    assert served(strays=strays, noise=0.005, temperature=1)[0]["warnings"] == []
    wrong, _ = served(strays=strays, noise=0.005, wrong=0.15)
    assert not wrong["agrees"] and "DISAGREES" in wrong["warnings"][0]


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ({"prompts": 1, "strays": 0.6}, "too few"),
        ({"depths": [0]}, "too few"),
        ({"noise": 0.1}, "agrees with itself"),
    ],
)
def test_inconclusive_is_not_agreement(case, why):
    found, _ = served(**case)
    assert (found["agrees"], found["agreement"]["verdict"]) == (False, "inconclusive")
    assert "inconclusive" in found["warnings"][0] and why in found["warnings"][0]


@pytest.mark.parametrize(
    ("sampled", "sign"), [([0, 0, 0, 1], "by -"), ([0, 3], "by +"), ([0, 0, 1, 2, 5], "")]
)
def test_whole_answers_that_are_accepted_unlike_the_stored_ones_are_no_agreement(sampled, sign):
    found, _ = served(temperature=0.7, sampled=sampled)
    assert (found["agreement"]["verdict"], found["agrees"]) == ("agrees", not sign)
    assert [sign in each for each in found["warnings"]] == [True] * bool(sign)


def test_an_inconclusive_comparison_of_the_first_release_is_no_agreement_either(tmp_path):
    stored = StoredEvaluation(tmp_path)
    write_json(stored.replayed, {"examples": []})
    for warnings in ([], ["The comparison with the replay is inconclusive: 29 of 31"]):
        write_json(stored.served, {"agrees": True, "warnings": warnings})
        assert stored.figures()["served"]["agrees"] == (not warnings)


def test_answers_that_loop_do_not_speed_the_timing_up():
    plain, looping = (list(range(100)), 2.0), ([7] * 100, 0.5)
    assert (rate_of_a_stream([plain, looping]), rate_of_a_stream([looping])) == (50, 200)


def test_a_server_that_did_not_speculate_gives_no_figure():
    with pytest.raises(Refusal, match="no drafts"):
        require_drafts(Trial([], ["a probe"], 1), {"replies": [{"accepted": []}]})


def test_without_vllm_the_user_is_told_how_to_get_it(tmp_path):
    settings = Settings(model={"path": "x"}, engine={"python": str(tmp_path / "python")})
    with pytest.raises(Refusal, match="scripts/install-engine"):
        measure_served(settings, None, {}, None, [], (tmp_path, tmp_path))
