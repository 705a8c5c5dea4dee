"""Runs the checks that the remaining stages need, and stores the report."""

from collections.abc import Collection
from dataclasses import asdict

from eagle3pipe.errors import Refusal
from eagle3pipe.files import write_json
from eagle3pipe.preflight import model
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import Check, Finding, refused
from eagle3pipe.settings import Settings, StageName


def run_preflight(settings: Settings, remaining: Collection[StageName]) -> list[Check]:
    case = Case(settings, frozenset(remaining) - {"preflight"})
    if not case.remaining:
        return []
    checks: list[Check] = []
    for name, function in (
        ("model", model.check_model),
        ("tensors", model.check_tensors),
        ("layers", model.check_layers),
    ):
        try:
            unresolved = checks and checks[0].status == "fail"
            finding = Finding("skip", "It needs `model`, which failed.") if unresolved else function(case)
        except Refusal as error:
            finding = refused(error)
        checks.append(Check(name, **asdict(finding)))
    write_json(settings.run_dir / "preflight.json", {"checks": [asdict(check) for check in checks]})
    return checks
