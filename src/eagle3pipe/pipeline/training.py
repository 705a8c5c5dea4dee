"""The train stage: run the trainer, and keep it supplied with rounds of shards."""

import secrets
from pathlib import Path

import numpy as np

from eagle3pipe.drafts.io.given import SEEN_FILE
from eagle3pipe.extraction.session import Engines
from eagle3pipe.pipeline.artifacts import Artifacts, Inputs, answers_id
from eagle3pipe.pipeline.rounds import Rounds
from eagle3pipe.pipeline.stages import Stage, extraction_counters, set_training_aside
from eagle3pipe.settings.fields import Affects
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.rounds import count_published, read_round
from eagle3pipe.store.training import Ending, Job, load_counts, save_counts, save_job
from eagle3pipe.system.errors import StageFailure
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.system.interrupts import left_when
from eagle3pipe.training.launch import TrainerProcess, given_to_ranks, running_trainer

_IDLE_STARTS = 4  # of the trainer in a row without a new checkpoint


class Train(Stage):
    effects = (Affects.WEIGHTS,)

    def inputs(self) -> Inputs:
        return self.artifacts.training_inputs

    def outputs(self) -> dict[str, Path]:
        return {"training": self.artifacts.training_folder}

    def parents(self) -> dict[Path, list[Path]]:
        splits = self.artifacts.training_split, self.artifacts.evaluation_split
        return {self.artifacts.training_folder: [split.store.folder for split in splits]}

    def repair(self) -> None:
        folder = self.artifacts.training_folder
        if not read_if_whole(folder / "started.json"):
            write_json(folder / "started.json", {"id": secrets.token_hex(8), "inputs": self.inputs()})
        if self.done() and not read_if_whole(folder / "job.json"):  # the export reads it
            save_job(folder, job_of(self.artifacts))

    def done(self) -> bool:
        return read_position(self.artifacts.training_folder).finished

    def work(self) -> None:
        if not read_if_whole(self.artifacts.training_folder / SEEN_FILE):
            record_sessions(self.artifacts)
        train_in_rounds(self.artifacts)

    def progress_counters(self) -> tuple[int, ...]:
        folder = self.artifacts.training_folder
        position = read_position(folder)
        return position.step, position.round, count_published(folder), *extraction_counters(self.artifacts)

    def reset(self, record: RunRecord) -> None:
        set_training_aside(self.artifacts.training_folder)


def record_sessions(artifacts: Artifacts) -> None:
    """Write which sessions the draft sees: in training, in choosing its weights, or through its start."""
    from eagle3pipe.data.seen import load_seen, seen_as_json

    samples, prompts = artifacts.training_split.samples, artifacts.evaluation_split.samples
    if samples.local_sources is None:  # `load_seen` reads such a set itself
        return
    origins = prompts.held_out_origins()
    seen = samples.trained_openings().union(*(origins[id].openings for id in prompts.choosing()))
    for draft in artifacts.drafts_with_sessions:
        if draft.source == artifacts.settings.train.init_from:
            seen |= load_seen(draft, artifacts.root, artifacts.settings.model, artifacts.target)
    write_json(artifacts.training_folder / SEEN_FILE, seen_as_json(seen))


def train_in_rounds(artifacts: Artifacts) -> None:
    rounds, folder = artifacts.rounds, artifacts.training_folder
    idle_starts = 0
    ending: Ending | None = None
    with artifacts.engines() as engines:
        while not (before := read_position(folder)).finished:
            # Where one shard has rotted others may have, and each would cost a model load of its own.
            artifacts.repair(thorough=ending == "damaged" and not engines.warm)
            # Beside the trainer, the round after its own is made while it works.
            ready = (
                rounds.rules.together and rounds.has_live_round and not artifacts.schedule().waits_for_engine
            )
            while not ready and rounds.advance(engines):
                ready = rounds.has_live_round
            rounds.free(engines)
            count_later_tokens(artifacts)
            with running_trainer(folder, job_of(artifacts)) as trainer:
                ending = _beside(trainer, rounds, engines) if rounds.rules.together else trainer.wait(None)
            idle_starts = idle_starts + 1 if read_position(folder) == before else 0
            if idle_starts == _IDLE_STARTS:
                raise StageFailure(
                    f"Training does not advance: it stopped {idle_starts} times with {ending!r} although "
                    "its shards were prefilled anew.",
                    "Check the disk under the run folder.",
                    folder / "train.log",
                )
        engines.finish()


def count_later_tokens(artifacts: Artifacts) -> None:
    """So that the draft's vocabulary comes from all that is known, and not from the first round alone."""
    split, folder = artifacts.training_split, artifacts.training_folder
    if artifacts.rounds.rules.budget is None or load_counts(folder) is not None:
        return
    if first := read_round(folder, 0):
        save_counts(folder, split, split.ids[~split.ids.among(first.samples)], artifacts.target.vocab_size)


def _beside(trainer: TrainerProcess, rounds: Rounds, engines: Engines) -> Ending:
    """Extract one round ahead of the trainer. Its checkpoints make the room, which is the back-pressure."""
    supplied_at = None
    while (ending := trainer.wait(0.2)) is None:
        now = read_position(rounds.folder).round
        if now != supplied_at or not rounds.has_live_round:
            supplied_at = now
            with left_when(lambda: trainer.has_exited):  # a round takes hours
                while rounds.advance(engines):
                    pass
            if not trainer.has_exited:
                rounds.free(engines)
    return ending


def job_of(artifacts: Artifacts) -> Job:
    settings, held_out = artifacts.settings, artifacts.evaluation_split
    choosing = held_out.choosing
    if held_out.samples.local_sources is None:  # earlier releases chose the weights on all prompts
        choosing = np.ones_like(choosing)
    return Job(
        name=f"{settings.model_name}-{artifacts.training_folder.name[:6]}",
        target=artifacts.target.folder,
        shards=artifacts.training_split.store.create().folder,
        validation_shards=held_out.store.create().folder,
        validation_ids=list(held_out.ids[choosing & held_out.usable()]),
        train=settings.train,
        draft=settings.draft,
        wandb=settings.wandb,
        env=given_to_ranks(settings),
        settings=settings.public(),
        wait_for_rounds=artifacts.rounds.rules.together,
        validation_prompts=answers_id(held_out, choosing),
        start_digest=artifacts.training_inputs.get("train.init_from contents"),
    )
