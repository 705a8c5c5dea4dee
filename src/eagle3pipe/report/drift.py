"""The old draft beside the new one: for each refresh, and for each week of one run's prompts."""

from dataclasses import dataclass
from datetime import date, timedelta

from eagle3pipe.evaluation.figures import Figures, Replayed, acceptance_length, load_replayed, paired
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.pipeline.verdicts import Verdict, history, is_clear, reversed_lead
from eagle3pipe.report.ranking import Ranking


@dataclass(frozen=True)
class Comparison:
    labels: tuple[str, str]
    new: float  # acceptance length
    old: float | None = None
    lead: Figures | None = None  # of the new draft

    @property
    def winner(self) -> str:
        if self.lead is None:
            return ""
        if is_clear(self.lead):
            return "new"
        return "old" if is_clear(reversed_lead(self.lead)) else "cannot tell"


def _new_and_old(verdict: Verdict) -> tuple[str, str | None]:
    incumbent = verdict.contest.incumbent
    if verdict.rival is None or incumbent not in verdict.lengths:
        return verdict.best, None
    return (verdict.rival if verdict.best == incumbent else verdict.best), incumbent


def refreshes(folder: RunFolder) -> list[Comparison]:
    rows = []
    for verdict in history(folder):
        if verdict.contest.samples is None:
            continue
        new, old = _new_and_old(verdict)
        labels = verdict.date, folder.origins[new].data if new in folder.origins else ""
        if old is None:
            rows.append(Comparison(labels, verdict.lengths[new]))
        else:
            rows.append(Comparison(labels, verdict.lengths[new], verdict.lengths[old], verdict.lead_of(new)))
    return rows


def weeks(ranking: Ranking, days: dict[str, str]) -> list[Comparison]:
    """`days` has the day of each prompt whose request has a time."""
    if ranking.verdict is None or ranking.latest is None:
        return []
    draft_tokens = ranking.latest.figures["draft_tokens"]
    new, old = (_by_week(ranking, name, days) for name in _new_and_old(ranking.verdict))
    rows = []
    for monday, answers in sorted(new.items()):
        labels = monday.isoformat(), f"{len({each.sample_id for each in answers}):,}"
        length = acceptance_length(answers, draft_tokens)
        if monday in old:
            lead = paired(answers, old[monday], draft_tokens)
            rows.append(Comparison(labels, length, acceptance_length(old[monday], draft_tokens), lead))
        else:
            rows.append(Comparison(labels, length))
    return rows


def _by_week(ranking: Ranking, draft: str | None, days: dict[str, str]) -> dict[date, list[Replayed]]:
    score = ranking.named(draft).score if draft else None
    answers = load_replayed(score.evaluation.depths) if score else None
    by_monday: dict[date, list[Replayed]] = {}
    for answer in answers or []:
        if answer.sample_id in days and answer.before_loop > 1:  # else nothing was drafted
            day = date.fromisoformat(days[answer.sample_id])
            by_monday.setdefault(day - timedelta(day.weekday()), []).append(answer)
    return by_monday
