"""Every draft of a run folder with its score, and which of them to serve. It only reads."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.eagle3.kinds import kind_reading
from eagle3pipe.drafts.io.given import still_holds
from eagle3pipe.evaluation.speed import StepCosts
from eagle3pipe.pipeline.changes import OF_DRAFT, diff
from eagle3pipe.pipeline.origins import DraftOrigin
from eagle3pipe.pipeline.run_folder import RunFolder, Score
from eagle3pipe.settings.hardware import HardwareSettings
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import cache_folder
from eagle3pipe.system.units import counted

_MOST_IN_TITLE = 3  # overrides
_LONGEST_OVERRIDE = 60  # characters; a longer one is named in a title without its value
_OF_A_START = (
    "recipe",
    "train.finetune",
    "train.init_from",
    "model.public_draft",
)  # a title has these anyway


@dataclass(frozen=True)
class RankedDraft:
    name: str
    folder: Path  # that a server is given
    origin: DraftOrigin
    score: Score | None  # on the latest prompts if it has one, else its newest
    is_ranked: bool  # its score is on the latest prompts, and it can be served
    is_gone: bool  # from the folder where it was measured

    @property
    def path(self) -> str:
        return self.origin.source or str(self.folder)

    @property
    def is_flattered(self) -> bool:
        """Whether its weights were chosen on prompts that it is scored on."""
        return self.score is not None and not self.score.prompts.isdisjoint(self.origin.chosen_on)


class Ranking:
    def __init__(self, record: RunRecord) -> None:
        self.folder = RunFolder(record)
        inputs = record.stages["evaluate"].inputs
        self.baseline: str | None = inputs.get("the baseline")
        self.start: str | None = inputs.get("the start")  # the draft that the last command fine-tuned

    @cached_property
    def latest(self) -> Score | None:
        """The score of the last command that measured. Only those that are comparable to it are ranked."""
        current, scores = self.folder.record.artifact("evaluation"), self.folder.scores
        for score in scores:
            if current and score.evaluation.folder.name == current.name:
                return score
        return scores[-1] if scores else None

    @cached_property
    def drafts(self) -> list[RankedDraft]:
        """The best first.

        The baseline wins a tie, being served already. Next come a fine-tune's start, and then a draft that
        was trained here, since more is known of it than of its exported copy.
        """
        return sorted(
            (self._draft(name, origin) for name, origin in self.folder.origins.items()),
            key=lambda draft: (
                not draft.is_ranked,
                -draft.score.acceptance_length if draft.score else 0,
                draft.name != self.baseline,
                draft.name != self.start,
                bool(draft.origin.source),
            ),
        )

    def _draft(self, name: str, origin: DraftOrigin) -> RankedDraft:
        is_gone = False
        if origin.source is None:
            folder = self.folder.root / "drafts" / name
        elif origin.commit:
            folder = cache_folder(origin.source) / "snapshots" / origin.commit
        else:
            folder = Path(origin.source)
            is_gone = not still_holds(folder, name, origin.config, origin.files)
        scores = [score for score in self.folder.scores if score.draft == name]
        if not (scores and self.latest):
            return RankedDraft(name, folder, origin, None, False, is_gone)
        comparable = [score for score in scores if score.is_comparable(self.latest)]
        was_just_measured = name in (self.latest.draft, self.baseline, self.start)
        is_ranked = bool(comparable) and (was_just_measured or not is_gone)
        return RankedDraft(name, folder, origin, (comparable or scores)[-1], is_ranked, is_gone)

    @property
    def ranked(self) -> list[RankedDraft]:
        return [draft for draft in self.drafts if draft.is_ranked]

    def named(self, name: str) -> RankedDraft:
        """Find a draft by its name or the start of that, or by its path."""
        root = self.folder.root
        paths = Path(name).expanduser().resolve(), (root / name).resolve()
        found = [
            draft
            for draft in self.drafts
            if draft.name.startswith(name) or name == draft.path or draft.folder.resolve() in paths
        ]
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
        """Return what the user typed for it and not for another draft, by setting."""
        if not draft.origin.settings:  # it was only measured here, or how it was trained is not known
            return {}
        own = self.folder.manifest(draft.folder).command
        overrides: dict[str, str] = {}
        for other in self.drafts:
            if other.origin.settings:
                overrides |= diff(self.folder.manifest(other.folder).command, own, OF_DRAFT).new_overrides()
        if dtype := self.differing(draft).get("shards.dtype"):  # that of its shards, whatever was typed
            overrides["shards.dtype"] = f"shards.dtype={dtype}"
        if draft.origin.started_from:
            return overrides
        return {name: text for name, text in overrides.items() if name not in _OF_A_START}

    def overrides(self, draft: RankedDraft) -> str:
        return " ".join(self._overrides(draft).values())

    def title(self, draft: RankedDraft) -> str:
        """Return a name that is short enough for a sentence. `overrides` has the whole list."""
        origin = draft.origin
        name = origin.source or f"draft {draft.name}"
        if draft.name == self.baseline:
            return f"the baseline, {name}"
        details = []
        if origin.started_from:
            how = "fine-tuned" if origin.settings.get("train.finetune") else "started"
            details.append(f"{how} from {origin.started_from}")
        for setting, text in self._overrides(draft).items():
            if setting not in _OF_A_START:
                details.append(text if len(text) <= _LONGEST_OVERRIDE else f"its own {setting}")
        hidden = len(details) - _MOST_IN_TITLE
        more = f" and {hidden} more" if hidden > 0 else ""
        return f"{name} ({', '.join(details[:_MOST_IN_TITLE])}{more})" if details else name

    def marks(self, draft: RankedDraft) -> list[str]:
        marks = ["best"] if draft in self.ranked[:1] else []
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
        """`hardware.step_costs` of the last command that measured."""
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
                "ranked": draft.is_ranked,
                "best": draft in self.ranked[:1],
            }
            for draft in self.drafts
        ]
