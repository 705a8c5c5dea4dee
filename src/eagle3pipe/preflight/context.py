"""The run that is being checked, and the facts that several checks share, each found when first needed."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from eagle3pipe.drafts.eagle3.shape import Shape
from eagle3pipe.drafts.io.given import GivenDraft, planned_shape
from eagle3pipe.engine.installed import InstalledVllm, find_vllm
from eagle3pipe.engine.launch import Launch, answering_launch, given_environment, launch_for, serving_launch
from eagle3pipe.engine.registry import Resident, registered
from eagle3pipe.engine.resident import find_engine
from eagle3pipe.engine.vllm_args import user_options
from eagle3pipe.preflight.findings import CannotRun
from eagle3pipe.preflight.hardware import (
    Gpu,
    Machine,
    TorchBuild,
    described_gpus,
    own_torch,
    read_machine,
    read_torch,
    visible,
)
from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import StageName
from eagle3pipe.states import Layout
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.split import Split, lack_answers
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import HubTrouble
from eagle3pipe.system.redaction import hide, without_words
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.training.launch import given_to_ranks, training_environment

T = TypeVar("T")


@dataclass
class Prepared:
    """What the run folder already holds for these settings."""

    training: Split | None = None
    evaluations: list[Split] = field(default_factory=list)  # one for each choice of layers
    training_folder: Path | None = None
    # In place of a missing split: that of an earlier data.max_length, whose answers may serve again.
    earlier_training: Split | None = None
    earlier_evaluation: Split | None = None

    @property
    def splits(self) -> list[Split]:
        return [self.training, *self.evaluations] if self.training else self.evaluations


@dataclass(eq=False)
class PreflightContext:
    """What the checks know of a run. Asking for a fact that is missing raises CannotRun."""

    settings: Settings
    remaining: frozenset[StageName]
    trains: bool  # else the command only measures drafts
    # These may ask the hub or refuse, so they are called only by the checks that need them.
    find_prepared: Callable[[], Prepared]
    find_drafts: Callable[[], list[GivenDraft]]  # the drafts to measure, besides a trained one
    find_unread_drafts: Callable[[], list[GivenDraft]]  # those of them whose weights are still needed
    interrupted: threading.Event = field(default_factory=threading.Event)

    def wait_for(self, poll: Callable[[], T | None]) -> T:
        """What `poll` returns once a probe has ended. Raises at the timeout, or if preflight is ended."""
        timeout = self.settings.preflight.probe_timeout
        deadline = time.monotonic() + timeout
        while (result := poll()) is None:
            if self.interrupted.wait(0.02):
                raise CannotRun("Preflight was interrupted.")
            if time.monotonic() > deadline:
                message = f"The probe gave no answer within preflight.probe_timeout ({timeout:g} s)."
                raise Refusal(message, "Raise it if this machine is merely slow.")
        return result

    def redact(self, text: str) -> str:
        """The text without secrets from the settings, which quoted commands and output may hold."""
        return hide(without_words(text, self.settings.secrets()))

    # What remains to be done.

    def will(self, *stages: StageName) -> bool:
        return not self.remaining.isdisjoint(stages)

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

    # The target and the run folder. Errors are kept, so that a silent hub is waited for only once.

    @cached_property
    def target_or_error(self) -> Target | Refusal | HubTrouble:
        try:
            return resolve_target(self.settings.model, self.settings.run_dir)
        except (Refusal, HubTrouble) as error:
            return error

    @property
    def has_target(self) -> bool:
        return isinstance(self.target_or_error, Target)

    @property
    def target(self) -> Target:
        if not isinstance(self.target_or_error, Target):
            raise CannotRun("It needs the model's files; see `model`.")
        return self.target_or_error

    @cached_property
    def shape(self) -> Shape:
        return planned_shape(self.settings.draft, self.settings.train, self.target, self.settings.run_dir)

    @property
    def captured(self) -> Layout:
        try:
            return self.target.captured(self.settings.model)
        except Refusal:
            raise CannotRun("It needs the layers; see `layers`.") from None

    @cached_property
    def prepared_or_error(self) -> Prepared | Refusal | HubTrouble:
        try:
            return self.find_prepared()
        except (Refusal, HubTrouble) as error:
            return error

    @property
    def prepared(self) -> Prepared:
        if isinstance(self.prepared_or_error, Prepared):
            return self.prepared_or_error
        if self.will("prepare"):
            return Prepared()  # `data` reports the error
        raise self.prepared_or_error

    @property
    def splits(self) -> list[Split]:
        """All splits, or none until all are prepared."""
        if not self.has_target or isinstance(self.prepared_or_error, Refusal):
            return []
        return self.prepared.splits if self.prepared.evaluations else []

    @property
    def resumed_training(self) -> Path | None:
        """The folder of the training that this run goes on with, if its samples are prepared."""
        if self.settings.redo == "train" or isinstance(self.prepared_or_error, Refusal):
            return None
        return self.prepared.training_folder

    @property
    def has_checkpoint(self) -> bool:
        return self.resumed_training is not None and read_position(self.resumed_training).step > 0

    @cached_property
    def answers_due(self) -> bool:
        """Whether the servers of `engine.answer_urls` have any to write."""
        if not (self.settings.engine.answer_urls and self.will("extract")):
            return False
        if not self.splits:
            return True
        trained = self.resumed_training and read_position(self.resumed_training).finished
        return lack_answers(self.prepared.evaluations if trained else self.splits)

    # The engine.

    @cached_property
    def found_vllm(self) -> InstalledVllm | None:
        return find_vllm(self.settings.engine)

    @property
    def vllm(self) -> InstalledVllm:
        if self.found_vllm is None:
            raise CannotRun("It needs vLLM; see `vllm`.")
        return self.found_vllm

    def vllm_option(self, name: str) -> str | None:
        """The user's value for an option of `vllm serve`. Bad arguments are for `vllm_args` to report."""
        try:
            return " ".join(user_options(self.settings.engine).get(name, [])) or None
        except Refusal:
            return None

    @cached_property
    def engine_torch(self) -> TorchBuild | None:
        if not self.needs_vllm:
            return own_torch()
        return read_torch(self.found_vllm.torch) if self.found_vllm else None

    @property
    def vllm_on_gpus(self) -> bool:
        """Whether vLLM is needed and is built for GPUs, as that of a described machine is taken to be."""
        if not self.needs_vllm:
            return False
        return self.is_for_another_machine or self.engine_torch is None or bool(self.engine_torch.cuda)

    @property
    def engine_ranks(self) -> int:
        if not self.needs_vllm:
            return 1
        ranks = self.settings.engine.tensor_parallel_size
        for name, short_name in (("--pipeline-parallel-size", "-pp"), ("--data-parallel-size", "-dp")):
            given = self.vllm_option(name) or self.vllm_option(short_name) or ""
            if given.isdigit():
                ranks *= int(given)
        return ranks

    @cached_property
    def launch(self) -> Launch:
        """The first server that we would start."""
        try:
            if self.extracts_here:
                return launch_for(self.settings, self.target)
            return serving_launch(self.settings, self.target, None)
        except Refusal:
            raise CannotRun("It needs the engine's command; see `layers` and `vllm_args`.") from None

    @cached_property
    def residents(self) -> list[Resident]:
        """Our engines, also those of which only workers are left; the next start ends these."""
        found = [] if self.is_for_another_machine else registered()
        return [resident for resident in found if resident.server.alive or resident.mark.processes()]

    def residents_on(self, gpus: list[Gpu]) -> list[Resident]:
        names = [name for gpu in gpus for name in (gpu.index, gpu.uuid)]
        return [resident for resident in self.residents if resident.occupies(names)]

    @cached_property
    def loaded_engine(self) -> Resident | None:
        """The resident engine that extraction will use instead of loading the model."""
        return self._find_resident(launch_for)

    @cached_property
    def loaded_plain_server(self) -> Resident | None:
        """The resident plain server that would write this run's answers."""
        return self._find_resident(answering_launch) if self.needs_vllm else None

    def _find_resident(self, launch: Callable[[Settings, Target], Launch]) -> Resident | None:
        if not (self.residents and self.extracts_here and self.has_target):
            return None
        try:
            return find_engine(launch(self.settings, self.target), self.target)
        except Refusal:
            return None

    # The GPUs.

    @cached_property
    def machine(self) -> Machine:
        return read_machine()

    @cached_property
    def is_for_another_machine(self) -> bool:
        """Whether `hardware` describes GPUs that this machine does not have."""
        described = described_gpus(self.settings.hardware)
        capabilities = {gpu.capability for gpu in described}
        return sum(gpu.capability in capabilities for gpu in self.machine.gpus) < len(described)

    def require_the_machine(self) -> None:
        if self.is_for_another_machine:
            name = self.settings.hardware.name
            raise CannotRun(f"This is not the {name} machine; run preflight there too.")

    @property
    def gpus(self) -> list[Gpu]:
        return described_gpus(self.settings.hardware) if self.is_for_another_machine else self.machine.gpus

    @property
    def engine_gpus(self) -> list[Gpu]:
        if not self.needs_engine or (self.needs_vllm and not self.vllm_on_gpus):
            return []
        return visible(self.gpus, self.engine_env.get("CUDA_VISIBLE_DEVICES"))[: self.engine_ranks]

    @property
    def train_gpus(self) -> list[Gpu]:
        if not self.will("train"):
            return []
        return visible(self.gpus, self.train_env.get("CUDA_VISIBLE_DEVICES"))[: self.settings.train.nproc]

    @property
    def engine_env(self) -> dict[str, str]:
        return self._inherited_env | given_environment(self.settings)

    @property
    def train_env(self) -> dict[str, str]:
        return training_environment(self.settings.train, given_to_ranks(self.settings), self._inherited_env)

    @property
    def _inherited_env(self) -> dict[str, str]:
        return {} if self.is_for_another_machine else dict(os.environ)
