"""`origins/<name>.json`: where each draft of a run folder came from. It outlives the training's folder."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.drafts.eagle3.layer_ids import read_layer_ids
from eagle3pipe.drafts.io.card import Facts, training_facts
from eagle3pipe.drafts.io.given import RECORD_FILE, GivenDraft
from eagle3pipe.pipeline.changes import OF_DRAFT
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.effects import NEUTRAL, settings_affecting
from eagle3pipe.settings.train import WARM_SHAPE, TrainSettings
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.training import trained_length
from eagle3pipe.system.files import read_if_whole, read_json, write_json
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import stored_target

# These decide a draft only through other settings.
_INDIRECT = ("model.revision", "model.public_draft")


@dataclass(frozen=True)
class DraftOrigin:
    config: dict[str, Any]  # its config.json
    target: str | None = None  # the name of its folder in target/
    # Of a draft that was trained here:
    settings: dict[str, Any] = field(default_factory=dict)  # that decided it, by dotted name
    started_from: str | None = None  # a draft of this folder by its name, or another as it was given
    chosen_on: list[str] = field(default_factory=list)  # the prompts that chose its best checkpoint
    facts: Facts = field(default_factory=dict)
    trained_length: int | None = None  # of its samples, in tokens; not known of a warm start
    date: str | None = None  # as YYYY-MM-DD
    requests: int | None = None  # in its data
    days: list[str] | None = None  # of the first and the last of those
    # Of one that was only measured:
    source: str | None = None  # a hub id, or a folder with its links resolved
    commit: str | None = None
    files: dict[str, list[int]] = field(default_factory=dict)  # as in GivenDraft
    copy_of: str | None = None  # the name of a draft with the same weights, which was here first

    @property
    def data(self) -> str:
        return _describe_requests(self.requests, self.days)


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


def is_draft_link(source: str, run_dir: Path) -> bool:
    """Whether it is the run folder's own `draft` link, which moves on with each training."""
    given = Path(source).expanduser()
    return given.parent.resolve() / given.name == run_dir.resolve() / "draft"


def origin_of_given(draft: GivenDraft, target: Target) -> DraftOrigin:
    source = draft.source if draft.commit else str(draft.path("config.json").parent)
    return DraftOrigin(
        draft.config, target.folder.name, source=source, commit=draft.commit, files=draft.files
    )


def origin_of_trained(
    training: Path, config: dict[str, Any], samples: SampleSet | None = None
) -> DraftOrigin:
    """The `samples` that it was trained on are not known of a draft of an earlier release."""
    run_dir = training.parents[1]
    job = read_json(training / "job.json")
    target = stored_target(training / job["target"])
    settings = _deciding_settings(training, job, target)
    settings["model.layer_ids"] = read_layer_ids(config, target)  # also where they are the default
    facts = training_facts(training, target)
    requests = days = None
    if samples:
        requests = samples.summary["rows"] - sum(samples.summary["rejected"].values())
        days = samples.summary.get("days")
    own_data = _describe_requests(requests, days) or "the owner's data"
    facts["data"] = _describe_data(DataSettings(**job["settings"]["data"]), own_data, run_dir)
    if start := job["train"]["init_from"]:
        named = (read_if_whole(run_dir / RECORD_FILE) or {}).get("drafts", {})
        if commit := named.get(start, {}).get("commit"):
            facts["started from"] = f"`{start}`, revision `{commit}`"
        elif (earlier := read_origin(run_dir, own_name(start, run_dir) or "")) and earlier.date:
            facts["started from"] = f"the draft of {earlier.date}"
        settings["train.init_from"] = own_name(start, run_dir) or start
    chosen_on = job["validation_ids"]
    if not job.get("validation_prompts"):  # an earlier release exported its last weights, unmeasured
        del facts["made with"]
        chosen_on = []
    return DraftOrigin(
        config,
        target.folder.name,
        settings,
        settings["train.init_from"],
        chosen_on,
        facts,
        trained_length(training),
        facts["date"],
        requests,
        days,
    )


def _describe_requests(requests: int | None, days: list[str] | None) -> str:
    if not requests:
        return ""
    period = f" of {' to '.join(dict.fromkeys(days))}" if days else ""
    return counted(requests, "request") + period


def _deciding_settings(training: Path, job: dict[str, Any], target: Target) -> dict[str, Any]:
    """Return the values that took effect, by dotted name."""
    train = TrainSettings(**job["train"])
    settings = {}
    for name in settings_affecting(OF_DRAFT):
        section, key = name.split(".")
        is_ignored = train.init_from and section == "draft" and key not in WARM_SHAPE
        if not is_ignored and name not in _INDIRECT:
            settings[name] = job["settings"][section].get(key, NEUTRAL.get(name))
    settings["train.lr"] = train.lr or float(f"{train.peak_lr(target.hidden_size):.3g}")
    shards = ShardStore(training / job["shards"], target.layout(None), {}).some_shards()
    has_fp8 = any(shard.dtype == "fp8" for shard in shards)  # they may be older than the setting
    settings["shards.dtype"] = "fp8" if has_fp8 else "bfloat16"
    if not DataSettings(**job["settings"]["data"]).general:
        settings["data.general_share"] = 0.0
        del settings["data.general_path"]
    return settings


def _describe_data(data: DataSettings, own_data: str, run_dir: Path) -> str:
    """For a card that may be published, so only a dataset on the hub is named."""
    on_hub = Snapshot(run_dir).hub_datasets

    def name_of(path: str | None) -> str:
        if path in on_hub:
            return f"`{path}`"
        return own_data if path else "eagle3pipe's model-written prompts"

    names = dict.fromkeys(name_of(source.path) for source in (*data.sources, data.general) if source)
    answers = describe_answers(data)
    return f"{' and '.join(names)}, with {answers}, in samples of up to {data.max_length:,} tokens"


def describe_answers(data: DataSettings) -> str:
    kinds = ["the data's own answers"] if data.keeps else []
    if data.generates:
        kinds.append(f"the target's answers at temperature {data.temperature:g}")
    return " and ".join(kinds)
