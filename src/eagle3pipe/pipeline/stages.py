"""What each stage after preflight takes, makes, and counts as done. No stage calls another."""

import logging
import secrets
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path

from eagle3pipe.data.inputs import file_stamps
from eagle3pipe.drafts.export import export_draft
from eagle3pipe.drafts.stored import DRAFT_FILES, speculation_of
from eagle3pipe.engine.vllm import serve_command
from eagle3pipe.errors import Lacking, Refusal, StageFailure
from eagle3pipe.evaluation.examples import readable_example
from eagle3pipe.evaluation.replay import evaluate_draft
from eagle3pipe.evaluation.served import measure_served
from eagle3pipe.files import discard, has_content, link, read_if_whole, read_json, write_json
from eagle3pipe.pipeline.artifacts import Artifacts, Inputs, draft_inputs
from eagle3pipe.pipeline.training import job_of, train_in_rounds
from eagle3pipe.settings.data import Source
from eagle3pipe.stage_names import StageName
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.job import save_job
from eagle3pipe.store.ledger import READY
from eagle3pipe.store.lost_answers import recover_answers
from eagle3pipe.store.rounds import count_published
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shard_file import DamagedShard
from eagle3pipe.target.resolve import require_unchanged
from eagle3pipe.target.weights import copy_tensors, download_weights, missing_weights
from eagle3pipe.training.tracking import log_evaluation

log = logging.getLogger(__name__)


class Stage(ABC):
    def __init__(self, artifacts: Artifacts) -> None:
        self.at = artifacts
        self.settings = artifacts.settings

    @abstractmethod
    def inputs(self) -> Inputs:
        """By name, so that the log can say which of them changed."""

    @abstractmethod
    def outputs(self) -> dict[str, Path]: ...

    def tidy(self) -> None:  # noqa: B027
        """Put in order what a kill, a copy or the user has left, so that `done` can go by the records."""

    @abstractmethod
    def done(self) -> bool:
        """A question: it opens no shard or checkpoint, and makes and deletes no artifact."""

    @abstractmethod
    def work(self) -> None:
        """Goes on from wherever an earlier attempt ended."""

    def saved(self) -> tuple[int, ...]:
        """How far it has come for good. It grows whenever an attempt leaves less to do for the next."""
        return ()

    @abstractmethod
    def reset(self) -> None:
        """For `redo`."""

    def present(self) -> None:  # noqa: B027
        """Make the fixed names in the run folder show this result, whether it is new or reused."""


class Prepare(Stage):
    _stamps: dict[str, list[int]] | None = None  # of the user's files, from just before they were hashed

    def inputs(self) -> Inputs:
        return self.at.prompt_inputs

    def outputs(self) -> dict[str, Path]:
        return {
            "samples": self.at.samples_folder,
            "prompts": self.at.prompts_folder,
            "target": self.at.target.folder,
        }

    def tidy(self) -> None:
        self._stamps = self._stamps_now()
        if not self.at.is_prepared:  # preflight has hashed the files, and may have taken minutes since
            self.at.hash_again()

    def done(self) -> bool:
        return self.at.is_prepared

    def work(self) -> None:
        from eagle3pipe.data.prepare import prepare_evaluation, prepare_samples

        at, data, model = self.at, self.settings.data, self.settings.model
        if self._stamps is None:
            self.tidy()
        try:
            if not SampleSet.exists(at.samples_folder):
                prepare_samples(data, model, at.target, at.samples_folder, self._confirm)
            if not SampleSet.exists(at.prompts_folder):
                samples, evaluate = SampleSet(at.samples_folder), self.settings.evaluate
                prepare_evaluation(
                    evaluate, data, model, at.target, samples, at.prompts_folder, self._confirm
                )
        except Refusal:
            self._confirm()  # a file that is being written looks damaged
            raise

    def _stamps_now(self) -> dict[str, list[int]]:
        prompts = [Source(path=path)] if (path := self.settings.evaluate.path) else []
        return file_stamps(self.settings.data.sources, "data.path") | file_stamps(prompts, "evaluate.path")

    def _confirm(self) -> None:
        """That what was read is what was hashed."""
        before, now = self._stamps or {}, self._stamps_now()
        if changed := [name for name in before | now if before.get(name) != now.get(name)]:
            raise StageFailure(
                f"{changed[0]} changed while it was read, so nothing of it was kept.",
                "If it is still being written to, train on a copy.",
            )

    def present(self) -> None:
        from eagle3pipe.data.prepare import check_rejections

        check_rejections(SampleSet(self.at.samples_folder), self.settings.data)

    def reset(self) -> None:
        discard(self.at.samples_folder)
        discard(self.at.prompts_folder)


class Fetch(Stage):
    def inputs(self) -> Inputs:
        return {"model": self.at.target.fingerprint}

    def outputs(self) -> dict[str, Path]:
        return {"target": self.at.target.folder}

    def done(self) -> bool:
        target = self.at.target
        return target.has_tensors and (target.local or not missing_weights(target) or not self._loads())

    def work(self) -> None:
        download_weights(self.at.target, whole=not self.settings.engine.urls)
        if not self.at.target.has_tensors:
            require_unchanged(self.at.target)
            copy_tensors(self.at.target, self.settings.model.trust_remote_code)

    def saved(self) -> tuple[int, ...]:
        return (-len(missing_weights(self.at.target)),)

    def reset(self) -> None:
        self.at.target.tensors.unlink(missing_ok=True)

    def _loads(self) -> bool:
        if self.settings.engine.urls:
            return False
        return not self.at.is_prepared or self.at.schedule().needs_engine


class Extract(Stage):
    """Under a disk budget this makes the first round, and the train stage asks for the others."""

    def inputs(self) -> Inputs:
        self.at.require_both_splits()
        training, evaluation = self.at.training, self.at.evaluation
        return {
            **evaluation.store.about["inputs"],
            **training.store.about["inputs"],
            "data.responses": self.settings.data.responses,
            "the training samples": training.ids.fingerprint,
            "the evaluation prompts": evaluation.ids.fingerprint,
        }

    def outputs(self) -> dict[str, Path]:
        training, evaluation = self.at.training, self.at.evaluation
        return {
            "shards": training.store.folder,
            "answers": training.answers.path,
            "evaluation_shards": evaluation.store.folder,
            "evaluation_answers": evaluation.answers.path,
        }

    def tidy(self) -> None:
        self.at.mend()

    def done(self) -> bool:
        return not self.at.schedule().waits_for_engine

    def work(self) -> None:
        with self.at.engines() as engines:
            self.at.rounds.advance(engines)
            self.at.rounds.free(engines)

    def saved(self) -> tuple[int, ...]:
        return _extracted(self.at)

    def reset(self) -> None:
        for split in (self.at.training, self.at.evaluation):
            split.check_shards()
            recover_answers(split, give_up=True)
            split.record_set_aside({})
            for shard in split.store.shards():
                if shard.state == "ready":
                    split.store.condemn(shard, "redo=extract asked for it")


def _extracted(at: Artifacts) -> tuple[int, int]:
    """What was new to the engine; and the shards on disk, for those that are only prefilled again."""
    stores = [(split, split.index.ledger()) for split in (at.training, at.evaluation)]
    new = sum(split.answers.count() + len(ledger.sequences) for split, ledger in stores)
    return new, sum(int(ledger.where(READY).sum()) for _, ledger in stores)


class Train(Stage):
    def inputs(self) -> Inputs:
        return self.at.training_inputs

    def outputs(self) -> dict[str, Path]:
        return {"training": self.at.training_folder}

    def tidy(self) -> None:
        folder = self.at.training_folder
        if not read_if_whole(folder / "started.json"):
            write_json(folder / "started.json", {"id": secrets.token_hex(8), "inputs": self.inputs()})
        if self.done() and not read_if_whole(folder / "job.json"):  # the export reads it
            save_job(folder, job_of(self.at))

    def done(self) -> bool:
        return read_position(self.at.training_folder).finished

    def work(self) -> None:
        train_in_rounds(self.at)

    def saved(self) -> tuple[int, ...]:
        position = read_position(self.at.training_folder)
        return position.step, position.round, count_published(self.at.training_folder), *_extracted(self.at)

    def reset(self) -> None:
        folder = self.at.training_folder
        if folder.exists():  # it stays until `eagle3pipe clean` removes it
            folder.rename(folder.with_name(f"{folder.name}-{secrets.token_hex(3)}"))


class Export(Stage):
    def inputs(self) -> Inputs:
        return draft_inputs(self.at.training_folder)

    def outputs(self) -> dict[str, Path]:
        return {"draft": self.at.draft_folder}

    def done(self) -> bool:
        return all(has_content(self.at.draft_folder / name) for name in (*DRAFT_FILES, "README.md"))

    def work(self) -> None:
        at = self.at
        export_draft(
            at.training_folder, at.target, at.draft_folder, partial(serve_command, self.settings, at.target)
        )

    def present(self) -> None:
        link(self.at.root / "draft", self.at.draft_folder)

    def reset(self) -> None:
        discard(self.at.draft_folder)


class Evaluate(Stage):
    def inputs(self) -> Inputs:
        return self.at.evaluation_inputs | {"evaluate.serve": self.settings.evaluate.serve}

    def outputs(self) -> dict[str, Path]:
        return {"evaluation": self.at.evaluation_folder}

    @property
    def _replayed(self) -> Path:
        return self.at.evaluation_folder / "replayed.json"

    @property
    def _served(self) -> Path:
        return self.at.evaluation_folder / "served.json"

    def done(self) -> bool:
        needed = [self._replayed, self._served] if self.settings.evaluate.serve else [self._replayed]
        return all(map(read_if_whole, needed))

    def saved(self) -> tuple[int, ...]:
        return (len(list(self.at.evaluation_folder.glob("*.json"))),)

    def work(self) -> None:
        if not read_if_whole(self._replayed):
            self._replay()
        if self.settings.evaluate.serve:
            self._serve()
        log_evaluation(self.at.training_folder, self._figures())

    def _replay(self) -> None:
        from eagle3pipe.data.chat import load_chat

        at, split, draft_tokens = self.at, self.at.evaluation, self.settings.evaluate.draft_tokens
        try:
            result = evaluate_draft(
                at.draft_folder, at.target, split.store, list(split.usable_ids()), draft_tokens
            )
        except DamagedShard as damaged:
            split.check_shards(thorough=True)
            raise Lacking(
                "extract", f"{damaged}.", "Repeat the command: it prefills that shard again."
            ) from damaged
        chat = load_chat(self.settings.model, at.target)
        examples = [readable_example(example, chat.decode) for example in result["examples"]]
        write_json(self._replayed, {**result, "examples": examples})

    def _serve(self) -> None:
        at, split = self.at, self.at.evaluation
        draft = speculation_of(at.draft_folder, at.target)
        ids, stop, figures = list(split.usable_ids()), split.samples.stop_token_ids, self._figures()
        served = measure_served(
            self.settings, at.target, draft, split.store, ids, stop, figures, at.evaluation_folder
        )
        write_json(self._served, served)

    def _figures(self) -> Inputs:
        figures = {name: value for name, value in read_json(self._replayed).items() if name != "examples"}
        return figures | ({"served": served} if (served := read_if_whole(self._served)) else {})

    def present(self) -> None:
        write_json(self.at.root / "evaluation.json", self._figures())

    def reset(self) -> None:
        discard(self.at.evaluation_folder)


STAGE_TYPES: dict[StageName, type[Stage]] = {
    "prepare": Prepare,
    "fetch": Fetch,
    "extract": Extract,
    "train": Train,
    "export": Export,
    "evaluate": Evaluate,
}
