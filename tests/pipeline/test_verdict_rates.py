"""How often the verdict names a winner, on simulated replays in a real run folder."""

import json
import shutil

import numpy as np
import pytest

from eagle3pipe.evaluation.figures import Replayed, acceptance_length
from eagle3pipe.report.drift import weeks
from eagle3pipe.report.ranking import Ranking
from eagle3pipe.report.verdict import verdict
from eagle3pipe.store.record import RunRecord

DRAFT_TOKENS = 3


def store(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": 1} | content))  # without waiting for the disk


def simulated(folder, seed, gains, baseline, choosing, prompts):
    """The ranking of drafts whose chance of a right token is `gains` above the prompt's own."""
    shutil.rmtree(folder, ignore_errors=True)
    dice = np.random.default_rng(seed)
    chances = dice.uniform(0.2, 0.7, choosing + prompts)
    lengths = dice.integers(5, 40, choosing + prompts)
    names = [f"{number:016x}" for number in range(len(gains))]
    for name, gain in zip(names, gains, strict=True):
        own = chances + gain + dice.normal(0, 0.03, len(chances))  # each draft suits other prompts
        depths = [dice.geometric(1 - chance, length) - 1 for chance, length in zip(own, lengths, strict=True)]
        answers = [Replayed(str(n), 1, each.tolist(), len(each) + 1) for n, each in enumerate(depths)]
        reported, evaluation = answers[choosing:], folder / "evaluations" / name
        rows = [vars(each) | {"depths": " ".join(map(str, each.depths))} for each in reported]
        figures = {
            "acceptance_length": acceptance_length(reported, DRAFT_TOKENS),
            "draft_tokens": DRAFT_TOKENS,
        }
        store(folder / f"origins/{name}.json", {"config": {}, "source": f"some/{name}", "commit": "a"})
        store(evaluation / "about.json", {"draft": name, "states": "s", "answers": "a"})
        store(evaluation / "depths.json", {"answers": rows})
        store(evaluation / "replayed.json", figures)
        if choosing:
            length = acceptance_length(answers[:choosing], DRAFT_TOKENS)
            store(evaluation / "choosing.json", {"answers": "c", "acceptance_length": length})
    record = RunRecord(folder)
    record.stages["evaluate"].inputs = {"the baseline": names[0]} if baseline else {}
    return Ranking(record)


def winners(folder, gains, baseline, choosing, seeds, prompts=24):
    """The number of the draft that was said to beat another, for each seed that names one."""
    rankings = (simulated(folder, seed, gains, baseline, choosing, prompts) for seed in range(seeds))
    return [int(each.ranked[0].name, 16) for each in rankings if "it beats" in verdict(each)]


@pytest.mark.parametrize(
    ("drafts", "baseline", "choosing", "fewest"),
    [(2, True, 12, 3), (2, False, 12, 3), (9, True, 12, 3), (8, False, 12, 3), (9, True, 0, 0)],
)
def test_of_equal_drafts_one_is_named_the_winner_one_time_in_twenty(
    tmp_path, drafts, baseline, choosing, fewest
):
    assert fewest <= len(winners(tmp_path, [0] * drafts, baseline, choosing, seeds=150)) <= 13


@pytest.mark.parametrize("choosing", [12, 0])
def test_a_better_draft_is_found_in_a_sweep(tmp_path, choosing):
    gains = [0, 0, 0, 0.15, 0, 0, 0, 0, 0]
    assert winners(tmp_path, gains, True, choosing, seeds=20).count(3) >= 17


def test_the_prompts_of_each_week_compare_the_two_drafts_apart(tmp_path):
    ranking = simulated(tmp_path, 0, [0.2, 0], baseline=True, choosing=0, prompts=24)
    days = ["2027-01-03"] * 3 + ["2027-01-04"] * 10 + ["2027-01-10"] * 10  # a Sunday, a Monday and a Sunday
    rows = weeks(ranking, {str(number): day for number, day in enumerate(days)})
    assert [(*row.labels, row.winner) for row in rows] == [
        ("2026-12-28", "3", "cannot tell"),
        ("2027-01-04", "20", "old"),
    ]
    assert rows[1].lead["difference"] == pytest.approx(rows[1].new - rows[1].old)


def test_the_figure_of_a_sweeps_pick_is_not_flattered(tmp_path):
    leads = []
    for seed in range(40):
        lengths = [
            each.score.acceptance_length for each in simulated(tmp_path, seed, [0] * 8, False, 12, 24).ranked
        ]
        leads.append((lengths[0] - np.mean(lengths)) / np.std(lengths))
    assert abs(np.mean(leads)) < 0.5  # the highest of eight is 1.5 ahead
