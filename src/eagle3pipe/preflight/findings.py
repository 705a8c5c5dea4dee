"""What a check finds, and the report that is made of it."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from eagle3pipe.system.errors import Explained, Refusal
from eagle3pipe.system.hub import HubTrouble

Status = Literal["pass", "warn", "fail", "skip"]

# Worth reading whatever their status: for a described machine, `disk` is skipped and still gives the sizes.
_SIZES = ("plan", "memory", "disk")


@dataclass(frozen=True)
class Finding:
    """What a check's function returns; the runner adds the id."""

    status: Status
    message: str
    fix: str = ""
    temporary: bool = False  # a failure that may go away by itself, such as a busy hub's


class CannotRun(Exception):
    """Raised inside a check, with the reason, to make it `skip`."""


def worst(findings: Iterable[Finding]) -> Finding:
    """All problems among the findings as one, so that fixing one does not uncover the next.

    Without a problem it is a pass, which says what the findings say.
    """
    findings = list(findings)
    problems = [finding for finding in findings if finding.status != "pass"]
    if not problems:
        return Finding("pass", " ".join(finding.message for finding in findings))
    problems.sort(key=lambda problem: ("fail", "warn", "skip").index(problem.status))
    message = " ".join(dict.fromkeys(problem.message for problem in problems))
    fix = " ".join(dict.fromkeys(problem.fix for problem in problems if problem.fix))
    temporary = all(problem.temporary for problem in problems if problem.status == "fail")
    return Finding(problems[0].status, message, fix, temporary)


def refused(error: Explained) -> Finding:
    fix = error.fix or "Correct what the message names."
    return Finding("fail", error.cause, fix, temporary=isinstance(error, HubTrouble))


def refusals(check: Callable[..., object], *arguments: object) -> list[Finding]:
    """Calls a stage's own check. Its refusal becomes a finding, so that further ones can follow."""
    try:
        check(*arguments)
    except (Refusal, HubTrouble) as refusal:
        return [refused(refusal)]
    return []


@dataclass(frozen=True)
class CheckResult:
    """One row of the report."""

    id: str
    status: Status
    message: str
    fix: str = ""

    def is_about(self, other: "CheckResult") -> bool:
        """Whether it says the same, with figures that are within a fifth of the other's."""
        words, figures = _words_and_figures(self.message)
        other_words, other_figures = _words_and_figures(other.message)
        if (self.id, self.status, words) != (other.id, other.status, other_words):
            return False
        return all(math.isclose(*pair, rel_tol=0.2) for pair in zip(figures, other_figures, strict=True))


def _words_and_figures(message: str) -> tuple[list[str], list[float]]:
    pieces = re.split(r"(\d+(?:\.\d+)?)", message.replace(",", ""))
    return pieces[::2], list(map(float, pieces[1::2]))


def by_importance(checks: list[CheckResult]) -> list[CheckResult]:
    """Failures, warnings and the plan first, so that thirty passes do not bury them."""

    def place(check: CheckResult) -> tuple[int, int]:
        size = _SIZES.index(check.id) if check.id in _SIZES else len(_SIZES)
        return ("fail", "warn", "pass", "skip").index(check.status), size

    return sorted(checks, key=place)


def worth_reading(checks: list[CheckResult]) -> list[CheckResult]:
    """The warnings; and the sizes, unless there is no plan and they only say why."""
    planned = not any(check.id == "plan" and check.status == "skip" for check in checks)
    sizes = [check for check in checks if check.id in _SIZES and check.status != "fail" and planned]
    return [check for check in by_importance(checks) if check.status == "warn" or check in sizes]


def require_passed(checks: Sequence[CheckResult], state: str = "Nothing was loaded.") -> None:
    """Raises a Refusal that repeats each failed check, since Prefect and a notification show it alone."""
    failed = [check for check in checks if check.status == "fail"]
    if not failed:
        return
    text = f"Preflight failed: {', '.join(check.id for check in failed)}. {state}"
    for check in failed:
        text += f"\n\n{check.id}: {check.message}"
        if check.fix:
            text += f"\nFix: {check.fix}"
    raise Refusal(text, "If you know a check to be wrong, go past it with 'preflight.waive=[ITS_ID]'.")
