"""When a run calls preflight: before all work, once all samples are known, and once the GPUs are free."""

import logging
import time
from contextlib import suppress

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.preflighting import case_of, mend_for_the_plan, require_passed
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Check
from eagle3pipe.preflight.runner import FROM_SAMPLES, check_prepared, run_preflight
from eagle3pipe.preflight.taken_cards import require_free_cards, waits_for_cards
from eagle3pipe.stage_names import StageName
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.hub import with_retries
from eagle3pipe.system.interrupts import left_when
from eagle3pipe.system.units import show_duration

log = logging.getLogger(__name__)


class Preflight:
    """The checks of one command, and those that it still owes."""

    def __init__(self, artifacts: Artifacts) -> None:
        self.checks: list[Check] = []
        self.has_run = False
        self._at = artifacts
        self._guessed_for: list[StageName] = []  # the stages that were planned from the first rows alone
        self._put_off = False  # the trials on GPUs were skipped, because the user's server held them

    def context(self, remaining: list[StageName]) -> PreflightContext:
        # Samples that are yet to be prepared anew must not stay open in the run's own artifacts.
        return case_of(self._at.afresh() if "prepare" in remaining else self._at, remaining)

    def check(self, remaining: list[StageName]) -> None:
        settings = self._at.settings
        retries = settings.retries.get("preflight", 0)
        context = with_retries(lambda: self._attempt(remaining), retries, settings.retry_delay)
        self.has_run = True
        self._guessed_for = remaining if "prepare" in remaining else []
        has_passed = all(check.status != "fail" for check in self.checks)
        self._put_off = has_passed and waits_for_cards(context)

    def _attempt(self, remaining: list[StageName]) -> PreflightContext:
        limit = self._at.settings.timeouts.get("preflight") or float("inf")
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
            mend_for_the_plan(self._at.afresh())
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
        require_free_cards(self.context(remaining))
        if remaining:
            log.info("preflight: the GPUs are free, so it now runs the checks that it put off")
            self.check(remaining)
            require_passed(self.checks, "The answers are kept, and nothing was loaded.")
        self._put_off = False
