"""What the pipeline tells preflight about a run folder."""

from collections.abc import Collection
from contextlib import suppress

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.evaluating import drafts_to_read
from eagle3pipe.preflight.context import PreflightContext, Prepared
from eagle3pipe.stage_names import StageName
from eagle3pipe.store.lost_answers import recover_answers
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal


def context_of(artifacts: Artifacts, remaining: Collection[StageName]) -> PreflightContext:
    return PreflightContext(
        settings=artifacts.settings,
        remaining=frozenset(remaining) - {"preflight"},
        trains=artifacts.trains,
        find_prepared=lambda: _prepared(artifacts),
        find_drafts=lambda: artifacts.given,
        find_unread_drafts=lambda: drafts_to_read(artifacts),
    )


def repair_for_the_plan(artifacts: Artifacts) -> None:
    """The plan counts stored shards and answers, so check them now rather than in the extract stage."""
    for split in _prepared(artifacts).splits:
        split.check_shards()
        recover_answers(split)


def _prepared(artifacts: Artifacts) -> Prepared:
    if not (artifacts.root / "samples").exists():
        return Prepared()
    has_training = artifacts.trains and SampleSet.exists(artifacts.samples_folder)
    has_prompts = (has_training or not artifacts.trains) and artifacts.is_prepared
    prepared = Prepared(evaluations=artifacts.evaluations if has_prompts else [])
    if has_training:
        prepared.training = artifacts.training
        prepared.training_folder = artifacts.training_folder
    with suppress(Refusal):  # a check will say why
        if artifacts.trains and not has_training:
            prepared.earlier_training = artifacts.under_the_old_limit("training")
        if not has_prompts:
            prepared.earlier_evaluation = artifacts.under_the_old_limit("evaluation")
    return prepared
