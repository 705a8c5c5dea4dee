"""shards.dtype, also when it changes in a folder that has shards."""

import errno
import json

import numpy as np
import pytest
import torch

from eagle3pipe.drafts.eagle3.batch import Upload
from eagle3pipe.extraction.packer import Packer, Work
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.system.files import size_of
from eagle3pipe.training.loader import Loader
from tests.pipeline.proxy import proxied
from tests.pipeline.test_rounds import never_over_budget

pytestmark = pytest.mark.slow


def dtypes(split):
    return {shard.dtype for shard in split.store.shards() if shard.state == "ready"}


def test_switching_redoes_nothing_until_asked_and_never_generates(copy, command):
    job, before, wide = (
        copy.but("shards.dtype=fp8"),
        copy.shard_files(),
        copy.artifacts().training_split.store,
    )
    size, generated = sum(shard.size - 4096 for shard in wide.shards()), []
    assert job.run() == [] and job.shard_files() == before
    with job.but("redo=preflight").opened() as run:
        assert "stored in bfloat16 stay so" in next(each.message for each in run.checks if each.id == "plan")

    with proxied(job, lambda request, _: generated.append(request.get("stop_token_ids"))) as watched:
        assert watched.run("redo=extract") == ["extract"]
    at = job.artifacts()
    assert generated and not any(generated)
    assert (dtypes(at.training_split), dtypes(at.evaluation_split)) == ({"fp8"}, {"bfloat16"})
    assert sum(shard.size - 4096 for shard in at.training_split.store.shards()) < 0.525 * size

    damaged = at.training_split.store.path("shard-000001")
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:5000] + bytes(8) + whole[5008:])
    assert job.run("redo=train") == ["extract", "train", "export", "evaluate"]
    job.assert_each_sample_is_stored_once()
    drafts = json.loads(command("drafts", job.folder, "--json")[1])
    lengths = {each["settings"]["shards.dtype"]: each["acceptance_length"] for each in drafts}
    assert lengths["fp8"] == pytest.approx(lengths["bfloat16"], rel=0.1)


def test_the_trainer_gets_the_same_states_from_any_mix_of_shards(copy):
    wide, narrow = (
        copy.but(f"shards.dtype={each}").artifacts().training_split for each in ("bfloat16", "fp8")
    )
    first, *others = wide.store.shards()
    writer = narrow.store.writer(first)
    for sequence in list(wide.store.sequences(first.sample_ids)):
        writer.add(sequence)
    narrow.store.commit(writer)
    for ids, sent in ((first.sample_ids, 1), ([*first.sample_ids, *others[0].sample_ids], 2)):
        located, sequences = wide.store.locate(ids), list(wide.store.sequences(ids))
        batch, _ = Loader(wide.store, pinned=False).read([located[each][0] for each in ids])
        upload = Upload(batch, 3, torch.device("cpu"), None)
        upload.wait()
        states = [each.states_tensor() for each in sequences]
        assert batch.states.element_size() == batch.last_states.element_size() == sent
        assert torch.equal(upload.states, torch.cat([each[:-1, :3].flatten(1) for each in states]))
        assert torch.equal(upload.last_states, torch.cat([each[1:, 3] for each in states]))


def test_shards_that_come_back_larger_stay_within_the_budget(job):
    job = job.but("data.responses=keep", "evaluate.max_samples=1", "until=extract", "shards.dtype=fp8")
    job.run()
    at = job.artifacts()
    budget = int(1.1 * size_of(job.folder / "shards"))
    job = job.but(f"shards.disk_budget={budget}", "shards.dtype=bfloat16")
    for shard in at.training_split.store.shards():
        at.training_split.store.path(shard.name).unlink()
    with never_over_budget(job):
        assert job.run() == ["extract"] and dtypes(at.training_split) == {"fp8"}  # the round was made for FP8
        at.training_split.store.retire_all(list(at.training_split.store.listing()))
        job.run("train.seed=1")  # another training, whose first round holds what fits
    assert dtypes(at.training_split) == {"bfloat16"} and not read_position(at.training_folder).step
    assert 0.3 < np.mean([shard.state == "ready" for shard in at.training_split.store.shards()]) < 0.7


def test_a_shard_that_fails_to_reach_the_disk_is_reported_and_leaves_nothing(copy, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    split, before = copy.artifacts().training_split, copy.shard_files()
    packer = Packer(Work(split, [], split.ids), max_tokens=1)
    monkeypatch.setattr("eagle3pipe.store.shard_file.sync", full)
    with pytest.raises(OSError, match="No space"):
        for sequence in split.store.sequences(split.ids):
            packer.add([sequence])
    packer.abandon()
    assert copy.shard_files() == before and not list(split.store.folder.glob("*.partial"))
