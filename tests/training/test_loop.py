import resource
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from speculators.models.eagle3.data import shift_batch

from eagle3pipe.drafts.eagle3.draft import DraftSpec, checkpoint_bytes
from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.store.checkpoints import Cursor, newest_checkpoint, read_position
from eagle3pipe.store.rounds import Round, publish_round
from eagle3pipe.store.shard_file import HEADER_BYTES
from eagle3pipe.store.training import load_job
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.files import fingerprint, read_json, size_of, write_json
from eagle3pipe.training.loader import Loader
from eagle3pipe.training.optimizer import WEIGHTS
from tests.training.runs import ROUNDING, TRAIN_IDS, Run, assert_same, edit_json, flip_bit, rebuild, sequences

HALVES = [Round(0, 0, 1, TRAIN_IDS[:12], 0, 0.5), Round(1, 0, 1, TRAIN_IDS[12:], 0.5, 1)]
NAN = 0x7FC0  # in bfloat16


def position(run):
    cursor = read_position(run.folder)
    return cursor.step, cursor.round, cursor.finished


@pytest.fixture(scope="module")
def undisturbed(target, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("undisturbed"), target)
    assert run.train() == "finished"
    return run


def test_batches_are_shifted_as_speculators_shifts_them(undisturbed):
    made = sequences(undisturbed.target.path)[:3]
    located = undisturbed.store.locate(TRAIN_IDS[:3])
    batch, ids = Loader(undisturbed.store, pinned=False).read([located[name][0] for name in TRAIN_IDS[:3]])
    shifted = [
        shift_batch(
            {
                "input_ids": torch.tensor(sequence.input_ids[:-1]).long(),
                "loss_mask": torch.tensor(sequence.loss_mask[:-1]),
                "hidden_states": sequence.states_tensor()[:, :3].flatten(1),
                "verifier_last_hidden_states": sequence.states_tensor()[:, 3],
                "lengths": torch.tensor([len(sequence.states)]),
                "position_ids": torch.arange(len(sequence.states)),
            }
        )
        for sequence in made
    ]
    theirs = {key: torch.cat([sample[key] for sample in shifted]) for key in shifted[0]}
    assert_same(
        [batch.states, batch.last_states, batch.input_ids, batch.loss_mask],
        [theirs[key] for key in ("hidden_states", "verifier_last_hidden_states", "input_ids", "loss_mask")],
    )
    assert (batch.lengths, ids) == (theirs["lengths"].tolist(), TRAIN_IDS[:3])


def test_held_out_loss_falls_and_each_sample_is_used_once_an_epoch(target, tmp_path):
    run = Run(tmp_path, target, epochs=8, checkpoint_every=3, keep_checkpoints=3)
    assert run.train() == "finished"
    losses = [record["loss"] for record in run.metrics("validation")]
    assert losses[-1] < 0.7 * losses[0]
    assert run.samples_by_epoch() == [TRAIN_IDS] * 8
    assert position(run) == (len(run.metrics()), 1, True)
    kept = list(run.folder.glob("step-*"))
    assert len(kept) == 3
    planned = checkpoint_bytes(shape_of(run.job.draft, target), run.job.train, target.hidden_size)
    best = (kept[0] / WEIGHTS).stat().st_size  # kept apart only if the last step's are not the best
    assert planned == pytest.approx(4 * size_of(kept[0]) + best, rel=0.03)


def test_long_short_and_split_samples_are_all_trained(target, tmp_path):
    made = list(sequences(target.path))
    first = made[0]
    made[0] = replace(
        first, input_ids=first.input_ids[:2], loss_mask=first.loss_mask[:2], states=first.states[:1]
    )
    made[2] = replace(made[2], sample_id=made[1].sample_id)
    ids = TRAIN_IDS[:2] + TRAIN_IDS[3:]
    run = Run(tmp_path, target, made, [Round(0, 0, 1, ids, 0, 1)], batch_tokens=16)
    assert run.train() == "finished"
    assert run.samples_by_epoch() == [sorted([*ids, TRAIN_IDS[1]])]
    assert run.metrics()[-1]["tokens"] == sum(len(sequence.input_ids) - 2 for sequence in made[:24])


def test_a_stopped_training_resumes_exactly_elsewhere_from_other_shards(undisturbed, target, tmp_path):
    run = Run(tmp_path / "here", target, sequences(target.path)[::-1])
    assert run.train(stop_at=3) == "stopped"
    assert position(run) == (3, 0, False)
    shutil.move(run.dir, tmp_path / "there")
    run.folder = tmp_path / "there/checkpoints/training"
    run.job = load_job(run.folder)
    assert run.train() == "finished"
    assert_same(run.weights(), undisturbed.weights())


def test_a_round_that_the_first_release_began_keeps_its_steps_and_the_next_gets_fuller_ones(target, tmp_path):
    """Of sequences of 16 to 30 positions, a row of 31 holds one."""
    made = sequences(target.path)
    ids = [each.sample_id for each in made[:24] if len(each.input_ids) >= 18]
    rounds = [Round(number, number, 1, ids, number / 2, (number + 1) / 2) for number in range(2)]
    run = Run(tmp_path, target, rounds=rounds, batch_tokens=31)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eagle3pipe.training.loop.Cursor", partial(Cursor, fixed_rows=True))
        assert run.train(stop_at=6) == "stopped"
    manifest = read_json(path := newest_checkpoint(run.folder).path / "checkpoint.json")
    del manifest["checksum"], manifest["cursor"]["fixed_rows"]
    write_json(path, manifest | {"checksum": fingerprint(manifest)})
    assert (run.train(stop_at=9), run.train()) == ("stopped", "finished")
    assert run.samples_by_epoch() == [ids, ids]
    steps = Counter(record["round"] for record in run.metrics())
    assert steps[0] == len(ids) > steps[1]


def test_the_micro_batch_may_shrink_on_a_resume(undisturbed, target, tmp_path):
    run = Run(tmp_path, target)
    run.train(stop_at=2)
    run.change(micro_batch_tokens=32)
    assert run.train() == "finished"
    assert [r["sample_ids"] for r in run.metrics()] == [r["sample_ids"] for r in undisturbed.metrics()]
    assert_same(run.weights(), undisturbed.weights(), ROUNDING)


def test_max_steps_ends_the_training_and_its_schedule(target, tmp_path):
    run = Run(tmp_path, target, max_steps=4, warmup=0, lr=0.008)
    assert (run.train(stop_at=2), run.train()) == ("stopped", "finished")
    assert [record["lr"] for record in run.metrics()] == pytest.approx([0.007, 0.005, 0.003, 0.001])


def test_rounds_are_taken_as_they_come_and_the_first_fixes_the_vocabulary(target, tmp_path):
    run = Run(tmp_path, target, rounds=[], draft={"vocab_size": 250})
    assert (run.train(), read_position(run.folder)) == ("needs_round", Cursor())
    publish_round(run.folder, HALVES[0])
    assert (run.train(), read_position(run.folder).round) == ("needs_round", 1)
    vocabulary = DraftSpec.load(newest_checkpoint(run.folder).path).token_ids
    seen = {int(token) for sequence in sequences(target.path)[:12] for token in sequence.input_ids}
    padding = [token for token in range(272) if token not in seen][: 250 - len(seen)]
    assert vocabulary == sorted([*seen, *padding])
    for shard in run.store.shards()[:3]:
        run.store.retire(shard)
    publish_round(run.folder, replace(HALVES[1], stop=0.9))
    publish_round(run.folder, Round(2, 0, 1, [], 0.9, 1))
    assert run.train() == "finished"
    assert DraftSpec.load(newest_checkpoint(run.folder).path).token_ids == vocabulary
    assert run.samples_by_epoch() == [TRAIN_IDS]


def test_a_small_vocabulary_holds_the_most_frequent_supervised_tokens(target, tmp_path):
    run = Run(tmp_path, target, draft={"vocab_size": 8}, max_steps=1)
    run.train()
    counts = np.bincount(np.concatenate([s.input_ids[s.loss_mask] for s in sequences(target.path)[:24]]))
    chosen = DraftSpec.load(newest_checkpoint(run.folder).path).token_ids
    assert sorted(counts[chosen]) == sorted(counts)[-8:]


@pytest.mark.parametrize(("number", "offset"), [(2, HEADER_BYTES + 99), (2, -1), (6, HEADER_BYTES + 99)])
def test_a_damaged_shard_is_condemned_and_never_consumed(undisturbed, target, tmp_path, number, offset):
    run = Run(tmp_path, target)
    name = run.store.shards()[number].name  # the last one is held out
    flip_bit(run.store.path(name), offset)
    assert run.train() == "damaged"
    assert [shard.name for shard in run.store.shards() if shard.state == "pending"] == [name]
    assert position(run) == (len(run.metrics()), 0, False)
    rebuild(run.store, run.store.shard(name), target)
    assert run.train() == "finished"
    assert_same(run.weights(), undisturbed.weights())


def with_nan(target, numbers):
    made = sequences(target.path)
    return [
        replace(each, states=np.full_like(each.states, NAN)) if number in numbers else each
        for number, each in enumerate(made)
    ]


def test_non_finite_steps_are_skipped_and_only_those_in_a_row_count(target, tmp_path):
    run = Run(tmp_path, target, with_nan(target, [7]), epochs=6, max_skipped_steps=2)
    assert run.train() == "finished"
    assert [r["skipped"] for r in run.metrics()] == [TRAIN_IDS[7] in r["sample_ids"] for r in run.metrics()]
    assert sum(r["skipped"] for r in run.metrics()) == 6
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_too_many_in_a_row_end_the_training_also_across_a_resume(target, tmp_path):
    rounds = [Round(n, 0, 1, TRAIN_IDS[4 * n : 4 * n + 4], n / 6, (n + 1) / 6) for n in range(6)]
    run = Run(tmp_path, target, with_nan(target, range(4, 24)), rounds[:3], epochs=1, max_skipped_steps=2)
    assert run.train() == "needs_round"
    publish_round(run.folder, rounds[3])
    with pytest.raises(StageFailure, match=r"3 steps in a row had a non-finite .* Lower train.lr"):
        run.train()
    assert read_position(run.folder).step == 3 and all(
        each.isfinite().all() for each in run.weights().values()
    )


def test_diverged_weights_are_never_saved(target, tmp_path):
    run = Run(tmp_path, target, checkpoint_every=1, keep_checkpoints=1)
    run.train(stop_at=2)
    good = run.weights()
    run.change(lr=1e38)
    with pytest.raises(StageFailure, match="The checkpoint of step 2 is intact"):
        run.train()
    assert_same(run.weights(), good)


@pytest.mark.parametrize(
    "file", ["weights.safetensors", "optimizer.safetensors", "draft.json", "checkpoint.json"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(undisturbed, target, tmp_path, file, caplog):
    run = Run(tmp_path, target, checkpoint_every=2)
    run.train(stop_at=5)
    flip_bit(newest_checkpoint(run.folder).path / file, -9)
    assert run.train() == "finished"
    assert "step-00000005-round-000000 is damaged" in caplog.text
    assert_same(run.weights(), undisturbed.weights())
    assert run.samples_by_epoch() == [TRAIN_IDS] * 2


def test_going_back_into_a_retired_round_asks_for_it_again(target, tmp_path):
    run = Run(tmp_path, target, rounds=HALVES[:1], checkpoint_every=1)
    run.train()
    run.store.retire(run.store.shards()[0])
    flip_bit(newest_checkpoint(run.folder).path / "weights.safetensors", -1)
    run.job = replace(run.job, wait_for_rounds=True)
    assert (run.train(), read_position(run.folder).round) == ("needs_round", 0)


def test_a_checkpoint_of_a_newer_format_is_refused_and_left_alone(target, tmp_path):
    run = Run(tmp_path, target)
    run.train(stop_at=1)
    manifest = newest_checkpoint(run.folder).path / "checkpoint.json"
    edit_json(manifest, lambda content: content.update(format=99))
    with pytest.raises(Refusal, match="format version 99"):
        run.train()
    assert manifest.exists()


def test_a_checkpoint_that_does_not_fit_leaves_the_earlier_ones(undisturbed, target, tmp_path):
    run = Run(tmp_path, target, keep_checkpoints=1)
    run.train(stop_at=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(StageFailure, match=r"could not be written .* free some space"):
            run.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in run.folder.glob("step-*")] == ["step-00000002-round-000000"]
    assert run.train() == "finished"
    assert_same(run.weights(), undisturbed.weights())
