"""Acceptance length during training, and the weights that it chooses."""

from dataclasses import replace

import pytest

from eagle3pipe.drafts.eagle3.draft import Draft, checkpoint_weights
from eagle3pipe.evaluation.figures import summarise
from eagle3pipe.evaluation.replay import replay_draft
from eagle3pipe.store.checkpoints import best_weights
from tests.training.runs import HELD_OUT_IDS, Run, assert_same, flip_bit

OVERFITS = {"epochs": 10, "lr": 1e-2, "seed": 0}


def curve(run):
    return {
        line["step"]: line["acceptance_length"]
        for line in run.metrics("validation")
        if "acceptance_length" in line
    }


def replayed(run):
    draft = Draft.load(run.export())
    return summarise(replay_draft(lambda: draft, run.target, run.store, HELD_OUT_IDS, 3), 3)[
        "acceptance_length"
    ]


@pytest.fixture(scope="module")
def undisturbed(target, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("undisturbed"), target, **OVERFITS)
    run.train()
    return run


def test_it_is_measured_ten_times_and_the_best_weights_are_exported(undisturbed):
    lengths = curve(undisturbed)
    last, best = max(lengths), max(reversed(lengths), key=lengths.get)
    assert len(lengths) == 10 and last == len(undisturbed.metrics())
    assert lengths[best] > lengths[last], "the training must overfit for this test to tell"
    assert replayed(undisturbed) == pytest.approx(lengths[best])
    assert f"the weights of step {best}" in (undisturbed.dir / "draft/README.md").read_text()
    assert [path.name for path in undisturbed.folder.glob("best-*")] == [f"best-{best:08d}"]


def test_neither_stops_nor_checkpoints_change_the_choice(undisturbed, target, tmp_path):
    run, best = Run(tmp_path, target, checkpoint_every=3, **OVERFITS), best_weights(undisturbed.folder)
    for stop_at in (best.cursor.step, best.cursor.step + 1, None):
        run.train(stop_at)
    assert curve(run) == curve(undisturbed)
    assert_same(checkpoint_weights(best_weights(run.folder).path), checkpoint_weights(best.path))


def test_a_score_on_other_prompts_gives_way(undisturbed, target, tmp_path):
    run = Run(tmp_path, target, **OVERFITS)
    run.train(stop_at=max(curve(undisturbed)) - 1)
    assert best_weights(run.folder)
    run.job = replace(run.job, validation_prompts="others")
    run.train()
    assert best_weights(run.folder) is None


def test_damaged_best_weights_give_way_to_the_last(target, tmp_path, caplog):
    run = Run(tmp_path, target, **OVERFITS)
    run.train()
    flip_bit(best_weights(run.folder).path / "weights.safetensors", -1)
    assert replayed(run) == pytest.approx(curve(run)[len(run.metrics())]) and "is damaged" in caplog.text
