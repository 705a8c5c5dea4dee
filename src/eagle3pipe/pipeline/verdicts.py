"""Which draft wins a comparison, and `verdicts.json`: the verdict that stands, after those before it."""

from dataclasses import asdict, dataclass
from datetime import date
from statistics import NormalDist

from eagle3pipe.evaluation.figures import FEWEST_PROMPTS, Figures
from eagle3pipe.pipeline.run_folder import RunFolder, Score
from eagle3pipe.system.files import read_if_whole, write_json

_FILE = "verdicts.json"


@dataclass(frozen=True)
class Contest:
    """What a command measured. Every draft with a comparable score takes part."""

    evaluation: str | None  # the id of its first draft's score
    baseline: str | None = None
    start: str | None = None  # the draft that it trained further
    samples: str | None = None  # the id of the prepared data, if it trained

    @property
    def incumbent(self) -> str | None:
        return self.baseline or self.start


@dataclass(frozen=True)
class Verdict:
    contest: Contest
    date: str
    best: str  # the draft to serve
    rival: str | None  # the one draft that it was compared with
    lengths: dict[str, float]  # the acceptance lengths of both
    lead: Figures | None  # as `Score.lead_over`

    @property
    def is_decisive(self) -> bool:
        return self.lead is not None and is_clear(self.lead)

    def lead_of(self, draft: str) -> Figures | None:
        """Return the lead of one of its two drafts over the other."""
        return self.lead if draft == self.best or self.lead is None else reversed_lead(self.lead)


def reversed_lead(lead: Figures) -> Figures:
    low, high = lead["difference_interval"]
    return lead | {"difference": -lead["difference"], "difference_interval": [-high, -low]}


def is_clear(lead: Figures) -> bool:
    return bool(lead["samples"] >= FEWEST_PROMPTS and lead["difference_interval"][0] > 0)


def first_score(folder: RunFolder, contest: Contest) -> Score | None:
    """Return the score that the others must be comparable to. If it is lost, that is the newest."""
    own = [score for score in folder.scores if score.evaluation.folder.name == contest.evaluation]
    return next(reversed(own or folder.scores), None)


def entrants(folder: RunFolder, contest: Contest) -> dict[str, Score]:
    """Return the scores that take part, by draft, the highest first.

    The baseline wins a tie, being served already. Next come the start, and the drafts that were trained here.
    """
    first = first_score(folder, contest)
    if first is None:
        return {}
    measured = first.draft, contest.baseline, contest.start
    scores = {
        score.draft: score
        for score in sorted(folder.scores, key=lambda score: "served" in score.figures)  # the last counts
        if score.is_comparable(first) and (score.draft in measured or not folder.is_gone(score.draft))
    }

    def rank(name: str) -> tuple[float, bool, bool, bool, str]:
        is_foreign = bool(folder.origins[name].source)
        length = scores[name].acceptance_length
        return -length, name != contest.baseline, name != contest.start, is_foreign, name

    return {name: scores[name] for name in sorted(scores, key=rank)}


def judge(folder: RunFolder, contest: Contest) -> Verdict | None:
    """None if no draft has been measured."""
    first = first_score(folder, contest)
    if first is None:
        return None
    baseline, start = (name and folder.original(name) for name in (contest.baseline, contest.start))
    contest = Contest(first.evaluation.folder.name, baseline, start, contest.samples)
    pair, lead = compare(list(entrants(folder, contest).values()), contest.incumbent, first.chosen_by)
    return Verdict(
        contest,
        date.fromtimestamp(first.evaluation.replayed.stat().st_mtime).isoformat(),
        best=pair[0].draft,
        rival=pair[1].draft if lead else None,
        lengths={score.draft: score.acceptance_length for score in pair},
        lead=lead,
    )


def compare(
    scores: list[Score], incumbent: str | None, chosen_by: str | None
) -> tuple[list[Score], Figures | None]:
    """Return two of the `scores`, which come highest first: the draft to serve, and its rival. And its lead.

    The best of many equal drafts always seems ahead on the prompts that picked it. So the choosing prompts
    `chosen_by` pick the pair, and its order unless the verdict prompts tell the two apart.
    """
    preferred = [score for score in scores if chosen_by and score.chosen_by == chosen_by]
    preferred.sort(key=lambda score: -score.choosing["acceptance_length"])
    defenders = [score for score in scores if score.draft == incumbent]
    places = 2 - len(defenders)
    dropped = [score for score in preferred if score not in defenders][places:]
    challengers = [score for score in scores if score not in defenders + dropped]
    pair = [score for score in scores if score in defenders + challengers[:places]]
    if len(pair) == 1:
        return pair, None
    # The two highest of several are closer than any two, so that test needs no widening.
    comparisons = len(challengers) if defenders else 1
    lead = _widened(pair[0].lead_over(pair[1]), comparisons)
    if not is_clear(lead) and [score for score in preferred if score in pair] == pair[::-1]:
        pair.reverse()
        lead = reversed_lead(lead)
    return pair, lead


def _widened(lead: Figures, comparisons: int) -> Figures:
    """Return it with Bonferroni's interval, for the largest of so many differences."""
    quantile = NormalDist().inv_cdf
    factor = quantile(0.025 / comparisons) / quantile(0.025)
    middle = lead["difference"]
    interval = [middle + (end - middle) * factor for end in lead["difference_interval"]]
    return lead | {"difference_interval": interval}


def last_contest(folder: RunFolder) -> Contest:
    """Return that of the last command that began to measure."""
    inputs = folder.record.stages["evaluate"].inputs
    evaluation, draft, samples = map(folder.record.artifact, ("evaluation", "draft", "samples"))
    has_trained = draft is not None and draft.name == inputs.get("the draft")
    return Contest(
        evaluation.name if evaluation else None,
        inputs.get("the baseline"),
        inputs.get("the start"),
        samples.name if samples and has_trained else None,
    )


def history(folder: RunFolder) -> list[Verdict]:
    """Return the verdicts that have stood, the oldest first. Without the file, that is the last command's."""
    if stored := read_if_whole(folder.root / _FILE):
        return [Verdict(**each | {"contest": Contest(**each["contest"])}) for each in stored["verdicts"]]
    verdict = judge(folder, last_contest(folder))
    return [verdict] if verdict else []


def standing(folder: RunFolder) -> Verdict | None:
    """Return the verdict that stands. If one of its two drafts has been removed, the rest are judged."""
    verdicts = history(folder)
    if not verdicts:  # the first evaluation may have been cut short
        return judge(folder, last_contest(folder))
    last = verdicts[-1]
    is_whole = last.lengths.keys() <= entrants(folder, last.contest).keys()
    return last if is_whole else judge(folder, last.contest)


def store_missing_verdict(folder: RunFolder) -> None:
    """Call this before a command changes run.json."""
    if not read_if_whole(folder.root / _FILE):
        _write(folder, history(folder))


def record_verdict(folder: RunFolder, contest: Contest) -> None:
    """Let its verdict stand, unless it says too little about the draft that is to be served so far."""
    verdict = judge(folder, contest)
    if verdict and _replaces(folder, verdict):
        earlier = [each for each in history(folder) if _occasion(each) != _occasion(verdict)]
        _write(folder, [*earlier, verdict])


def _occasion(verdict: Verdict) -> str | None:
    """The runs of a sweep, and the repeats of a command, leave one verdict."""
    return verdict.contest.samples or verdict.contest.evaluation


def _replaces(folder: RunFolder, verdict: Verdict) -> bool:
    old = standing(folder)
    if old is None or verdict.contest.samples or verdict.best == old.best or folder.is_gone(old.best):
        return True
    winner = folder.origins[old.best]
    wins = [each for each in history(folder) if each.best == old.best]
    was_only_measured = winner.source and not any(each.rival for each in wins)
    if was_only_measured or winner.target != folder.origins[verdict.best].target:
        return True
    is_as_sure = verdict.is_decisive or not any(each.is_decisive for each in wins)
    return old.best in entrants(folder, verdict.contest) and is_as_sure


def _write(folder: RunFolder, verdicts: list[Verdict]) -> None:
    write_json(folder.root / _FILE, {"verdicts": list(map(asdict, verdicts))})
