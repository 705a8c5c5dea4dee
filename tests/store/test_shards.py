from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.states import Layout, to_float
from eagle3pipe.store.fp8_states import narrow, widen
from eagle3pipe.store.shard_file import DamagedShard, Sequence, shard_bytes
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json

WIDTH = 8
LAYOUT = Layout([2, 4, 5, 8], WIDTH)


def stored(folder, lengths, dtype="bfloat16"):
    store = ShardStore.of(folder, replace(LAYOUT, dtype=dtype), "org/model", "abc").create()
    rng = np.random.default_rng(0)
    sequences = [
        Sequence(
            f"{number:032x}",
            rng.integers(0, 2**20, length, np.int32),
            rng.random(length) < 0.5,
            rng.integers(0, 0x7F00, (length - 1, 4, WIDTH), np.uint16),
        )
        for number, length in enumerate(lengths)
    ]
    writer = store.writer(0)
    for sequence in sequences:
        writer.add(sequence)
    return store, store.commit(writer), sequences


@given(lengths=st.lists(st.integers(2, 40), min_size=1, max_size=6))
def test_sequences_come_back_as_written_and_take_the_predicted_space(tmp_path_factory, lengths):
    store, shard, written = stored(tmp_path_factory.mktemp("store"), lengths)
    read = store.sequences([each.sample_id for each in reversed(written)])
    for ours, theirs in zip(reversed(written), read, strict=True):
        np.testing.assert_equal(vars(ours), vars(theirs))
    assert shard.size == shard_bytes(sum(lengths), len(lengths), LAYOUT)


def test_a_shard_is_plain_safetensors_that_names_its_target(tmp_path):
    import torch
    from safetensors import safe_open

    store, shard, written = stored(tmp_path, [5, 9])
    with safe_open(store.path(shard.name), "pt") as file:
        start, stop = file.get_tensor("offsets")[1:3]
        assert file.get_tensor("input_ids")[start:stop].tolist() == written[1].input_ids.tolist()
        assert torch.equal(file.get_tensor("hidden_states")[start - 1 : stop - 2], written[1].states_tensor())
        about = file.metadata()
    assert (about["target"], about["revision"], about["layer_ids"]) == ("org/model", "abc", "[2, 4, 5, 8]")


def test_fp8_keeps_outliers_and_what_lies_beside_them():
    import torch

    states = torch.randn(600, 4, 576, generator=torch.Generator().manual_seed(0))
    states[..., 7] *= 300  # an outlier channel
    states[0, :, 11] = -30_000  # a massive first token
    states[1] *= 1e-6
    states[2] = 0
    bits = states.bfloat16().view(torch.uint16).numpy()
    exact, found = to_float(bits), to_float(widen(*narrow(bits)))
    peaks = np.abs(exact).max(-1, keepdims=True)
    assert (np.abs(found).max(-1, keepdims=True) == peaks).all()
    half_a_step = np.maximum(np.abs(exact) / 16, peaks * 2.0**-18)
    assert (np.abs(found - exact) <= half_a_step + np.abs(found) / 256).all()  # and bfloat16's own
    assert abs(found[3:, :, 20:].std() / exact[3:, :, 20:].std() - 1) < 0.002  # rounding is to the nearest


def test_an_fp8_shard_is_plain_safetensors_that_earlier_releases_refuse(tmp_path):
    import torch
    from safetensors import safe_open

    store, shard, written = stored(tmp_path, [5, 9], "fp8")
    assert shard.size == shard_bytes(14, 2, store.layout)
    read = ShardStore.of(tmp_path, LAYOUT, "org/model", "abc").reader(shard).read(1)
    np.testing.assert_equal(read.states, widen(*narrow(written[1].states)))
    with safe_open(store.path(shard.name), "pt") as file:
        states = file.get_tensor("hidden_states").bfloat16() * file.get_tensor("scales")[..., None]
        assert torch.equal(states[4:], read.states_tensor()) and file.metadata()["eagle3pipe_format"] == "2"
    for name in ("store.json", f"{shard.name}.json"):
        with pytest.raises(Refusal, match="format version 2"):
            read_json(tmp_path / name)  # as they read it
    (tmp_path / f"{shard.name}.json").unlink()
    assert list(store.unrecorded()) == [shard]


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8"])
def test_a_bit_flipped_anywhere_is_noticed(tmp_path, dtype):
    store, shard, _ = stored(tmp_path, [3, 4], dtype)
    path = store.path(shard.name)
    whole = path.read_bytes()
    for at in [*range(900), *range(4090, len(whole))]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        assert store.damage(shard), f"byte {at}"


def test_a_file_that_is_cut_short_after_it_was_opened_is_not_read(tmp_path):
    store, shard, _ = stored(tmp_path, [30, 30])
    reader = store.reader(shard)
    store.path(shard.name).write_bytes(store.path(shard.name).read_bytes()[:6000])
    with pytest.raises(DamagedShard, match="sequence 1"):
        reader.read(1)


def test_a_sector_that_cannot_be_read_is_damage(tmp_path):
    store, shard, _ = stored(tmp_path, [3])
    reader = store.reader(shard)
    store.path(shard.name).unlink()
    store.path(shard.name).symlink_to("/proc/self/mem")  # reading its first pages gives EIO
    with pytest.raises(DamagedShard, match="the disk cannot read it"):
        reader.read(0)


def test_what_a_killed_writer_left_is_swept_and_finished_shards_stay(tmp_path):
    store, shard, written = stored(tmp_path, [3])
    unrecorded, partial = store.writer(1), store.writer(2)
    unrecorded.add(written[0])
    unrecorded.finish()
    partial.add(written[0])
    store.sweep()
    assert [path.name for path in tmp_path.glob("*.safetensors*")] == [store.path(shard.name).name]
    partial.abandon()
