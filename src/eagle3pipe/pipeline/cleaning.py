"""What `clean` may remove. It goes by what depends on what, since the last command may have been a slip."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eagle3pipe.pipeline.changes import as_override
from eagle3pipe.pipeline.inventory import Inventory, StoredStates, StoredTraining, count_answers
from eagle3pipe.pipeline.ranking import Ranking
from eagle3pipe.store.lost_answers import loss_mark
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.turns import turns_path
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import PARTIAL, discard, has_content, read_if_whole, remove
from eagle3pipe.system.units import counted, show_duration

# Folders that do not describe themselves: the role of the one in use, its stage, and what it holds.
_PLAIN = {
    "samples": ("samples", "prepare", "prepared samples"),
    "target": ("target", "fetch", "a model's tokenizer, embedding and head"),
}


@dataclass
class Artifact:
    path: Path
    what: str
    cost: str  # of making it again
    kept: str = ""  # why it is kept, unless the user names it
    in_use: bool = False  # by the latest settings
    needs: list[Path] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def is_superseded(self) -> bool:
        return not (self.in_use or self.kept)

    def remove(self) -> None:
        (remove if self.path.suffix == PARTIAL else discard)(self.path)
        if self.path.parent.name == "shards":
            discard(self.path.parents[1] / "index" / f"{self.path.name}.npz")
        if self.path.parent.name == "answers":
            loss_mark(self.path).unlink(missing_ok=True)
            turns_path(self.path).unlink(missing_ok=True)


def holdings(record: RunRecord) -> list[Artifact]:
    """Every artifact, with what keeps it."""
    stock = Inventory(record)
    found = {each.path: each for each in _survey(stock)}
    current = [record.folder / path for stage in record.stages.values() for path in stage.artifacts.values()]
    for each in filter(None, map(found.get, current)):
        each.in_use = True
    roots = [each for each in found.values() if not each.is_superseded]
    while roots:
        holder = roots.pop()
        for each in filter(None, map(found.get, holder.needs)):
            if not each.kept:
                each.kept = f"{holder.name} needs it"
                roots.append(each)
    return list(found.values())


def superseded(record: RunRecord) -> list[Artifact]:
    return [each for each in holdings(record) if each.is_superseded]


def note_removal(record: RunRecord, removed: list[Artifact]) -> None:
    """So that `status` and the `draft` link tell of nothing that is gone."""
    names, stages = {each.name for each in removed}, record.stages
    for name, stage in stages.items():
        if names & set(stage.artifacts.values()) and (name != "extract" or stages["train"].status != "done"):
            stage.status = "pending"
    if not (record.folder / "draft").exists():
        (record.folder / "draft").unlink(missing_ok=True)
    with suppress(OSError):  # the disk may still be full
        record.save()


def named(found: list[Artifact], names: list[str], run_dir: Path) -> list[Artifact]:
    """By their paths, from the run folder or from here."""
    by_path, chosen = {each.path.resolve(): each for each in found}, {}
    for name in names:
        each = by_path.get((run_dir / name).resolve()) or by_path.get(Path(name).resolve())
        if each is None:
            raise Refusal(
                f"{name} is no artifact of {run_dir}, so nothing was removed.",
                f"Name it as `eagle3pipe clean {run_dir}` lists it, such as shards/0123456789abcdef.",
            )
        chosen[each.path] = each
    return list(chosen.values())


def _survey(stock: Inventory) -> Iterator[Artifact]:
    for path in stock.of("answers"):
        count, store = (
            count_answers(path),
            next((each for each in stock.stores if each.answers == path), None),
        )
        other = _other(store.inputs, stock) if store else ""
        cost = _time(count * stock.seconds_per_sample)
        yield Artifact(
            path, f"{counted(count, 'answer')}{other}", cost, "generating them again gives other answers"
        )
    yield from (_states(each, stock) for each in stock.stores)
    yield from (_training(each, stock) for each in stock.trainings)
    ranking = Ranking(stock.record)
    yield from (_draft(path, stock, ranking) for path in stock.of("drafts"))
    for kind, (role, stage, what) in _PLAIN.items():
        kept = "" if stock.record.artifact(role) else "nothing has replaced it yet"
        yield from (
            Artifact(path, what, _time(stock.record.stages[stage].seconds), kept) for path in stock.of(kind)
        )
    scored = {each.evaluation.folder: each.about["draft"] for each in ranking.scores}
    for path in stock.of("evaluations"):
        kept = f"it is a score of the draft {scored[path]}" if path in scored else ""
        kept = kept or "measuring it again takes a model load" * any(path.glob("trial-*.json"))
        yield Artifact(path, "an evaluation", _time(stock.record.stages["evaluate"].seconds), kept)
    for path in stock.of("index"):
        if not (stock.root / "shards" / path.stem).exists():
            yield Artifact(path, "an index of shards that are gone", _time(1))
    for path in sorted(stock.root.glob(f"*/*.old{PARTIAL}")):
        yield Artifact(path, "what is left of a removal that was cut short", "nothing")


def _states(store: StoredStates, stock: Inventory) -> Artifact:
    kept = "" if stock.was_trained_on(store) else "no training on all of it has finished"
    if (
        store.samples
        and store.answers
        and (not has_content(store.answers) or loss_mark(store.answers).exists())
    ):
        kept = "it holds the only copy of its answers"
    probes = [each for shard in store.some_shards for each in shard.sample_ids[:1]]
    sets = [SampleSet(path) for path in stock.of("samples") if SampleSet.exists(path)]
    needs = [each.folder for each in sets if any(probe in each for probe in probes)]
    for path in stock.of("target"):
        if (read_if_whole(path / "target.json") or {}).get("revision") == store.about.get("revision"):
            needs.append(path)
    what = f"the states of about {counted(store.samples, 'sample')}{_other(store.inputs, stock)}"
    cost = _time(store.samples * stock.seconds_per_sample, "up to")  # a prefill is faster than generating
    return Artifact(store.folder, what, cost, kept, needs=needs)


def _training(training: StoredTraining, stock: Inventory) -> Artifact:
    cursor = training.cursor
    kept = (
        "it is unfinished" if not cursor.finished else "" if training.draft.exists() else "it is not exported"
    )
    needs = [
        each.folder for each in stock.stores if each.folder.name in training.stores or not training.stores
    ]
    what = f"a training{_of_training(training, stock)}, at step {cursor.step:,}"
    return Artifact(training.folder, what, _time(training.seconds), kept, needs=needs)


def _draft(path: Path, stock: Inventory, ranking: Ranking) -> Artifact:
    """The latest draft keeps all that it was made from, until another one has been exported."""
    sources = [each for each in stock.trainings if each.draft == path]
    latest = (stock.root / "draft").resolve() == path.resolve()
    own = "".join(ranking.overrides(each) for each in ranking.contenders if each.name == path.name)
    what = "a draft" + (_of_training(sources[0], stock) if sources else f" with {own}" if own else "")
    cost = f"{_time(sources[0].seconds)} of training" if sources else "a whole training"
    needs = [each.folder for each in sources if latest]
    if (origin := ranking.origins.get(path.name)) and origin.target:  # `export` reads it
        needs.append(stock.root / "target" / origin.target)
    return Artifact(path, what, cost, "it is an exported draft", needs=needs)


def _of_training(training: StoredTraining, stock: Inventory) -> str:
    stores = [each.inputs for each in stock.stores if each.folder.name == training.inputs.get("the shards")]
    return _other({**stores[0], **training.inputs} if stores else training.inputs, stock)


def _other(inputs: dict[str, Any], stock: Inventory) -> str:
    """Those of its settings that are not the latest."""
    if inputs.get("for") == "evaluation":
        return " for evaluation"
    latest = stock.record.stages["extract"].inputs | stock.record.stages["train"].inputs
    other = [
        as_override(name, value)
        for name, value in inputs.items()
        if "." in name and not name.endswith(" contents") and value != latest.get(name, value)
    ]
    return f" with {' '.join(other)}" if other else ""


def _time(seconds: float, how: str = "about") -> str:
    return f"{how} {show_duration(max(seconds, 1))}" if seconds else "an unknown time"
