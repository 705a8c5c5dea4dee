"""All that a run folder holds, as its results describe themselves, whatever the latest settings are."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.eagle3.draft import CONFIG_FILE
from eagle3pipe.drafts.io.given import still_holds
from eagle3pipe.evaluation.figures import Figures, load_replayed, paired
from eagle3pipe.pipeline.artifacts import draft_folder_of
from eagle3pipe.pipeline.origins import DraftOrigin, origin_of_trained, read_origin, write_origin
from eagle3pipe.store import migrate
from eagle3pipe.store.answers import Answers, answers_path, are_generated
from eagle3pipe.store.checkpoints import Cursor, newest_checkpoint
from eagle3pipe.store.evaluations import StoredEvaluation
from eagle3pipe.store.manifest import Manifest, read_manifest, result_name, write_manifest
from eagle3pipe.store.metrics import latest_rate
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.rounds import count_published, read_round
from eagle3pipe.store.shards import Shard, ShardStore, read_about
from eagle3pipe.system.errors import Damaged, Refusal
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.system.hub import cache_folder

KINDS = ("answers", "shards", "checkpoints", "drafts", "samples", "target", "evaluations")


@dataclass(frozen=True)
class StoredTraining:
    folder: Path
    inputs: dict[str, Any]  # of its id; empty if started.json is lost
    cursor: Cursor

    @staticmethod
    def read(folder: Path) -> "StoredTraining":
        started = read_if_whole(folder / "started.json") or {}
        checkpoint = newest_checkpoint(folder)
        return StoredTraining(
            folder, started.get("inputs", {}), checkpoint.cursor if checkpoint else Cursor()
        )

    @property
    def seconds(self) -> float:
        """The time that its steps have taken so far. 0 if unknown."""
        rate = latest_rate(self.folder)
        return self.cursor.tokens / rate if rate else 0

    def has_used_any(self, sample_ids: list[str]) -> bool:
        job = read_if_whole(self.folder / "job.json") or {}
        if set(sample_ids) & set(job.get("validation_ids", [])):
            return True
        for index in reversed(range(count_published(self.folder))):
            with suppress(Damaged):
                round_ = read_round(self.folder, index)
                if round_ and round_.samples.among(sample_ids).any():
                    return True
        return False


@dataclass(frozen=True)
class StoredShards:
    folder: Path

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Those of its id. Empty if store.json is lost."""
        return dict((read_about(self.folder) or {}).get("inputs", {}))

    @property
    def answers(self) -> Path | None:
        """None where they are the data's own."""
        return answers_path(self.folder.parents[1], self.inputs) if are_generated(self.inputs) else None

    @cached_property
    def some_shards(self) -> list[Shard]:
        return ShardStore.open(self.folder).some_shards() if self.inputs else []

    @cached_property
    def samples(self) -> int:
        """How many it has ever held, estimated from a few of its records."""
        if not self.some_shards:
            return 0
        per_shard = sum(len(set(shard.sample_ids)) for shard in self.some_shards) / len(self.some_shards)
        return round(per_shard * len(ShardStore.open(self.folder).listing()))


def count_answers(path: Path | None) -> int:
    with suppress(Damaged):
        return Answers(path).count() if path else 0
    return 0


@dataclass(frozen=True)
class Score:
    """The figures of one draft on the answers to one set of verdict prompts."""

    evaluation: StoredEvaluation
    about: dict[str, Any]  # the `draft`'s name, and ids of the `states` and the `answers`
    figures: Figures

    @property
    def draft(self) -> str:
        return str(self.about["draft"])

    @property
    def acceptance_length(self) -> float:
        return float(self.figures["acceptance_length"])

    @property
    def prompts(self) -> set[str]:
        """Their sample ids. Empty without the figures for each prompt."""
        return {answer.sample_id for answer in load_replayed(self.evaluation.depths) or []}

    @cached_property
    def choosing(self) -> dict[str, Any]:
        """Its `acceptance_length` on the choosing prompts, and the id of their `answers`. May be empty."""
        return read_if_whole(self.evaluation.choosing) or {}

    @property
    def chosen_by(self) -> str | None:
        return self.choosing.get("answers")

    def is_comparable(self, other: "Score") -> bool:
        """Whether both are on the same answers, with as many draft tokens."""
        same = any(self.about[key] and self.about[key] == other.about[key] for key in ("answers", "states"))
        return same and self.figures["draft_tokens"] == other.figures["draft_tokens"]

    def lead_over(self, other: "Score") -> Figures:
        """Return the difference, prompt by prompt. Without those figures, only the intervals are compared."""
        ours, theirs = load_replayed(self.evaluation.depths), load_replayed(other.evaluation.depths)
        if ours and theirs:
            return paired(ours, theirs, self.figures["draft_tokens"])
        low, high = self.figures["confidence_interval"]
        their_low, their_high = other.figures["confidence_interval"]
        return {
            "difference": self.acceptance_length - other.acceptance_length,
            "difference_interval": [low - their_high, high - their_low],
            "samples": self.figures["samples"],
        }


class RunFolder:
    """Only `store_missing_records` writes. Until then, such records are worked out in memory."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.root = record.folder.absolute()

    def results(self, kind: str) -> list[Path]:
        """Return those of one kind, without temporary files and whatever the user has put there."""
        found = sorted((self.root / kind).glob("[0-9a-f]" * 16 + "*"))
        if kind == "checkpoints":  # extraction publishes the first round of a training that may never begin
            found = [path for path in found if any(path.glob("*.json")) or newest_checkpoint(path)]
        return [path for path in found if path.suffix in ("", ".sqlite", ".npz")]

    def all_results(self) -> list[Path]:
        return [result for kind in KINDS for result in self.results(kind)]

    def unused(self) -> list[Path]:
        """Return the results that the latest settings do not use."""
        current = self.record.current
        return [result for result in self.all_results() if result_name(result) not in current]

    def manifest(self, result: Path) -> Manifest:
        return read_manifest(result) or migrate.unrecorded_manifest(result, self.record)

    def store_missing_records(self) -> None:
        """Call this before changing the folder, since they are worked out from files that will change."""
        migrate.drop_noted_settings(self.record)
        for result in self.all_results():
            if read_manifest(result) is None:
                write_manifest(result, migrate.unrecorded_manifest(result, self.record))
        for name, origin in self.origins.items():
            if origin.target:
                write_origin(self.root, name, origin)
        for score in self.scores:
            if not read_if_whole(score.evaluation.about):
                write_json(score.evaluation.about, score.about)

    @cached_property
    def stores(self) -> list[StoredShards]:
        return [StoredShards(folder) for folder in self.results("shards")]

    @cached_property
    def trainings(self) -> list[StoredTraining]:
        return [StoredTraining.read(folder) for folder in self.results("checkpoints")]

    def training_of(self, draft: Path) -> StoredTraining | None:
        return next((each for each in self.trainings if draft_folder_of(each.folder) == draft), None)

    def trainings_on(self, store: Path) -> list[StoredTraining]:
        return [each for each in self.trainings if result_name(store) in self.manifest(each.folder).parents]

    def was_trained_on(self, store: StoredShards) -> bool:
        """Whether a finished training used its newest shard. A store may grow after a small trial run."""
        finished = [training for training in self.trainings_on(store.folder) if training.cursor.finished]
        if not store.some_shards:
            return bool(finished)
        return any(training.has_used_any(store.some_shards[-1].sample_ids) for training in finished)

    @cached_property
    def origins(self) -> dict[str, DraftOrigin]:
        """As `all_origins`, with one name for one set of weights."""
        return {name: origin for name, origin in self.all_origins.items() if self.original(name) == name}

    def original(self, draft: str) -> str:
        """Return the name of the draft that this one is a copy of, while that is there. Or else its own."""
        name = self.all_origins[draft].copy_of if draft in self.all_origins else None
        return name if name in self.all_origins and not self.is_gone(name) else draft

    @cached_property
    def all_origins(self) -> dict[str, DraftOrigin]:
        """Every draft by its name: first those that were only measured here, then those that were trained."""
        paths = sorted(self.root.glob("origins/*.json"))
        recorded = {path.stem: read_origin(self.root, path.stem) for path in paths}
        origins = {name: origin for name, origin in recorded.items() if origin and origin.source}
        for draft in self.results("drafts"):
            if origin := recorded.get(draft.name) or self._unrecorded_origin(draft):
                origins[draft.name] = origin
        return origins

    def folder_of(self, draft: str) -> Path:
        """Return the folder that a server is given."""
        origin = self.all_origins[draft]
        if origin.source is None:
            return self.root / "drafts" / draft
        if origin.commit:
            return cache_folder(origin.source) / "snapshots" / origin.commit
        return Path(origin.source)

    def is_gone(self, draft: str) -> bool:
        """Whether a draft from elsewhere has left the local folder where it was measured."""
        origin = self.all_origins[draft]
        is_local = origin.source is not None and origin.commit is None
        return is_local and not still_holds(self.folder_of(draft), draft, origin.config, origin.files)

    def _unrecorded_origin(self, draft: Path) -> DraftOrigin | None:
        try:
            config = json.loads((draft / CONFIG_FILE).read_bytes())
        except (OSError, ValueError):  # the export stage will make it again
            return None
        if training := self.training_of(draft):
            with suppress(OSError, Refusal):  # its job.json is lost, or its target has been cleaned away
                return origin_of_trained(training.folder, config)
        return DraftOrigin(config)

    @cached_property
    def scores(self) -> list[Score]:
        """The oldest first."""
        scores = []
        for folder in self.results("evaluations"):
            evaluation = StoredEvaluation(folder)
            about = read_if_whole(evaluation.about)
            about = about or migrate.unrecorded_about(folder, list(self.origins), self.record)
            figures = evaluation.figures()
            if about and figures and about["draft"] in self.all_origins:
                scores.append(Score(evaluation, about | {"draft": self.original(about["draft"])}, figures))
        return sorted(scores, key=lambda score: score.evaluation.replayed.stat().st_mtime)
