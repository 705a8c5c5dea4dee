"""Runs the checks that the remaining stages need, and stores the report."""

import difflib
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import asdict, dataclass

from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.catalogue import CATALOGUE, Entry
from eagle3pipe.preflight.check import CannotRun, Check, Finding, refused, worst
from eagle3pipe.preflight.peer_to_peer import take_given_choice
from eagle3pipe.preflight.rehearsal import clear_rehearsal
from eagle3pipe.preflight.taken_cards import PUT_OFF, waits_for_cards
from eagle3pipe.system.errors import Explained
from eagle3pipe.system.files import write_json
from eagle3pipe.system.hub import HubTrouble

log = logging.getLogger(__name__)

FROM_SAMPLES = ("plan", "disk")


@dataclass(frozen=True)
class _Result:
    finding: Finding
    blocker: str | None = None  # the failed check that also stops those after this one


def run_preflight(case: PreflightContext, earlier: Sequence[Check] = ()) -> list[Check]:
    """Runs the checks and stores their report, which also keeps those `earlier` rows that are not run again.

    With no stage remaining, the stored report is left alone. A failed check is a row and not an exception,
    unless only the hub has failed: that raises HubTrouble, so that the caller tries again.
    """
    if not case.remaining:
        return []
    clear_rehearsal(case.settings.run_dir)
    take_given_choice(case)
    findings = _run_all(case)
    if mistake := _unknown_waivers(case.settings.preflight.waive):
        findings["waive"] = mistake
    checks = _report(case, findings, earlier)
    failures = [finding for finding in findings.values() if finding.status == "fail"]
    if failures and all(finding.temporary for finding in failures):
        raise HubTrouble(case.public(failures[0].message), case.public(failures[0].fix))
    return checks


def check_prepared(case: PreflightContext, checks: list[Check]) -> list[Check]:
    """The report again, with plan and disk from the prepared samples in place of the first rows."""
    results = {entry.id: _run(entry, case, {}) for entry in CATALOGUE if entry.id in FROM_SAMPLES}
    return _report(case, {name: result.finding for name, result in results.items() if result}, checks)


def _report(case: PreflightContext, findings: dict[str, Finding], earlier: Sequence[Check]) -> list[Check]:
    rows = {check.id: check for check in earlier} | {
        name: Check(name, finding.status, case.public(finding.message), case.public(finding.fix))
        for name, finding in findings.items()
    }
    write_json(case.settings.run_dir / "preflight.json", {"checks": list(map(asdict, rows.values()))})
    return list(rows.values())


def _run_all(case: PreflightContext) -> dict[str, Finding]:
    """Only slow checks get a thread. The others import libraries, which is not safe from several threads."""
    results: dict[str, Future[_Result | None]] = {}
    with ThreadPoolExecutor(len(CATALOGUE)) as pool:
        try:
            for entry in CATALOGUE:
                earlier = {name: results[name] for name in (*entry.after, *entry.despite)}
                if entry.slow:
                    results[entry.id] = pool.submit(copy_context().run, _run, entry, case, earlier)
                else:
                    results[entry.id] = Future()
                    results[entry.id].set_result(_run(entry, case, earlier))
            return {name: result.finding for name, future in results.items() if (result := future.result())}
        finally:
            case.interrupted.set()


def _run(
    entry: Entry, case: PreflightContext, earlier: Mapping[str, Future[_Result | None]]
) -> _Result | None:
    try:
        if not entry.needed(case):
            return None
        if skipped := _blocked({name: earlier[name] for name in earlier if name in entry.after}):
            return skipped
        if entry.on_cards and waits_for_cards(case):
            raise CannotRun(PUT_OFF)
        finding = entry.run(case)
    except CannotRun as reason:
        finding = Finding("skip", str(reason))
    except Exception as error:
        if skipped := _blocked(earlier):  # it has met that check's fault again
            return skipped
        finding = refused(error) if isinstance(error, Explained) else _crashed(entry, error)
    if finding.status == "fail" and entry.id in case.settings.preflight.waive:
        finding = Finding("warn", f"Failed, and waived by preflight.waive. {finding.message}", finding.fix)
    return _Result(finding, entry.id if finding.status == "fail" else None)


def _crashed(entry: Entry, error: Exception) -> Finding:
    log.debug("The check %s crashed.", entry.id, exc_info=error)
    fix = f"If that shows nothing wrong with the job, go past it with 'preflight.waive=[{entry.id}]'."
    return Finding("fail", f"The check itself failed: {type(error).__name__}: {error}", fix)


def _blocked(earlier: Mapping[str, Future[_Result | None]]) -> _Result | None:
    for future in earlier.values():
        if (result := future.result()) and result.blocker:
            return _Result(Finding("skip", f"It needs `{result.blocker}`, which failed."), result.blocker)
    return None


def _unknown_waivers(waived: list[str]) -> Finding | None:
    ids, problems = [entry.id for entry in CATALOGUE], []
    for name in waived:
        if name not in ids:
            close = difflib.get_close_matches(name, ids, n=1)
            fix = f"Did you mean {close[0]}?" if close else f"The ids are {', '.join(ids)}."
            problems.append(Finding("fail", f"preflight.waive has {name!r}, which is not a check's id.", fix))
    return worst(problems) if problems else None
