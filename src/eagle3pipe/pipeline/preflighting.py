"""What the pipeline tells preflight about a run, and how preflight's failures end that run."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.evaluating import drafts_to_read
from eagle3pipe.pipeline.forecast import forecast
from eagle3pipe.preflight.case import Demand, Forecast, PreflightContext, Prepared
from eagle3pipe.preflight.check import Check
from eagle3pipe.stage_names import StageName
from eagle3pipe.store.lost_answers import recover_answers
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal


def case_of(at: Artifacts, remaining: Collection[StageName]) -> PreflightContext:
    """For preflight, which knows neither where the artifacts lie nor how rounds are scheduled."""

    def foresee_rounds(budget: int, demand: Demand) -> Forecast | None:
        return forecast(replace(at.rules, budget=budget), demand)

    return PreflightContext(
        at.settings,
        frozenset(remaining) - {"preflight"},
        partial(_prepared, at),
        foresee_rounds,
        at.trains,
        lambda: at.given,
        partial(drafts_to_read, at),
        at.under_the_old_limit,
    )


def mend_for_the_plan(at: Artifacts) -> None:
    """The plan counts stored shards and answers, so check them now rather than in the extract stage."""
    if prepared := _prepared(at):
        for split in filter(None, [prepared.training, *prepared.evaluations]):
            split.check_shards()
            recover_answers(split)


def _prepared(at: Artifacts) -> Prepared | None:
    if not (at.root / "samples").exists():
        return None
    if not at.trains:
        return Prepared(None, at.evaluations, None) if at.is_prepared else None
    if not SampleSet.exists(at.samples_folder):
        return None
    return Prepared(at.training, at.evaluations if at.is_prepared else [], at.training_folder)


def require_passed(checks: Sequence[Check], state: str = "Nothing was loaded.") -> None:
    """The refusal repeats each failed check, since Prefect's UI and a notification show it alone."""
    if failed := [check for check in checks if check.status == "fail"]:
        advice = "If you know a check to be wrong, go past it with 'preflight.waive=[ITS_ID]'."
        paragraphs = [
            f"{check.id}: {check.message}" + f"\nFix: {check.fix}" * bool(check.fix) for check in failed
        ]
        raise Refusal(
            "\n\n".join(
                [f"Preflight failed: {', '.join(check.id for check in failed)}. {state}", *paragraphs]
            ),
            advice,
        )
