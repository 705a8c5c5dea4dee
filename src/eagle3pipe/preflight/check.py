"""What a check finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from eagle3pipe.errors import Explained, Refusal
from eagle3pipe.hub import HubTrouble

Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Check:
    """One row of the report."""

    id: str
    status: Status
    message: str
    fix: str = ""


@dataclass(frozen=True)
class Finding:
    """What a check's function returns; the runner adds the id."""

    status: Status
    message: str
    fix: str = ""
    passing: bool = False  # a failure that may go by itself


class CannotRun(Exception):
    """Raised inside a check, with the reason, to make it `skip`."""


def worst(problems: list[Finding], otherwise: str) -> Finding:
    """Every problem in one finding, so that fixing one does not uncover the next. No problem is a pass."""
    if not problems:
        return Finding("pass", otherwise)
    ordered = sorted(problems, key=lambda problem: ("fail", "warn", "skip").index(problem.status))
    message = " ".join(dict.fromkeys(problem.message for problem in ordered))
    fix = " ".join(dict.fromkeys(problem.fix for problem in ordered if problem.fix))
    return Finding(ordered[0].status, message, fix, all(p.passing for p in ordered if p.status == "fail"))


def refused(error: Explained) -> Finding:
    fix = error.fix or "Correct what the message names."
    return Finding("fail", error.cause, fix, passing=isinstance(error, HubTrouble))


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
