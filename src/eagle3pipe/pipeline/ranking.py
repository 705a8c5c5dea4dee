"""Every draft of a run folder with its score, and which of them to serve. It only reads."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.given import still_holds
from eagle3pipe.drafts.kinds import kind_reading
from eagle3pipe.drafts.stored import CONFIG_FILE
from eagle3pipe.evaluation.figures import Figures, load_replayed, paired
from eagle3pipe.evaluation.speed import StepCosts
from eagle3pipe.pipeline.changes import FINETUNE, INIT_FROM, as_override, changed_by_user
from eagle3pipe.pipeline.inventory import Inventory
from eagle3pipe.pipeline.origins import DraftOrigin, chosen_settings, origin_of_trained, read_origin
from eagle3pipe.settings.hardware import HardwareSettings
from eagle3pipe.store.evaluations import StoredEvaluation, evaluation_id_inputs
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_if_whole
from eagle3pipe.system.hub import cache_folder
from eagle3pipe.system.units import counted

_NAMED_DIFFERENCES = 3  # in the title of a draft
_LONGEST_OVERRIDE = 60  # characters; a longer one is named there without its value


@dataclass(frozen=True)
class Score:
    evaluation: StoredEvaluation
    about: dict[str, Any]
    figures: Figures

    @property
    def length(self) -> float:
        return float(self.figures["acceptance_length"])

    @property
    def time(self) -> float:
        return self.evaluation.replayed.stat().st_mtime

    @property
    def prompts(self) -> set[str]:
        """By sample id. Empty for a score of the first release."""
        return {each.sample_id for each in load_replayed(self.evaluation.depths) or []}

    def is_like(self, other: "Score") -> bool:
        """The same answers and draft tokens. The first release knew answers only by their states."""
        same = any(self.about[key] and self.about[key] == other.about[key] for key in ("answers", "states"))
        return same and self.figures["draft_tokens"] == other.figures["draft_tokens"]


def lead_of(ours: Score, theirs: Score) -> Figures:
    """By how much ours is ahead, prompt by prompt. The first release kept only intervals to compare."""
    first, second = load_replayed(ours.evaluation.depths), load_replayed(theirs.evaluation.depths)
    if first and second:
        return paired(first, second, ours.figures["draft_tokens"])
    (low, high), (their_low, their_high) = (each.figures["confidence_interval"] for each in (ours, theirs))
    interval = [low - their_high, high - their_low]
    return {
        "difference": ours.length - theirs.length,
        "difference_interval": interval,
        "samples": ours.figures["samples"],
    }


@dataclass(frozen=True)
class RankedDraft:
    name: str
    folder: Path  # that a server is given
    origin: DraftOrigin
    score: Score | None  # on the latest prompts if it has one, else its newest
    ranked: bool  # its score is on the latest prompts, and it can be served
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
        self._record, self._root, self._stock = record, record.folder.absolute(), Inventory(record)

    @cached_property
    def origins(self) -> dict[str, DraftOrigin]:
        found = {
            path.stem: read_origin(self._root, path.stem)
            for path in sorted(self._root.glob("origins/*.json"))
        }
        origins = {name: each for name, each in found.items() if each and each.source}
        for folder in self._stock.of("drafts"):
            if origin := found.get(folder.name) or self._unrecorded(folder):
                origins[folder.name] = origin
        return origins

    def _unrecorded(self, draft: Path) -> DraftOrigin | None:
        """A draft of the first release has no record of its own."""
        with suppress(OSError, ValueError):  # the export stage will make it again
            config = json.loads((draft / CONFIG_FILE).read_bytes())
            for training in self._stock.trainings:
                if training.draft == draft and training.job:
                    with suppress(OSError, Refusal):  # its target has been cleaned away
                        return origin_of_trained(training, config)
            return DraftOrigin(config)
        return None

    @cached_property
    def scores(self) -> list[Score]:
        """The oldest first. The first release's say nothing of themselves, so their ids are worked out."""
        latest, guessed = self._record.stages["evaluate"].inputs, {}
        for name in self.origins if latest else []:
            states = latest["the evaluation prompts"]
            inputs = evaluation_id_inputs(name, states, latest["evaluate.draft_tokens"])
            guessed[StoredEvaluation.of(self._record.folder, inputs)] = {
                "draft": name,
                "states": states,
                "answers": None,
            }
        scores = []
        for each in map(StoredEvaluation, self._stock.of("evaluations")):
            about = read_if_whole(each.about) or guessed.get(each)
            if about and about["draft"] in self.origins and (figures := each.figures()):
                scores.append(Score(each, about, figures))
        return sorted(scores, key=lambda each: each.time)

    @cached_property
    def latest(self) -> Score | None:
        """Of the last command that measured. Only scores like this one are ranked."""
        current = self._record.artifact("evaluation")
        return next((each for each in self.scores if each.evaluation.folder == current), None) or next(
            reversed(self.scores), None
        )

    @cached_property
    def contenders(self) -> list[RankedDraft]:
        """The best first.

        The baseline wins a tie, being served already. Next come a fine-tune's start, and then a draft that
        was trained here, since more is known of it than of its exported copy.
        """
        found, just_measured = [], (self.latest and self.latest.about["draft"], self.baseline, self.start)
        for name, origin in self.origins.items():
            own = [each for each in self.scores if each.about["draft"] == name]
            alike = [each for each in own if self.latest and each.is_like(self.latest)]
            score = next(reversed(alike or own), None)
            folder, local = self._folder_of(name, origin), bool(origin.source and not origin.commit)
            gone = local and not still_holds(folder, name, origin.config, origin.files)
            ranked = bool(alike) and (name in just_measured or not gone)
            found.append(RankedDraft(name, folder, origin, score, ranked, gone))
        return sorted(
            found,
            key=lambda each: (
                not each.ranked,
                -each.score.length if each.score else 0,
                each.name != self.baseline,
                each.name != self.start,
                bool(each.origin.source),
            ),
        )

    def _folder_of(self, name: str, origin: DraftOrigin) -> Path:
        if origin.source and origin.commit:
            return cache_folder(origin.source) / "snapshots" / origin.commit
        return Path(origin.source) if origin.source else self._root / "drafts" / name

    @property
    def baseline(self) -> str | None:
        return self._record.stages["evaluate"].inputs.get("the baseline")

    @property
    def start(self) -> str | None:
        """The draft that the last command fine-tuned."""
        return self._record.stages["evaluate"].inputs.get("the start")

    @property
    def ranked(self) -> list[RankedDraft]:
        return [each for each in self.contenders if each.ranked]

    def named(self, name: str) -> RankedDraft:
        """By its name or the start of that, or by its path."""
        found = [
            each
            for each in self.contenders
            if each.name.startswith(name)
            or name == each.path
            or each.folder.resolve() in (Path(name).expanduser().resolve(), (self._root / name).resolve())
        ]
        found = [each for each in found if not each.is_gone] or found  # a folder may have held several
        if len(found) != 1:
            known = ", ".join(each.name for each in found or self.contenders)
            what = f"{len(found)} drafts" if found else "no draft"
            raise Refusal(f"{name!r} names {what} of {self._root}.", f"Give one of {known}." if known else "")
        return found[0]

    def differing(self, contender: RankedDraft) -> dict[str, Any]:
        """Its settings that are not the same for all drafts that were trained here."""
        trained = [each.settings for each in self.origins.values()]
        return {
            name: value
            for name, value in contender.origin.settings.items()
            if any(other.get(name, value) != value for other in trained)
        }

    def _choices(self, contender: RankedDraft) -> dict[str, Any]:
        """What the user set differently for it than for another draft. Derived values are left out."""
        own = chosen_settings(contender.origin, self._root)
        changes = [
            changed_by_user(chosen_settings(other, self._root), own, own) for other in self.origins.values()
        ]
        found = {name: value for each in changes for name, (_, value) in each.items()}
        return {name: value for name, value in found.items() if value or name not in (FINETUNE, INIT_FROM)}

    def overrides(self, contender: RankedDraft) -> str:
        return " ".join(as_override(*each) for each in self._choices(contender).items())

    def title(self, contender: RankedDraft) -> str:
        """Short enough for a sentence. `overrides` has the whole list."""
        origin = contender.origin
        name = origin.source or f"draft {contender.name}"
        if contender.name == self.baseline:
            return f"the baseline, {name}"
        choices = [
            text if len(text := as_override(setting, value)) <= _LONGEST_OVERRIDE else f"its own {setting}"
            for setting, value in self._choices(contender).items()
            if setting not in (FINETUNE, INIT_FROM)
        ]
        if origin.started_from:
            how = "fine-tuned" if origin.settings.get(FINETUNE) else "started"
            choices.insert(0, f"{how} from {origin.started_from}")
        more = f" and {hidden} more" if (hidden := len(choices) - _NAMED_DIFFERENCES) > 0 else ""
        return f"{name} ({', '.join(choices[:_NAMED_DIFFERENCES])}{more})" if choices else name

    def marks(self, contender: RankedDraft) -> list[str]:
        marks = {
            "best": contender in self.ranked[:1],
            "baseline": contender.name == self.baseline,
            "its folder is gone or has changed": contender.is_gone,
        }
        unranked = [] if contender.ranked or contender.is_gone else [self._why_unranked(contender.score)]
        return [mark for mark, holds in marks.items() if holds] + unranked

    def _why_unranked(self, score: Score | None) -> str:
        if score is None or self.latest is None:
            return "not measured"
        if (count := score.figures["draft_tokens"]) != self.latest.figures["draft_tokens"]:
            return f"not ranked: measured with {counted(count, 'draft token')}"
        ours, theirs = score.prompts, self.latest.prompts
        if not (ours and theirs):
            return "not ranked: measured on other prompts or answers"
        if ours != theirs:
            return "not ranked: measured on other prompts"
        return "not ranked: the same prompts, answered with other settings"

    @cached_property
    def step_costs(self) -> StepCosts | None:
        """`hardware.step_costs` of the folder's last command."""
        hardware = (read_if_whole(self._root / "settings.json") or {}).get("hardware", {})
        return HardwareSettings(step_costs=hardware.get("step_costs")).step_costs

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "name": each.name,
                "path": each.path,
                "kind": kind_reading(each.origin.config).shape_type.kind,
                "acceptance_length": each.score and each.score.length,
                "confidence_interval": each.score and each.score.figures["confidence_interval"],
                "settings": self.differing(each),
                "started_from": each.origin.started_from,
                "ranked": each.ranked,
                "best": each in self.ranked[:1],
            }
            for each in self.contenders
        ]
