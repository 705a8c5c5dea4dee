"""The draft in training, from where it starts: nothing, another draft, or a checkpoint."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from eagle3pipe.drafts.blueprint import DraftSpec, checkpoint_weights, first_weights
from eagle3pipe.drafts.given import find_warm_start, planned_shape
from eagle3pipe.drafts.tensor_names import HEAD
from eagle3pipe.store.shard_file import DamagedShard
from eagle3pipe.store.shards import Location, ShardStore
from eagle3pipe.store.training import Job, load_counts, save_trained_length
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import stored_target
from eagle3pipe.target.weights import TargetTensors
from eagle3pipe.training.group import Group
from eagle3pipe.training.learner import Learner
from eagle3pipe.training.vocabulary import choose_vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainee:
    blueprint: DraftSpec
    learner: Learner
    frozen_head: Tensor | None  # a warm start's own, if it is not trained


def first_trainee(
    folder: Path, job: Job, store: ShardStore, located: Mapping[str, list[Location]], ranks: Group
) -> Trainee | dict[str, str]:
    """The draft before its first step. If a shard is damaged, {its name: the reason} instead."""
    target, layer_ids = stored_target(job.target), store.layout.draft_layers
    weights: dict[str, Tensor] = {}  # a warm start's, on rank 0, from which the Learner takes them

    def plan() -> DraftSpec | dict[str, str]:
        lengths = [at.length for sequences in located.values() for at in sequences]
        shape = planned_shape(job.draft, job.train, target, folder.parents[1], lengths)
        if shape.window:
            log.info("The draft attends to the last %d tokens.", shape.window)
        if job.train.init_from is not None:
            warm = find_warm_start(job.train.init_from, folder.parents[1])
            warm.check_layers(layer_ids, target)
            found, token_ids = warm.weights(target)
            if job.start_digest not in (None, find_warm_start(warm.source, folder.parents[1]).digest):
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
            return {damaged.path.stem: damaged.reason}
        return DraftSpec(shape, layer_ids, token_ids)

    blueprint = ranks.on_first(plan)
    if isinstance(blueprint, dict):
        return blueprint
    head = None if job.train.train_head else ranks.on_first(lambda: weights.get(HEAD))
    start = weights or first_weights(blueprint.shape, TargetTensors.load(target), job.train.seed)
    return _trainee(blueprint, target, start if head is None else start | {HEAD: head}, job, ranks)


def resumed_trainee(checkpoint: Path, job: Job, ranks: Group) -> Trainee:
    target = stored_target(job.target)
    trainee = _trainee(DraftSpec.load(checkpoint), target, checkpoint_weights(checkpoint), job, ranks)
    trainee.learner.load(checkpoint)
    return trainee


def _trainee(
    blueprint: DraftSpec, target: Target, weights: dict[str, Tensor], job: Job, ranks: Group
) -> Trainee:
    model = blueprint.build(target, TargetTensors.load(target), weights, job.train.train_head)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    log.info("Training %.1f million parameters on %d x %s.", trained / 1e6, ranks.count, ranks.device.type)
    frozen_head = None if job.train.train_head else weights.get(HEAD)
    return Trainee(blueprint, Learner(blueprint.kind, model, job.train, ranks.device), frozen_head)
