"""The job under examination, and the facts that several checks share, each found when first needed."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from eagle3pipe.data.inputs import prompt_source
from eagle3pipe.data.preview import Preview, preview
from eagle3pipe.drafts.given import GivenDraft, planned_shape
from eagle3pipe.drafts.shape import Shape
from eagle3pipe.engine.backends import launch_for
from eagle3pipe.engine.installed import InstalledVllm, find_vllm
from eagle3pipe.engine.launch import Launch, given_environment
from eagle3pipe.engine.registry import Resident, registered
from eagle3pipe.engine.resident import find_engine
from eagle3pipe.engine.vllm import answering_launch, serving_launch
from eagle3pipe.engine.vllm_args import user_options
from eagle3pipe.preflight.builds import Torch, own_torch, read_torch
from eagle3pipe.preflight.cards import Gpu, Machine, described_cards, read_machine, visible
from eagle3pipe.preflight.check import CannotRun
from eagle3pipe.settings import Settings
from eagle3pipe.settings.data import Source
from eagle3pipe.stage_names import StageName
from eagle3pipe.states import Layout
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.split import Split
from eagle3pipe.store.unanswered import lack_answers
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import HubTrouble
from eagle3pipe.system.redaction import HIDDEN, hide, hide_in
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.training.launch import given_to_ranks, training_environment

PREVIEW_ROWS = 200


@dataclass(frozen=True)
class Prepared:
    """What the run folder already holds for these settings."""

    training: Split | None
    evaluations: list[Split]  # one for each choice of layers, once the prompts are prepared
    training_folder: Path | None


@dataclass(frozen=True)
class Demand:
    """What a training would store. The scheduler makes a `Forecast` of this and a disk budget."""

    samples: int
    sample_bytes: float
    kept_bytes: float  # the evaluation prompts' shards, which are never retired
    share: float  # the part of all epochs that is trained before train.max_steps ends it
    rounds_done: int
    engine_stays: bool  # it is not stopped between rounds


@dataclass(frozen=True)
class Forecast:
    rounds: int
    left: int  # rounds still to come
    with_engine: int  # rounds still to come that need the engine
    rebuilt: float = field(default=0, compare=False)  # the share of the shards that each later epoch prefills


@dataclass(eq=False)
class PreflightContext:
    settings: Settings
    remaining: frozenset[StageName]
    find_prepared: Callable[[], Prepared | None]
    forecast: Callable[[int, Demand], Forecast | None]  # by the pipeline's scheduler, for a budget
    trains: bool  # else the command only measures drafts
    find_given: Callable[[], list[GivenDraft]]  # the drafts to measure, besides a trained one
    find_unread: Callable[[], list[GivenDraft]]  # those of them whose weights are still needed
    # The `training` or `evaluation` samples of another data.max_length, whose answers may serve again.
    find_stand_in: Callable[[str], Split | None]
    interrupted: threading.Event = field(default_factory=threading.Event)

    def will(self, *stages: StageName) -> bool:
        return not self.remaining.isdisjoint(stages)

    def probe_deadline(self) -> float:
        return time.monotonic() + self.settings.preflight.probe_timeout

    def pause(self, deadline: float) -> None:
        """Wait a moment for a probe. Raises once the deadline has passed, or preflight is interrupted."""
        if self.interrupted.wait(0.02):
            raise CannotRun("Preflight was interrupted.")
        if time.monotonic() > deadline:
            raise Refusal(
                "The probe gave no answer within preflight.probe_timeout "
                f"({self.settings.preflight.probe_timeout:g} s).",
                "Raise it if this machine is merely slow.",
            )

    @property
    def extracts_here(self) -> bool:
        """Whether extraction uses an engine of our own, rather than `engine.urls`."""
        return self.will("extract") and not self.settings.engine.urls

    @property
    def serves(self) -> bool:
        return self.will("evaluate") and self.settings.evaluate.serve

    @property
    def needs_engine(self) -> bool:
        return self.extracts_here or self.serves

    @property
    def needs_vllm(self) -> bool:
        return self.serves or (self.extracts_here and self.settings.engine.backend == "vllm")

    @cached_property
    def resolution(self) -> Target | Refusal | HubTrouble:
        try:
            return resolve_target(self.settings.model, self.settings.run_dir)
        except (Refusal, HubTrouble) as error:
            return error

    @property
    def target(self) -> Target:
        if not isinstance(self.resolution, Target):
            raise CannotRun("It needs the model's files; see `model`.")
        return self.resolution

    @cached_property
    def preparation(self) -> Prepared | Refusal | HubTrouble | None:
        """An error is kept, so that a silent hub is waited for only once."""
        try:
            return self.find_prepared()
        except (Refusal, HubTrouble) as error:
            return error

    @property
    def prepared(self) -> Prepared | None:
        if not isinstance(self.preparation, Refusal | HubTrouble):
            return self.preparation
        if self.will("prepare"):
            return None  # `data` reports the error
        raise self.preparation

    @cached_property
    def splits(self) -> list[Split]:
        """Empty until all samples are prepared."""
        if not isinstance(self.resolution, Target):
            return []
        with suppress(Refusal):  # for `data` to report
            if (prepared := self.prepared) and prepared.evaluations:
                return list(filter(None, [prepared.training, *prepared.evaluations]))
        return []

    @cached_property
    def answers_due(self) -> bool:
        """Whether the servers of `engine.answer_urls` have any to write."""
        if not (self.settings.engine.answer_urls and self.will("extract")):
            return False
        if not (self.splits and (prepared := self.prepared)):
            return True
        folder = prepared.training_folder
        trained = folder and self.settings.redo != "train" and read_position(folder).finished
        return lack_answers(prepared.evaluations if trained else self.splits)

    @cached_property
    def shape(self) -> Shape:
        return planned_shape(self.settings.draft, self.settings.train, self.target, self.settings.run_dir)

    @cached_property
    def preview(self) -> Preview:
        prompts = None if self.reads_data else self.prompts
        return preview(self.settings.data, self.settings.model, self.target, PREVIEW_ROWS, prompts)

    @property
    def prompts(self) -> Source | None:
        """Where the evaluation prompts come from. None if they are the held-out samples."""
        return (
            prompt_source(self.settings.evaluate, self.settings.data) if self.settings.evaluate.path else None
        )

    @property
    def reads_data(self) -> bool:
        return self.trains or self.prompts is None

    @property
    def captured(self) -> Layout:
        try:
            return self.target.captured(self.settings.model)
        except Refusal:
            raise CannotRun("It needs the layers; see `layers`.") from None

    @property
    def layer_choices(self) -> int:
        """How many sets of layers the drafts read. The evaluation prompts are stored once for each."""
        choices = [self.target.layout(self.settings.model.layer_ids).draft_layers]
        choices += [each.layer_ids(self.target) for each in self.find_given()]
        return len(set(map(tuple, choices)))

    @cached_property
    def found_vllm(self) -> InstalledVllm | None:
        return find_vllm(self.settings.engine)

    @property
    def vllm(self) -> InstalledVllm:
        if self.found_vllm is None:
            raise CannotRun("It needs vLLM; see `vllm`.")
        return self.found_vllm

    @cached_property
    def engine_torch(self) -> Torch | None:
        if not self.needs_vllm:
            return own_torch()
        return read_torch(self.found_vllm.torch) if self.found_vllm and self.found_vllm.torch else None

    @property
    def vllm_on_cpu(self) -> bool:
        """Whether the engine is a build of vLLM for the CPU. A described machine is taken to have none."""
        torch = self.engine_torch if self.needs_vllm and not self.elsewhere else None
        return torch is not None and torch.cuda is None

    @cached_property
    def launches(self) -> list[Launch]:
        """The servers that we would start, in order. Raises Refusal for bad arguments."""
        extraction = [launch_for(self.settings, self.target)] if self.extracts_here else []
        return extraction + ([serving_launch(self.settings, self.target, None)] if self.serves else [])

    @property
    def launch(self) -> Launch:
        try:
            return self.launches[0]
        except Refusal:
            raise CannotRun("It needs the engine's command; see `layers` and `vllm_args`.") from None

    def option(self, name: str) -> str | None:
        """The user's value for an option of `vllm serve`. Bad arguments are for `vllm_args` to report."""
        try:
            return " ".join(user_options(self.settings.engine).get(name, [])) or None
        except Refusal:
            return None

    def public(self, text: str) -> str:
        """The text without secrets from the settings, which quoted commands and output may hold."""
        given = self.settings.hardware.env | self.settings.engine.env
        secrets = [given[name] for name, shown in hide_in(given).items() if shown == HIDDEN]
        for secret in filter(None, [*secrets, self.option("--hf-token")]):
            text = text.replace(secret, HIDDEN)
        return hide(text)

    @property
    def engine_width(self) -> int:
        """The GPUs that the engine spreads over."""
        if not self.needs_vllm:
            return 1
        width = self.settings.engine.tensor_parallel_size
        for names in (("--pipeline-parallel-size", "-pp"), ("--data-parallel-size", "-dp")):
            given = self.option(names[0]) or self.option(names[1]) or ""
            width *= int(given) if given.isdigit() else 1
        return width

    @cached_property
    def machine(self) -> Machine:
        return read_machine()

    @cached_property
    def elsewhere(self) -> bool:
        """Whether `hardware` describes cards that this machine does not have."""
        described = described_cards(self.settings.hardware)
        alike = [
            card for card in self.machine.cards if described and card.capability == described[0].capability
        ]
        return len(alike) < len(described)

    def require_the_machine(self) -> None:
        if self.elsewhere:
            raise CannotRun(
                f"This is not the {self.settings.hardware.name} machine; run preflight there too."
            )

    @property
    def cards(self) -> list[Gpu]:
        return described_cards(self.settings.hardware) if self.elsewhere else self.machine.cards

    @property
    def engine_env(self) -> dict[str, str]:
        return {**self._inherited, **given_environment(self.settings)}

    @property
    def train_env(self) -> dict[str, str]:
        return training_environment(self.settings.train, given_to_ranks(self.settings), self._inherited)

    @property
    def _inherited(self) -> Mapping[str, str]:
        return {} if self.elsewhere else os.environ

    @property
    def engine_cards(self) -> list[Gpu]:
        if not self.needs_engine or self.vllm_on_cpu:
            return []
        return visible(self.cards, self.engine_env.get("CUDA_VISIBLE_DEVICES"))[: self.engine_width]

    @property
    def train_cards(self) -> list[Gpu]:
        if not self.will("train"):
            return []
        return visible(self.cards, self.train_env.get("CUDA_VISIBLE_DEVICES"))[: self.settings.train.nproc]

    @cached_property
    def residents(self) -> list[Resident]:
        """Our engines, also those of which only workers are left; the next start ends these."""
        found = [] if self.elsewhere else registered()
        return [resident for resident in found if resident.server.alive or resident.mark.processes()]

    @cached_property
    def attached(self) -> Resident | None:
        """The resident engine that extraction will use instead of loading the model."""
        try:
            return find_engine(self.launch, self.target) if self.residents and self.extracts_here else None
        except CannotRun:
            return None

    @cached_property
    def answering(self) -> Resident | None:
        """The resident plain server that would write this run's answers."""
        if not (self.residents and self.extracts_here and self.needs_vllm):
            return None
        try:
            return find_engine(answering_launch(self.settings, self.target), self.target)
        except Refusal:
            return None

    def holders(self, cards: list[Gpu]) -> list[Resident]:
        """Those of our engines that occupy any of these cards."""
        names = [name for card in cards for name in (card.index, card.uuid)]
        return [resident for resident in self.residents if resident.occupies(names)]
