"""Where a run's artifacts lie: each is named by a fingerprint of exactly the inputs that decide it.

Everything here is worked out when first asked for, since later names depend on earlier results.
Only the target and the hashes of the user's files are stored on the way; asking creates no artifact.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from eagle3pipe.data.inputs import evaluation_inputs, prompt_reading_inputs, sample_inputs
from eagle3pipe.data.readers.locations import DATA_PATH, EVALUATE_PATH, GENERAL_PATH
from eagle3pipe.data.snapshot import NamedSource
from eagle3pipe.drafts.io.given import BASELINE, SEEN_FILE, GivenDraft, find_draft, find_warm_start
from eagle3pipe.extraction.packer import Work
from eagle3pipe.extraction.session import Engines
from eagle3pipe.pipeline.origins import own_name
from eagle3pipe.pipeline.rounds import Rounds, recover_rounds
from eagle3pipe.samples import Sample
from eagle3pipe.scheduler import Rules, Schedule
from eagle3pipe.settings import Settings
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.effects import id_inputs
from eagle3pipe.settings.fields import Affects
from eagle3pipe.settings.train import WARM_SHAPE, DraftSettings, TrainSettings
from eagle3pipe.store.answers import Answers, answers_path, under_other_limits
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.ids import Mask
from eagle3pipe.store.lost_answers import recover_answers
from eagle3pipe.store.manifest import contents_in
from eagle3pipe.store.migrate import earlier_inputs
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.split import Sampling, Split, lack_answers
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint, read_if_whole
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target

log = logging.getLogger(__name__)

Inputs = dict[str, Any]

_GREEDY: Inputs = {"temperature": 0.0, "top_p": 1.0, "seed": 0}
_BY_SESSION: Inputs = {"the split": "by session"}  # it sets samples apart from those of earlier releases


def training_inputs(train: TrainSettings, draft: DraftSettings, run_dir: Path) -> Inputs:
    """The settings that decide the weights."""
    inputs = id_inputs(train, "train", Affects.WEIGHTS)
    shape = id_inputs(draft, "draft", Affects.WEIGHTS)
    if train.init_from is not None:
        inputs["train.init_from contents"] = find_warm_start(train.init_from, run_dir).digest
        shape = {name: value for name, value in shape.items() if name.removeprefix("draft.") in WARM_SHAPE}
    return inputs | shape


def draft_inputs(training: Path) -> Inputs:
    """A training that is done again gives other weights on GPUs, so each has an id of its own."""
    return {"the training": (read_if_whole(training / "started.json") or {}).get("id")}


def draft_folder_of(training: Path) -> Path:
    return training.parents[1] / "drafts" / fingerprint(draft_inputs(training))


def measures_start(settings: Settings) -> bool:
    """Whether a training is compared with its start: in a fine-tune, or if that is the folder's own."""
    start = settings.train.init_from
    return bool(start and (settings.train.finetune or own_name(start, settings.run_dir)))


def find_given_drafts(settings: Settings, named: Sequence[str]) -> list[GivenDraft]:
    """Those to measure: the named ones or the one that is fine-tuned, then the baseline."""
    found = [find_draft(source, settings.run_dir) for source in named]
    start, baseline = settings.train.init_from, settings.evaluate.baseline
    if start and measures_start(settings):
        found.append(find_warm_start(start, settings.run_dir))
        if baseline == start:
            return found
    return found + ([find_draft(baseline, settings.run_dir, BASELINE)] if baseline else [])


def answers_id(split: Split, prompts: Mask) -> str:
    """An id of these prompts and of how they are answered. Only scores with the same id can be compared."""
    return fingerprint([split.answers.path.name, sorted(split.ids[prompts])])


class Artifacts:
    """Of a training; or, with `named` drafts, of their evaluation alone."""

    def __init__(self, settings: Settings, named: Sequence[str] = ()) -> None:
        self.settings = settings
        self.named = named
        self.root = settings.run_dir
        self.trains = not named
        self.reads_data = self.trains or settings.evaluate.path is None

    def afresh(self) -> "Artifacts":
        return Artifacts(self.settings, self.named)

    @cached_property
    def target(self) -> Target:
        return resolve_target(self.settings.model, self.root)

    @cached_property
    def sample_inputs(self) -> Inputs:
        inputs = sample_inputs(self.settings.data, self.settings.model, self.target, self.root)
        return earlier_inputs(inputs, self.root) or inputs | _BY_SESSION

    @cached_property
    def prompt_inputs(self) -> Inputs:
        evaluate, data, model = self.settings.evaluate, self.settings.data, self.settings.model
        if self.reads_data:
            reading = self.sample_inputs
        else:
            reading = prompt_reading_inputs(evaluate, data, model, self.target)
        inputs = reading | evaluation_inputs(evaluate, self.root) | {"for": "evaluation"}
        drafts = {"the drafts to measure": sorted({draft.digest for draft in self.drafts_with_sessions})}
        return earlier_inputs(inputs, self.root) or inputs | _BY_SESSION | drafts

    @property
    def drafts_with_sessions(self) -> list[GivenDraft]:
        """The measured drafts and the start, as far as they can tell which sessions they have seen."""
        start = self.settings.train.init_from if self.trains else None
        drafts = self.given_drafts + ([find_warm_start(start, self.root)] if start else [])
        # Any local draft may be the export of one that an earlier release trained here.
        has_earlier = any(not (each / SEEN_FILE).exists() for each in self.root.glob(f"drafts/{'?' * 16}/"))
        return [draft for draft in drafts if draft.is_ours or (has_earlier and not draft.commit)]

    @property
    def sources(self) -> list[NamedSource]:
        """Those that the command reads."""
        return self.data_sources + self.prompt_sources

    @property
    def data_sources(self) -> list[NamedSource]:
        data = self.settings.data
        general = [(data.general, GENERAL_PATH)] if data.general else []
        return [*((source, DATA_PATH) for source in data.sources), *general] if self.reads_data else []

    @property
    def prompt_sources(self) -> list[NamedSource]:
        evaluate = self.settings.evaluate
        return [(evaluate.source, EVALUATE_PATH)] if evaluate.path else []

    def contents(self) -> dict[str, str]:
        """Return a digest of what each of the user's paths holds, by its setting."""
        start = training_inputs(self.settings.train, self.settings.draft, self.root)
        return contents_in(self.prompt_inputs | start)

    @property
    def samples_folder(self) -> Path:
        return self.root / "samples" / fingerprint(self.sample_inputs)

    @property
    def prompts_folder(self) -> Path:
        return self.root / "samples" / fingerprint(self.prompt_inputs)

    @property
    def sample_sets(self) -> dict[str, Path]:
        """By role."""
        samples = {"samples": self.samples_folder} if self.reads_data else {}
        return samples | {"prompts": self.prompts_folder}

    @property
    def is_prepared(self) -> bool:
        return all(map(SampleSet.exists, self.sample_sets.values()))

    def hash_again(self) -> None:
        """Forget all that depends on the user's files, since those have been copied or let go of."""
        hashed = (
            "sample_inputs",
            "prompt_inputs",
            "training_split",
            "evaluation_splits",
            "training_inputs",
            "rounds",
        )
        for name in hashed:
            vars(self).pop(name, None)

    @cached_property
    def training_split(self) -> Split:
        return self._split("training", self.samples_folder, self.settings.model.layer_ids)

    @cached_property
    def given_drafts(self) -> list[GivenDraft]:
        return find_given_drafts(self.settings, self.named)

    @cached_property
    def evaluation_splits(self) -> list[Split]:
        """The same prompts and answers once for each choice of layers, the run's own first."""
        own = self.target.layout(self.settings.model.layer_ids).draft_layers
        choices = dict.fromkeys(
            map(tuple, [own, *(each.layer_ids(self.target) for each in self.given_drafts)])
        )
        return [self._split("evaluation", self.prompts_folder, list(layers)) for layers in choices]

    @property
    def evaluation_split(self) -> Split:
        return self.evaluation_splits[0]

    @property
    def splits(self) -> list[Split]:
        return [self.training_split, *self.evaluation_splits] if self.trains else self.evaluation_splits

    def unscheduled(self) -> list[Work]:
        """What the evaluation prompts lack, except in the split that a training's scheduler looks after."""
        works = []
        for split in self.evaluation_splits[1:] if self.trains else self.evaluation_splits:
            ledger, usable = split.index.ledger(), split.usable()
            works.append(Work.of(split, ledger.lost(usable), ledger.unrecorded(usable)))
        return list(filter(None, works))

    @property
    def needs_engine(self) -> bool:
        return bool(self.unscheduled()) or (self.trains and self.schedule().needs_engine)

    @property
    def answers_due(self) -> bool:
        """Whether the servers of `engine.answer_urls` have any to write, for any round."""
        return bool(self.settings.engine.answer_urls) and self.needs_engine and lack_answers(self.to_answer)

    @property
    def to_answer(self) -> list[Split]:
        """A training that train.max_steps has ended never needs the samples of its later rounds."""
        return self.splits if self.will_train else self.evaluation_splits

    @property
    def will_train(self) -> bool:
        return self.trains and not read_position(self.training_folder).finished

    def store_inputs(self, purpose: str, layer_ids: list[int] | None) -> Inputs:
        """Samples are kept by id, so the data itself is no input: more of it adds to the same shards."""
        data = self._answering(purpose)
        inputs: Inputs = {"for": purpose, "model": self.target.identity}
        if purpose == "evaluation" or data.generates:
            inputs |= id_inputs(data, "data", Affects.ANSWERS)
        return inputs | {"model.layer_ids": self.target.layout(layer_ids).draft_layers}

    def _answering(self, purpose: str) -> DataSettings:
        data = self.settings.data
        if purpose == "evaluation":
            data = data.model_copy(update=self._evaluation_sampling() | {"seed": 0})
        return data if data.temperature else data.model_copy(update=_GREEDY)  # no nucleus, no seed

    def _evaluation_sampling(self) -> Inputs:
        """As the user has set it, or else as the prompts' rows say, or else as the model is served."""
        logged = None
        if SampleSet.exists(self.prompts_folder):
            logged = SampleSet(self.prompts_folder).summary.get("sampling")
        sampling = {}
        for name, in_rows in zip(("temperature", "top_p"), logged or (None, None), strict=True):
            choices = getattr(self.settings.evaluate, name), in_rows, getattr(self.settings.model, name)
            sampling[name] = next(choice for choice in choices if choice is not None)
        return sampling

    def _split(self, purpose: str, samples: Path, layer_ids: list[int] | None) -> Split:
        target, data = self.target, self._answering(purpose)
        inputs = self.store_inputs(purpose, layer_ids)
        folder = self.root / "shards" / fingerprint(inputs)
        layout = target.layout(layer_ids)
        if purpose == "training":  # the replay needs the very states that a server would give the draft
            layout = replace(layout, dtype=self.settings.shards.dtype)
        store = ShardStore.of(folder, layout, target.path, target.revision, inputs=inputs)
        sampling = Sampling(data.max_length, data.max_new_tokens, data.temperature, data.top_p, data.seed)
        answers = Answers(answers_path(self.root, inputs))
        others = partial(under_other_limits, self.root, inputs, target.max_positions)
        return Split(SampleSet(samples), purpose == "evaluation", sampling, answers, store, others)

    def under_the_old_limit(self, purpose: str) -> Split | None:
        """The split as an earlier data.max_length prepared it, for the plan until prepare runs again."""
        inputs = self.store_inputs(purpose, self.settings.model.layer_ids)
        for limit in under_other_limits(self.root, inputs, self.target.max_positions):
            data = self.settings.data.model_copy(update={"max_length": limit})
            then = Artifacts(self.settings.model_copy(update={"data": data}), self.named)
            folder = then.prompts_folder if purpose == "evaluation" else then.samples_folder
            if SampleSet.exists(folder):
                return self._split(purpose, folder, self.settings.model.layer_ids)
        return None

    def require_both_splits(self) -> None:
        if not self.reads_data:
            return
        summary = SampleSet(self.samples_folder).summary
        if not 0 < summary["held_out"] < summary["samples"]:
            raise Refusal(
                "The data holds only one prompt or session, and two are needed: one to train on and one to "
                "hold out.",
                "Add rows, or raise data.max_samples. Rows that open with the same question are one session.",
            )

    def repair(self, thorough: bool = False) -> None:
        """Check the shards, and make lost records and answers again from what remains. Or else refuse."""
        for split in self.splits:
            split.check_shards(thorough)
        if self.trains:
            recover_rounds(self.rounds)
        for split in self.splits:
            if loss := recover_answers(split):
                if self.will_train or self.needs_engine:
                    raise loss
                log.warning("%s This run does not need them.", loss.cause)

    @cached_property
    def training_inputs(self) -> Inputs:
        own = training_inputs(self.settings.train, self.settings.draft, self.root)
        shards, samples = self.training_split.store.folder.name, self.training_split.ids.fingerprint
        return own | {"the shards": shards, "the training samples": samples}

    @property
    def training_folder(self) -> Path:
        return self.root / "checkpoints" / fingerprint(self.training_inputs)

    @property
    def rules(self) -> Rules:
        return Rules(
            self.settings.train.epochs, self.settings.shards.disk_budget, self.settings.runs_together
        )

    @cached_property
    def rounds(self) -> Rounds:
        return Rounds(self.training_split, self.evaluation_split, self.training_folder, self.rules)

    def schedule(self) -> Schedule:
        return self.rounds.schedule(self.engines())

    def engines(self) -> Engines:
        return Engines(self.settings, self.target, self.splits, self.next_prompt)

    def next_prompt(self, sample: Sample, answers: list[list[int]]) -> list[int] | None:
        from eagle3pipe.data.chat.encoding import load_chat

        return load_chat(self.settings.model, self.target).next_prompt(sample, answers)

    @property
    def draft_folder(self) -> Path:
        return draft_folder_of(self.training_folder)
