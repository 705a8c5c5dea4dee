"""`origins/<name>.json`: where each draft of a run folder came from. It outlives the training's folder."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.card import Facts, training_facts
from eagle3pipe.drafts.given import RECORD_FILE, GivenDraft
from eagle3pipe.drafts.layer_ids import read_layer_ids
from eagle3pipe.pipeline.inventory import StoredTraining
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.inputs import (
    ANSWERS,
    GENERAL,
    NEUTRAL,
    READING,
    SAMPLES,
    SHAPE,
    STEPS,
    TOKENIZING,
    WARM_SHAPE,
)
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.trained_length import trained_length
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import stored_target

_DECIDING = {
    "model": ("path", *TOKENIZING),
    "data": ("path", "mix", *READING, *SAMPLES, *GENERAL, *ANSWERS),
    "draft": SHAPE,
    "train": (*STEPS, "init_from"),
}


@dataclass(frozen=True)
class DraftOrigin:
    config: dict[str, Any]  # its config.json
    target: str | None = None  # the name of its folder in target/
    # Of a draft that was trained here:
    settings: dict[str, Any] = field(default_factory=dict)  # that decided it, by dotted name
    started_from: str | None = None  # a draft of this folder by its name, or another as it was given
    chosen_on: list[str] = field(
        default_factory=list
    )  # the prompts on which its checkpoint was chosen as the best
    facts: Facts = field(default_factory=dict)
    trained_length: int | None = None  # of its samples, in tokens; not known of a warm start
    # Of one that was only measured:
    source: str | None = None  # a hub id, or a folder with its links resolved
    commit: str | None = None
    files: dict[str, list[int]] = field(default_factory=dict)  # as in GivenDraft


def read_origin(run_dir: Path, name: str) -> DraftOrigin | None:
    stored = read_if_whole(run_dir / "origins" / f"{name}.json")
    if stored and stored.get("settings"):
        stored["settings"].setdefault("shards.dtype", NEUTRAL["shards.dtype"])
    return DraftOrigin(**stored) if stored else None


def write_origin(run_dir: Path, name: str, origin: DraftOrigin) -> None:
    if read_origin(run_dir, name) != origin:
        write_json(run_dir / "origins" / f"{name}.json", asdict(origin))


def own_name(source: str, run_dir: Path) -> str | None:
    """The name of the draft at `source`, if it was trained in this run folder."""
    folder = Path(source).expanduser().resolve()
    return folder.name if folder.parent == (run_dir / "drafts").resolve() else None


def origin_of_given(draft: GivenDraft, target: Target) -> DraftOrigin:
    source = draft.source if draft.commit else str(draft.path("config.json").parent)
    return DraftOrigin(
        draft.config, target.folder.name, source=source, commit=draft.commit, files=draft.files
    )


def origin_of_trained(training: StoredTraining, config: dict[str, Any]) -> DraftOrigin:
    run_dir, job = training.folder.parents[1], training.job
    target, sections = stored_target(training.folder / job["target"]), job["settings"]
    start = job["train"]["init_from"]
    settings = {
        f"{section}.{name}": sections.get(section, {}).get(name, NEUTRAL.get(f"{section}.{name}"))
        for section, names in _DECIDING.items()
        for name in names
        if not (start and section == "draft") or name in WARM_SHAPE
    }
    settings["model.layer_ids"] = read_layer_ids(config, target)  # also where they are the default
    store = ShardStore(training.folder / job["shards"], target.layout(None), {})
    fp8 = any(shard.dtype == "fp8" for shard in store.some_shards())  # they may be older than the setting
    settings["shards.dtype"] = "fp8" if fp8 else "bfloat16"
    data = DataSettings(**sections["data"])
    if data.general:
        settings["data.general_path"] = data.general_path
    else:
        settings["data.general_share"] = 0.0
    if settings["train.lr"] is None:
        settings["train.lr"] = _default_lr(settings, target)
    facts = training_facts(training.folder, target) | {"data": _describe_data(data, run_dir)}
    known = (read_if_whole(run_dir / RECORD_FILE) or {}).get("drafts", {})
    if commit := known.get(start, {}).get("commit"):
        facts["started from"] = f"`{start}`, revision `{commit}`"
    settings["train.init_from"] = start = start and (own_name(start, run_dir) or start)
    length = trained_length(training.folder)
    if not job.get("validation_prompts"):  # the first release exported the last weights, at another time
        del facts["made with"]
        return DraftOrigin(config, target.folder.name, settings, start, [], facts, length)
    return DraftOrigin(config, target.folder.name, settings, start, job["validation_ids"], facts, length)


def chosen_settings(origin: DraftOrigin, run_dir: Path) -> dict[str, Any]:
    """Its settings, with a learning rate that is the default as null, as the user left it."""
    with suppress(OSError, Refusal):  # its target has been cleaned away
        if origin.settings and origin.target:
            target = stored_target(run_dir / "target" / origin.target)
            if origin.settings["train.lr"] == _default_lr(origin.settings, target):
                return origin.settings | {"train.lr": None}
    return origin.settings


def _default_lr(settings: dict[str, Any], target: Target) -> float:
    train = TrainSettings(
        optimizer=settings["train.optimizer"], finetune=bool(settings.get("train.finetune"))
    )
    return float(f"{train.peak_lr(target.hidden_size):.3g}")


def _describe_data(data: DataSettings, run_dir: Path) -> str:
    """For a card that may be published, so only a dataset on the hub is named."""
    on_hub = (read_if_whole(run_dir / "samples" / "sources.json") or {}).get("commits", {})
    paths = [source.path for source in (*data.sources, data.general) if source]
    names = dict.fromkeys(
        f"`{path}`" if path in on_hub else "local files" if path else "eagle3pipe's model-written prompts"
        for path in paths
    )
    answers = describe_answers(data)
    return f"{' and '.join(names)}, with {answers}, in samples of up to {data.max_length:,} tokens"


def describe_answers(data: DataSettings) -> str:
    generated = f"the target's answers at temperature {data.temperature:g}"
    return " and ".join(["the data's own answers"] * data.keeps + [generated] * data.generates)
