"""Every draft of a run folder with its score, and which of them to serve. It only reads."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.eagle3.kinds import kind_reading
from eagle3pipe.evaluation.figures import Figures
from eagle3pipe.evaluation.speed import StepCosts
from eagle3pipe.pipeline.changes import OF_DRAFT, as_typed, diff
from eagle3pipe.pipeline.origins import DraftOrigin
from eagle3pipe.pipeline.run_folder import RunFolder, Score
from eagle3pipe.pipeline.verdicts import Contest, Verdict, entrants, first_score, standing
from eagle3pipe.settings.hardware import HardwareSettings
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted, short_list

_MOST_IN_TITLE = 3  # overrides
_LONGEST_OVERRIDE = 60  # characters; a longer one is named in a title without its value
# A title has these anyway.
_OF_A_START = ("recipe", "train.finetune", "train.init_from", "model.public_draft")


@dataclass(frozen=True)
class RankedDraft:
    name: str
    folder: Path  # that a server is given
    origin: DraftOrigin
    score: Score | None  # on the verdict's prompts if it has one, else its newest
    is_ranked: bool  # its score is on the verdict's prompts, and it can be served
    is_gone: bool  # from the folder where it was measured

    @property
    def path(self) -> str:
        return self.origin.source or str(self.folder)

    @property
    def date(self) -> str | None:
        """When it was trained here. Earlier releases did not record that, and its folder's time stands in."""
        if self.origin.source:
            return None
        return self.origin.date or date.fromtimestamp(self.folder.stat().st_mtime).isoformat()

    @property
    def is_flattered(self) -> bool:
        """Whether its weights were chosen on prompts that it is scored on."""
        return self.score is not None and not self.score.prompts.isdisjoint(self.origin.chosen_on)


class Ranking:
    """The drafts by one verdict: the standing one, unless another is given."""

    def __init__(self, record: RunRecord, verdict: Verdict | None = None) -> None:
        self.folder = RunFolder(record)
        self.verdict = verdict or standing(self.folder)
        contest = self.verdict.contest if self.verdict else Contest(None)
        self.baseline = contest.baseline
        self.start = contest.start
        self.latest = first_score(self.folder, contest)  # only scores that are comparable to it are ranked
        self._entrants = entrants(self.folder, contest)

    @cached_property
    def drafts(self) -> list[RankedDraft]:
        """The one to serve, then the others that are ranked, then the rest; each by falling score."""
        rest = [self._draft(name) for name in self.folder.origins if name not in self._entrants]
        rest.sort(key=lambda draft: -draft.score.acceptance_length if draft.score else 0)
        best = self.verdict.best if self.verdict else None
        ranked = sorted(self._entrants, key=lambda name: name != best)
        return [*map(self._draft, ranked), *rest]

    def _draft(self, name: str) -> RankedDraft:
        folder = self.folder
        newest = next((score for score in reversed(folder.scores) if score.draft == name), None)
        score = self._entrants.get(name, newest)
        is_ranked = name in self._entrants
        return RankedDraft(
            name, folder.folder_of(name), folder.origins[name], score, is_ranked, folder.is_gone(name)
        )

    @property
    def ranked(self) -> list[RankedDraft]:
        return [draft for draft in self.drafts if draft.is_ranked]

    def lead(self, draft: RankedDraft, other: RankedDraft) -> Figures | None:
        """Return by how much one is ahead of the other, if both are ranked."""
        if draft.name == other.name or not (draft.is_ranked and other.is_ranked):
            return None
        if self.verdict and self.verdict.lengths.keys() == {draft.name, other.name}:
            return self.verdict.lead_of(draft.name)
        return self._entrants[draft.name].lead_over(self._entrants[other.name])

    def named(self, name: str) -> RankedDraft:
        """Find a draft by its name or the start of that, or by its path."""
        folder, root = self.folder, self.folder.root
        paths = Path(name).expanduser().resolve(), (root / name).resolve()
        names = {
            folder.original(each)
            for each, origin in folder.all_origins.items()
            if each.startswith(name) or name == origin.source or folder.folder_of(each).resolve() in paths
        }
        found = [draft for draft in self.drafts if draft.name in names]
        found = [draft for draft in found if not draft.is_gone] or found  # a folder may have held several
        if len(found) != 1:
            known = ", ".join(draft.name for draft in found or self.drafts)
            what = f"{len(found)} drafts" if found else "no draft"
            raise Refusal(f"{name!r} names {what} of {root}.", f"Give one of {known}." if known else "")
        return found[0]

    def differing(self, draft: RankedDraft) -> dict[str, Any]:
        """Return the values that took effect for it and are not the same for all that were trained here."""
        return {
            name: value
            for name, value in draft.origin.settings.items()
            if any(other.origin.settings.get(name, value) != value for other in self.drafts)
        }

    def _overrides(self, draft: RankedDraft) -> dict[str, str]:
        """Return what the user chose for it and not for another draft, by setting, as it took effect."""
        if not draft.origin.settings:  # it was only measured here, or how it was trained is not known
            return {}
        own = self.folder.manifest(draft.folder).command
        overrides: dict[str, str] = {}
        for other in self.drafts:
            if other.origin.settings:
                overrides |= diff(self.folder.manifest(other.folder).command, own, OF_DRAFT).new_overrides()
        for name, value in draft.origin.settings.items():
            if name in overrides or (name == "shards.dtype" and name in self.differing(draft)):
                overrides[name] = f"{name}={as_typed(value)}"
        overrides = {name: text for name, text in overrides.items() if not text.endswith("=null")}
        if draft.origin.started_from:
            return overrides
        return {name: text for name, text in overrides.items() if name not in _OF_A_START}

    def overrides(self, draft: RankedDraft) -> str:
        return " ".join(self._overrides(draft).values())

    def title(self, draft: RankedDraft) -> str:
        """Return a name that is short enough for a sentence. `overrides` has the whole list."""
        origin = draft.origin
        name = origin.source or f"draft {draft.name} of {draft.date}"
        if draft.name == self.baseline:
            return f"the baseline, {name}"
        details = []
        if origin.started_from:
            how = "fine-tuned" if origin.settings.get("train.finetune") else "started"
            details.append(f"{how} from {origin.started_from}")
        for setting, text in self._overrides(draft).items():
            if setting not in _OF_A_START:
                details.append(text if len(text) <= _LONGEST_OVERRIDE else f"its own {setting}")
        return f"{name} ({short_list(details, _MOST_IN_TITLE)})" if details else name

    def marks(self, draft: RankedDraft, best: RankedDraft | None = None) -> list[str]:
        """`best` is the standing winner, if this ranking may have another."""
        is_best = draft.name == best.name if best else draft in self.ranked[:1]
        marks = ["best"] if is_best else []
        if draft.name == self.baseline:
            marks.append("baseline")
        if draft.is_gone:
            marks.append("its folder is gone or has changed")
        elif not draft.is_ranked:
            marks.append(self._why_unranked(draft.score))
        return marks

    def _why_unranked(self, score: Score | None) -> str:
        if score is None or self.latest is None:
            return "not measured"
        draft_tokens = score.figures["draft_tokens"]
        if draft_tokens != self.latest.figures["draft_tokens"]:
            return f"not ranked: measured with {counted(draft_tokens, 'draft token')}"
        if not (score.prompts and self.latest.prompts):
            return "not ranked: measured on other prompts or answers"
        if score.prompts != self.latest.prompts:
            return "not ranked: measured on other prompts"
        return "not ranked: the same prompts, answered with other settings"

    @cached_property
    def step_costs(self) -> StepCosts | None:
        """`hardware.step_costs` of the command that gave the verdict."""
        if self.latest is None:
            return None
        settings = self.folder.manifest(self.latest.evaluation.folder).command.settings
        return HardwareSettings(step_costs=settings.get("hardware", {}).get("step_costs")).step_costs

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "name": draft.name,
                "path": draft.path,
                "kind": kind_reading(draft.origin.config).kind,
                "acceptance_length": draft.score and draft.score.acceptance_length,
                "confidence_interval": draft.score and draft.score.figures["confidence_interval"],
                "settings": self.differing(draft),
                "started_from": draft.origin.started_from,
                "date": draft.date,
                "requests": draft.origin.requests,
                "days": draft.origin.days,
                "ranked": draft.is_ranked,
                "best": draft in self.ranked[:1],
            }
            for draft in self.drafts
        ]
