"""The train stage: run the trainer, and keep it supplied with rounds of shards."""

from itertools import chain

from eagle3pipe.errors import StageFailure
from eagle3pipe.extraction.capture import known_tokens
from eagle3pipe.extraction.session import Engines
from eagle3pipe.extraction.supply import Supply
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.redaction import hide_in
from eagle3pipe.shards.rounds import read_round
from eagle3pipe.training.job import Job, read_position
from eagle3pipe.training.launch import TrainerProcess, running_trainer
from eagle3pipe.training.token_counts import counts_path, save_counts

_IDLE_STARTS = 4  # of the trainer in a row without a new checkpoint


def train_in_rounds(at: Artifacts) -> None:
    supply, folder, idle_starts = at.supply, at.training_folder, 0
    outcome: str | None = None
    with at.engines() as engines:
        while not (before := read_position(folder)).finished:
            # Where one shard has rotted others may have, and each would cost a model load of its own.
            supply.check_shards(thorough=outcome == "damaged" and not engines.warm)
            while supply.advance(engines) and not supply.has_live_round:
                pass
            if supply.complete or not supply.together:
                engines.finish()
            _count_later_tokens(at)
            with running_trainer(folder, _job(at)) as trainer:
                outcome = _beside(trainer, supply, engines) if supply.together else trainer.wait(None)
            idle_starts = idle_starts + 1 if read_position(folder) == before else 0
            if idle_starts == _IDLE_STARTS:
                raise StageFailure(
                    f"Training does not advance: it stopped {idle_starts} times with {outcome!r} although "
                    "its shards were prefilled anew. Check the disk under the run folder.",
                    folder / "train.log",
                )
        engines.finish()


def _count_later_tokens(at: Artifacts) -> None:
    """So that the draft's vocabulary comes from all that is known, and not from the first round alone."""
    split, folder = at.training, at.training_folder
    if at.supply.budget is None or counts_path(folder).exists() or not (first := read_round(folder, 0)):
        return
    later = set(split.ids).difference(first.sample_ids)
    known = (known_tokens(split, sample) for sample in split.samples if sample.id in later)
    save_counts(folder, chain.from_iterable(filter(None, known)), at.target.vocab_size)


def _beside(trainer: TrainerProcess, supply: Supply, engines: Engines) -> str:
    """Extract one round ahead of the trainer. Its checkpoints make the room, which is the back-pressure."""
    supplied_at = None
    while (outcome := trainer.wait(0.2)) is None:
        if (now := read_position(supply.folder).round) != supplied_at:
            supplied_at = now
            while supply.advance(engines):
                pass
            if supply.complete:
                engines.finish()
    return outcome


def _job(at: Artifacts) -> Job:
    settings = at.settings
    return Job(
        name=f"{settings.model_name}-{at.training_folder.name[:6]}",
        target=at.target.folder,
        shards=at.training.store.folder,
        validation_shards=at.evaluation.store.folder,
        validation_ids=at.evaluation.usable_ids(),
        train=settings.train,
        draft=settings.draft,
        wandb=settings.wandb,
        env=settings.hardware.env,
        settings=hide_in(settings.model_dump(mode="json")),
        wait_for_rounds=at.supply.together,
    )
