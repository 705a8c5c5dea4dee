"""The draft in training, from where it starts: nothing, another draft, or a checkpoint."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from eagle3pipe.drafts.eagle3.draft import FROZEN_HEAD_FILE, DraftSpec, checkpoint_weights, first_weights
from eagle3pipe.drafts.eagle3.shape import HEAD
from eagle3pipe.drafts.io.given import find_warm_start, planned_shape
from eagle3pipe.store.shard_file import DamagedShard
from eagle3pipe.store.shards import Location, ShardStore
from eagle3pipe.store.training import Counts, Job, count_into, load_counts, save_trained_length
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.resolve import stored_target
from eagle3pipe.target.weights import TargetTensors
from eagle3pipe.training.group import Group
from eagle3pipe.training.step import TrainStep

log = logging.getLogger(__name__)


class TrainState:
    """All that a checkpoint holds of the draft."""

    def __init__(self, spec: DraftSpec, weights: dict[str, Tensor], job: Job, ranks: Group) -> None:
        target = stored_target(job.target)
        model = spec.build(target, TargetTensors.load(target), weights, job.train.train_head)
        millions = sum(each.numel() for each in model.parameters() if each.requires_grad) / 1e6
        log.info("Training %.1f million parameters on %d x %s.", millions, ranks.count, ranks.device.type)
        self.spec = spec
        self.train_step = TrainStep(model, job.train, ranks.device)
        self._frozen_head = None if job.train.train_head else weights.get(HEAD)  # a warm start's own

    def save_fixed(self, checkpoint: Path) -> None:
        """Write what training does not change. `train_step` writes the rest."""
        self.spec.save(checkpoint)
        if self._frozen_head is not None:
            save_file({HEAD: self._frozen_head}, checkpoint / FROZEN_HEAD_FILE)


def resumed_state(checkpoint: Path, job: Job, ranks: Group) -> TrainState:
    state = TrainState(DraftSpec.load(checkpoint), checkpoint_weights(checkpoint), job, ranks)
    state.train_step.optimizer.load(checkpoint)
    return state


def first_state(
    folder: Path, job: Job, store: ShardStore, located: Mapping[str, list[Location]], ranks: Group
) -> TrainState:
    """The draft before its first step. Raises DamagedShard on all ranks alike."""
    target = stored_target(job.target)
    run_dir = folder.parents[1]
    layer_ids = store.layout.draft_layers
    weights: dict[str, Tensor] = {}  # a warm start's, on rank 0, from which the other ranks get them

    def plan() -> DraftSpec | DamagedShard:
        lengths = [at.length for sequences in located.values() for at in sequences]
        shape = planned_shape(job.draft, job.train, target, run_dir, lengths)
        if shape.window:
            log.info("The draft attends to the last %d tokens.", shape.window)
        if job.train.init_from is not None:
            warm = find_warm_start(job.train.init_from, run_dir)
            warm.check_layers(layer_ids, target)
            found, token_ids = warm.weights(target)
            if job.start_digest not in (None, find_warm_start(warm.source, run_dir).digest):
                raise Refusal(
                    f"train.init_from={warm.source} has changed since the run began.",
                    "Repeat the command to start from it as it is now.",
                )
            weights.update(found)
            log.info("Starting from %s, whose shape is kept: %s.", warm.source, shape.describe())
            return DraftSpec(shape, layer_ids, token_ids)
        save_trained_length(folder, lengths)
        try:
            token_ids = choose_vocabulary(
                store, located, shape.vocab_size, target.vocab_size, load_counts(folder)
            )
        except DamagedShard as damaged:
            return damaged
        return DraftSpec(shape, layer_ids, token_ids)

    spec = ranks.on_first(plan)
    if isinstance(spec, DamagedShard):
        raise spec
    frozen_head = None if job.train.train_head else ranks.on_first(lambda: weights.get(HEAD))
    start = weights or first_weights(spec.shape, TargetTensors.load(target), job.train.seed)
    if frozen_head is not None:
        start[HEAD] = frozen_head
    return TrainState(spec, start, job, ranks)


def choose_vocabulary(
    store: ShardStore,
    located: Mapping[str, list[Location]],
    size: int,
    target_size: int,
    later: Counts | None = None,
) -> list[int]:
    """The most frequent supervised tokens of these samples and of `later` ones, in rising order.

    Where those are too few, the prompts' tokens follow, then the lowest ids: tokenizers number the
    common tokens first.
    """
    if size == target_size:
        return list(range(size))
    by_shard = defaultdict(list)
    for sequences in located.values():
        for at in sequences:
            by_shard[at.shard.name].append(at)
    counts = np.zeros((2, target_size), np.int64) if later is None else later.copy()
    for sequences in by_shard.values():
        reader = store.reader(sequences[0].shard)
        for at in sequences:
            span = slice(*reader.offsets[at.index : at.index + 2])
            count_into(counts, reader.input_ids[span], reader.loss_mask[span])
    supervised, anywhere = counts
    chosen = np.sort(np.lexsort((-anywhere, -supervised))[:size])
    covered = supervised[chosen].sum() / max(supervised.sum(), 1)
    log.info("The draft's %d tokens cover %.1f%% of the supervised ones.", size, 100 * covered)
    return chosen.tolist()
