"""Where a run's artifacts lie: each is named by a fingerprint of exactly the inputs that decide it.

Everything here is worked out when first asked for, since later names depend on earlier results.
"""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3pipe.data.inputs import evaluation_inputs, sample_inputs
from eagle3pipe.data.sample_set import SampleSet
from eagle3pipe.errors import Refusal
from eagle3pipe.extraction.answers import Answers
from eagle3pipe.extraction.placement import runs_together
from eagle3pipe.extraction.session import Engines
from eagle3pipe.extraction.split import Sampling, Split
from eagle3pipe.extraction.supply import Supply
from eagle3pipe.files import fingerprint, read_json
from eagle3pipe.settings import Settings
from eagle3pipe.shards.store import ShardStore
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.training.job import training_inputs

Inputs = dict[str, Any]


class Artifacts:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.root = settings.run_dir

    @cached_property
    def target(self) -> Target:
        return resolve_target(self.settings.model, self.root)

    @cached_property
    def sample_inputs(self) -> Inputs:
        return sample_inputs(self.settings.data, self.settings.model, self.target, self.root)

    @cached_property
    def prompt_inputs(self) -> Inputs:
        return (
            self.sample_inputs | evaluation_inputs(self.settings.evaluate, self.root) | {"for": "evaluation"}
        )

    @property
    def samples_folder(self) -> Path:
        return self.root / "samples" / fingerprint(self.sample_inputs)

    @property
    def prompts_folder(self) -> Path:
        return self.root / "samples" / fingerprint(self.prompt_inputs)

    @cached_property
    def training(self) -> Split:
        data, samples = self.settings.data, SampleSet(self.samples_folder)
        if not (ids := samples.ids(held_out=False)) or not samples.summary["held_out"]:
            raise Refusal(
                "The data holds only one prompt, and two are needed: one to train on and one to hold out. "
                "Add rows, or raise data.max_samples."
            )
        sampling = Sampling(data.max_length, data.max_new_tokens, data.temperature, data.top_p, data.seed)
        if data.temperature == 0:  # nucleus and seed then decide nothing
            sampling = Sampling(data.max_length, data.max_new_tokens)
        # Ids are hashes, so in their order each round under a disk budget is a fair draw.
        return self._split("training", samples, sorted(ids), sampling, data.responses == "generate")

    @cached_property
    def evaluation(self) -> Split:
        data, prompts = self.settings.data, SampleSet(self.prompts_folder)
        greedy = Sampling(data.max_length, data.max_new_tokens)
        return self._split("evaluation", prompts, prompts.ids(held_out=True), greedy, True)

    def _split(
        self, purpose: str, samples: SampleSet, ids: list[str], sampling: Sampling, generates: bool
    ) -> Split:
        """Samples are kept by id, so the data itself is no input: more of it adds to the same shards."""
        target, layer_ids = self.target, self.target.layer_ids(self.settings.model.layer_ids)
        inputs: Inputs = {"for": purpose, "model": target.identity}
        if generates:
            inputs |= {f"data.{name}": value for name, value in asdict(sampling).items()}
        answers = Answers(self.root / "answers" / f"{fingerprint(inputs)}.sqlite")
        inputs["model.layer_ids"] = layer_ids[:3]
        folder = self.root / "shards" / fingerprint(inputs)
        store = ShardStore.create(
            folder, target.path, target.revision, layer_ids, target.hidden_size, inputs=inputs
        )
        return Split(samples, ids, sampling, answers, store)

    @cached_property
    def training_inputs(self) -> Inputs:
        own = training_inputs(self.settings.train, self.settings.draft, self.root)
        shards, samples = self.training.store.folder.name, fingerprint(self.training.ids)
        return own | {"the shards": shards, "the training samples": samples}

    @property
    def training_folder(self) -> Path:
        return self.root / "checkpoints" / fingerprint(self.training_inputs)

    @cached_property
    def supply(self) -> Supply:
        settings = self.settings
        budget, together = settings.shards.disk_budget, runs_together(settings)
        return Supply(
            self.training, self.evaluation, self.training_folder, settings.train.epochs, budget, together
        )

    def engines(self) -> Engines:
        return Engines(self.settings, self.target, [self.training, self.evaluation])

    @property
    def draft_inputs(self) -> Inputs:
        """A training that is done again gives other weights on GPUs, so each has an id of its own."""
        started = self.training_folder / "started.json"
        return {"the training": read_json(started)["id"] if started.exists() else None}

    @property
    def draft_folder(self) -> Path:
        return self.root / "drafts" / fingerprint(self.draft_inputs)

    @property
    def evaluation_inputs(self) -> Inputs:
        return {
            "the draft": self.draft_folder.name,
            "the evaluation prompts": fingerprint([self.evaluation.store.folder.name, self.evaluation.ids]),
            "evaluate.draft_tokens": self.settings.evaluate.draft_tokens,
        }

    @property
    def evaluation_folder(self) -> Path:
        return self.root / "evaluations" / fingerprint(self.evaluation_inputs)
