"""When a run calls preflight: before all work, once all samples are known, and once the GPUs are free."""

import logging
import time
from collections.abc import Collection
from contextlib import suppress

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.evaluating import drafts_to_read
from eagle3pipe.preflight.checks.gpus import require_free_gpus, waits_for_gpus
from eagle3pipe.preflight.context import PreflightContext, Prepared
from eagle3pipe.preflight.findings import CheckResult, require_passed
from eagle3pipe.preflight.runner import FROM_SAMPLES, check_prepared, run_preflight
from eagle3pipe.stage_names import StageName
from eagle3pipe.store.lost_answers import recover_answers
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.hub import with_retries
from eagle3pipe.system.interrupts import left_when
from eagle3pipe.system.units import show_duration

log = logging.getLogger(__name__)


class Preflight:
    """The checks of one command, and those that it still owes."""

    def __init__(self, artifacts: Artifacts) -> None:
        self.checks: list[CheckResult] = []
        self.has_run = False
        self._artifacts = artifacts
        self._guessed_for: list[StageName] = []  # the stages that were planned from the first rows alone
        self._put_off = False  # the trials on GPUs were skipped, because the user's server held them

    def context(self, remaining: list[StageName]) -> PreflightContext:
        # Samples that are yet to be prepared anew must not stay open in the run's own artifacts.
        return context_of(self._artifacts.afresh() if "prepare" in remaining else self._artifacts, remaining)

    def check(self, remaining: list[StageName]) -> None:
        settings = self._artifacts.settings
        retries = settings.retries.get("preflight", 0)
        context = with_retries(lambda: self._attempt(remaining), retries, settings.retry_delay)
        self.has_run = True
        self._guessed_for = remaining if "prepare" in remaining else []
        has_passed = all(check.status != "fail" for check in self.checks)
        self._put_off = has_passed and waits_for_gpus(context)

    def _attempt(self, remaining: list[StageName]) -> PreflightContext:
        limit = self._artifacts.settings.timeouts.get("preflight") or float("inf")
        deadline = time.monotonic() + limit
        context = self.context(remaining)
        with left_when(lambda: time.monotonic() > deadline):
            self.checks = run_preflight(context, self.checks)
            return context
        raise StageFailure(f"Preflight took longer than timeouts.preflight ({show_duration(limit)}).")

    def saw_only_first_rows(self) -> bool:
        return bool(self._guessed_for)

    def check_all_samples(self) -> None:
        """Repeat the checks that depend on the samples. Nothing is downloaded or loaded yet."""
        with suppress(Refusal):  # the extract stage will say why
            repair_for_the_plan(self._artifacts.afresh())
        before = self.checks
        self.checks = check_prepared(self.context(self._guessed_for), before)
        repeated = [check for check in self.checks if check.id in FROM_SAMPLES]
        for check in repeated:
            if check.status != "fail" and not any(map(check.is_about, before)):
                message = f"{check.id}, by the prepared samples: {check.message} {check.fix}".strip()
                log.log(logging.WARNING if check.status == "warn" else logging.INFO, "%s", message)
        require_passed(repeated, "That showed once all samples were prepared. Nothing was loaded.")
        self._guessed_for = []

    def has_put_off_checks(self) -> bool:
        return self._put_off

    def check_gpus(self, remaining: list[StageName]) -> None:
        """End the run if the GPUs are still taken, or else run the checks that were put off."""
        require_free_gpus(self.context(remaining))
        if remaining:
            log.info("preflight: the GPUs are free, so it now runs the checks that it put off")
            self.check(remaining)
            require_passed(self.checks, "The answers are kept, and nothing was loaded.")
        self._put_off = False


def context_of(artifacts: Artifacts, remaining: Collection[StageName]) -> PreflightContext:
    return PreflightContext(
        settings=artifacts.settings,
        remaining=frozenset(remaining) - {"preflight"},
        trains=artifacts.trains,
        find_prepared=lambda: _prepared(artifacts),
        find_drafts=lambda: artifacts.given_drafts,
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
    prepared = Prepared(evaluations=artifacts.evaluation_splits if has_prompts else [])
    if has_training:
        prepared.training = artifacts.training_split
        prepared.training_folder = artifacts.training_folder
    with suppress(Refusal):  # a check will say why
        if artifacts.trains and not has_training:
            prepared.earlier_training = artifacts.under_the_old_limit("training")
        if not has_prompts:
            prepared.earlier_evaluation = artifacts.under_the_old_limit("evaluation")
    return prepared
