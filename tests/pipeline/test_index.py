"""The index only saves time, and questions change nothing."""

import os
import random
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from eagle3pipe.manage.status import run_status
from eagle3pipe.store.ledger import PENDING, READY, RETIRED
from eagle3pipe.store.shards import ShardStore


def as_recorded(split):
    """The samples of each state, and their tokens, from every record."""
    found, ids = Counter(), set(split.ids)
    for shard in split.store.shards():
        for sample_id, length in zip(shard.sample_ids, shard.lengths, strict=True):
            found[shard.state, sample_id] += length * (sample_id in ids)
    return +found


def as_in_the_ledger(split):
    ledger, found = split.index.ledger(), Counter()
    for shard, sample, length in ledger.sequences.tolist():
        state = {PENDING: "pending", READY: "ready", RETIRED: "retired"}[ledger.shards["state"][shard]]
        found[state, split.ids[sample]] += length
    return found


def test_the_ledger_follows_what_other_processes_do_to_the_records(copy):
    rng, watching = random.Random(0), copy.artifacts().training_split
    store = copy.artifacts().training_split.store
    for shard in store.shards():
        rng.choice([store.retire, lambda each: store.invalidate(each, "by the test"), store.check])(shard)
        if rng.random() < 0.3:
            (store.folder / f"{shard.name}.json").unlink()
        assert (
            as_in_the_ledger(watching)
            == as_in_the_ledger(copy.artifacts().training_split)
            == as_recorded(watching)
        )
        watching.index.save()


def test_with_an_index_no_record_is_read_again(copy, monkeypatch):
    before = run_status(copy.folder)
    assert copy.run() == []
    monkeypatch.setattr(ShardStore, "shard", lambda *_: pytest.fail("a record was read"))
    assert copy.run() == [] and run_status(copy.folder) == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"ids.npy") + 200] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("spoil", [os.unlink, flip_a_bit, lambda path: os.truncate(path, 300)])
def test_a_lost_or_damaged_index_loses_nothing(copy, spoil):
    copy.run()
    before, shards, indexes = run_status(copy.folder), copy.shard_files(), list(copy.folder.glob("index/*"))
    assert len(indexes) == 2
    for path in indexes:
        spoil(path)
    assert run_status(copy.folder) == before
    assert copy.run() == [] and copy.shard_files() == shards
    assert all(np.load(path)["ids"].size for path in indexes)


def test_an_index_of_other_samples_is_not_believed(copy):
    fewer = copy.but("data.max_samples=30", "until=extract")
    copy.run()
    assert fewer.run() == ["prepare"]
    assert run_status(copy.folder)["samples"] == 30
    assert as_in_the_ledger(fewer.artifacts().training_split) == as_recorded(fewer.artifacts().training_split)


def tree(folder):
    return {
        path: (path.lstat().st_size, path.lstat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.name != "run.lock"
    }


@pytest.mark.parametrize("change", ["train.lr=3e-3", "data.temperature=0.5", "shards.disk_budget=1MB"])
def test_asking_what_is_done_creates_reads_through_and_deletes_nothing(copy, monkeypatch, change):
    store = copy.artifacts().training_split.store
    store.path("shard-000000").touch()
    store.path("shard-000099").write_text("unrecorded")
    store.path("shard-000100").with_suffix(".partial").write_text("cut short")
    shutil.rmtree(copy.folder / "index")
    monkeypatch.setattr(ShardStore, "reader", lambda *_: pytest.fail("a shard was opened"))
    with copy.but(change).opened() as run:
        assert run.artifacts.is_prepared  # which pins the data for this command
        before = tree(copy.folder)
        assert ("extract" in run.remaining_stages(run.done_by_stage())) == change.startswith("data.")
        run_status(copy.folder)
        assert tree(copy.folder) == before


def test_own_writes_are_seen_where_neither_inodes_nor_the_folders_time_change(copy, monkeypatch):
    """As on some network mounts."""
    split, listing = copy.artifacts().training_split, ShardStore.listing
    monkeypatch.setattr(ShardStore, "listing", lambda *arguments: dict.fromkeys(listing(*arguments), 1))
    for number in range(3):
        split.store.retire(split.store.shard(number))
        os.utime(split.store.folder, (0, 0))
        assert as_in_the_ledger(split) == as_recorded(split)


def test_a_retired_record_with_more_lengths_than_ids_is_read(copy):
    store = copy.artifacts().training_split.store
    first = store.shard(0)
    store.retire(replace(first, sample_ids=first.sample_ids[:1]))
    assert run_status(copy.folder)["samples"] == 40 - len(first.sample_ids) + 1
