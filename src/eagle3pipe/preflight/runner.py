"""Runs the checks that the remaining stages need, and stores the report."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import asdict, dataclass

from eagle3pipe.apicheck.ty_server import TyFailed
from eagle3pipe.plan.first_rows import CannotEstimate
from eagle3pipe.preflight.catalogue import CATALOGUE, CheckDefinition
from eagle3pipe.preflight.checks.all_reduce import adopt_peer_to_peer_choice
from eagle3pipe.preflight.checks.gpus import PUT_OFF, waits_for_gpus
from eagle3pipe.preflight.checks.rehearsals import clear_rehearsal
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, CheckResult, Finding, refused, worst
from eagle3pipe.system.errors import Explained
from eagle3pipe.system.files import write_json
from eagle3pipe.system.hub import HubTrouble
from eagle3pipe.system.redaction import storable

log = logging.getLogger(__name__)

FROM_SAMPLES = ("plan", "disk")


@dataclass(frozen=True)
class _Result:
    finding: Finding | None  # None if the remaining stages do not need the check
    blocker: str | None = None  # the failed check that also stops those after this one


def run_preflight(context: PreflightContext, earlier: Sequence[CheckResult] = ()) -> list[CheckResult]:
    """Runs the checks and stores their report, which also keeps those `earlier` rows that are not run again.

    With no stage remaining, the stored report is left alone. A failed check is a row and not an exception,
    unless only the hub has failed: that raises HubTrouble, so that the caller tries again.
    """
    if not context.remaining:
        return []
    clear_rehearsal(context.settings.run_dir)
    adopt_peer_to_peer_choice(context)
    findings = _run_all(context, CATALOGUE)
    if mistakes := list(_unknown_waivers(context.settings.preflight.waive)):
        findings["waive"] = worst(mistakes)
    checks = _report(context, findings, earlier)
    failures = [finding for finding in findings.values() if finding.status == "fail"]
    if failures and all(finding.temporary for finding in failures):
        raise HubTrouble(context.redact(failures[0].message), context.redact(failures[0].fix))
    return checks


def check_prepared(context: PreflightContext, checks: list[CheckResult]) -> list[CheckResult]:
    """The report again, with plan and disk from the prepared samples in place of the first rows."""
    findings = _run_all(context, [entry for entry in CATALOGUE if entry.id in FROM_SAMPLES])
    return _report(context, findings, checks)


def _report(
    context: PreflightContext, findings: dict[str, Finding], earlier: Sequence[CheckResult]
) -> list[CheckResult]:
    rows = {check.id: check for check in earlier}
    for id, finding in findings.items():
        rows[id] = CheckResult(
            id, finding.status, context.redact(finding.message), context.redact(finding.fix)
        )
    stored = [{key: storable(text) for key, text in asdict(row).items()} for row in rows.values()]
    write_json(context.settings.run_dir / "preflight.json", {"checks": stored})
    return list(rows.values())


def _run_all(context: PreflightContext, entries: list[CheckDefinition]) -> dict[str, Finding]:
    """Only slow checks get a thread. The others import libraries, which is not safe from several threads."""
    results: dict[str, Future[_Result]] = {}
    with ThreadPoolExecutor(len(CATALOGUE)) as pool:
        try:
            for entry in entries:
                if entry.slow:
                    results[entry.id] = pool.submit(copy_context().run, _run, entry, context, results)
                else:
                    results[entry.id] = Future()
                    results[entry.id].set_result(_run(entry, context, results))
            findings = {id: future.result().finding for id, future in results.items()}
        finally:
            context.interrupted.set()
    return {id: finding for id, finding in findings.items() if finding}


def _run(
    entry: CheckDefinition, context: PreflightContext, results: Mapping[str, Future[_Result]]
) -> _Result:
    try:
        if not entry.needed(context):
            return _Result(None)
        if skipped := _blocked(entry.after, results):
            return skipped
        if entry.on_gpus and waits_for_gpus(context):
            raise CannotRun(PUT_OFF)
        found = entry.run(context)
        finding = found if isinstance(found, Finding) else worst(found)
    except (CannotRun, CannotEstimate, TyFailed) as reason:
        finding = Finding("skip", str(reason))
    except Exception as error:
        if skipped := _blocked(entry.after + entry.even_if_failed, results):
            return skipped  # it has met that check's fault again
        finding = refused(error) if isinstance(error, Explained) else _crashed(entry, error)
    if finding.status == "fail" and entry.id in context.settings.preflight.waive:
        finding = Finding("warn", f"Failed, and waived by preflight.waive. {finding.message}", finding.fix)
    return _Result(finding, entry.id if finding.status == "fail" else None)


def _crashed(entry: CheckDefinition, error: Exception) -> Finding:
    log.debug("The check %s crashed.", entry.id, exc_info=error)
    fix = f"If that shows nothing wrong with the job, go past it with 'preflight.waive=[{entry.id}]'."
    return Finding("fail", f"The check itself failed: {type(error).__name__}: {error}", fix)


def _blocked(ids: Iterable[str], results: Mapping[str, Future[_Result]]) -> _Result | None:
    """A skip, if one of these earlier checks has failed. It waits for those that are still running."""
    for id in ids:
        if id in results and (blocker := results[id].result().blocker):
            return _Result(Finding("skip", f"It needs `{blocker}`, which failed."), blocker)
    return None


def _unknown_waivers(waived: list[str]) -> Iterator[Finding]:
    ids = [entry.id for entry in CATALOGUE]
    for name in waived:
        if name not in ids:
            close = difflib.get_close_matches(name, ids, n=1)
            fix = f"Did you mean {close[0]}?" if close else f"The ids are {', '.join(ids)}."
            yield Finding("fail", f"preflight.waive has {name!r}, which is not a check's id.", fix)
