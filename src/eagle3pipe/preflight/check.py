"""What a check finds."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from eagle3pipe.system.errors import Explained, Refusal
from eagle3pipe.system.hub import HubTrouble

Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Check:
    """One row of the report."""

    id: str
    status: Status
    message: str
    fix: str = ""

    def is_about(self, other: "Check") -> bool:
        """Whether it says the same, with figures that are within a fifth of the other's."""
        ours, theirs = (re.split(r"(\d+(?:\.\d+)?)", each.message.replace(",", "")) for each in (self, other))
        return (self.id, self.status, ours[::2]) == (other.id, other.status, theirs[::2]) and all(
            math.isclose(float(one), float(two), rel_tol=0.2)
            for one, two in zip(ours[1::2], theirs[1::2], strict=True)
        )


# Worth reading whatever their status: for a described machine, `disk` is skipped and still gives the sizes.
_SIZES = ("plan", "memory", "disk")


def worth_reading(checks: list[Check]) -> list[Check]:
    """The warnings; and the sizes, unless there is no plan and they only say why."""
    planned = not any(check.id == "plan" and check.status == "skip" for check in checks)
    sizes = [check for check in checks if check.id in _SIZES and check.status != "fail" and planned]
    return [check for check in by_importance(checks) if check.status == "warn" or check in sizes]


def by_importance(checks: list[Check]) -> list[Check]:
    """Failures, warnings and the plan first, so that thirty passes do not bury them."""

    def place(check: Check) -> tuple[int, int]:
        size = _SIZES.index(check.id) if check.id in _SIZES else len(_SIZES)
        return ("fail", "warn", "pass", "skip").index(check.status), size

    return sorted(checks, key=place)


@dataclass(frozen=True)
class Finding:
    """What a check's function returns; the runner adds the id."""

    status: Status
    message: str
    fix: str = ""
    temporary: bool = False  # a failure that may go away by itself, such as a busy hub's


class CannotRun(Exception):
    """Raised inside a check, with the reason, to make it `skip`."""


def worst(findings: list[Finding], passed: str | None = None) -> Finding:
    """All problems among the findings as one, so that fixing one does not uncover the next.

    Without a problem it is a pass, whose message is `passed`, or else what the findings say.
    """
    problems = [finding for finding in findings if finding.status != "pass"]
    if not problems:
        return Finding("pass", passed or " ".join(finding.message for finding in findings))
    ordered = sorted(problems, key=lambda problem: ("fail", "warn", "skip").index(problem.status))
    message = " ".join(dict.fromkeys(problem.message for problem in ordered))
    fix = " ".join(dict.fromkeys(problem.fix for problem in ordered if problem.fix))
    return Finding(ordered[0].status, message, fix, all(p.temporary for p in ordered if p.status == "fail"))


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


def some(items: list[str], most: int = 5) -> str:
    """A list for a message, cut short if it is long."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
