"""What earlier releases did not write down, worked out from what they did.

Nothing here writes. A run stores these answers as new files once it holds the folder, and the commands that
only read ask again each time. A record that was lost is made again in the same way.

Format 1 has no defaults.json, and its evaluations do not describe themselves. Formats 1 and 2 have no
manifests.
"""

import json
from pathlib import Path
from typing import Any

from eagle3pipe.store.manifest import Command, Manifest, contents_in, data_digests, result_name
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.files import file_digest, fingerprint, read_if_whole, read_json

KEEPS_DEFAULTS = "keeps_defaults"  # a key of every settings.json after format 1
_FORMAT_1_DEFAULTS = Path(__file__).with_name("defaults_of_format_1.json")  # never write it anew
# These defaults of formats 1 and 2 gave wrong verdicts on logs, so no run folder keeps them.
WITHDRAWN_DEFAULTS = {
    "data.shuffle": False,
    "data.max_held_out": 512,
    "evaluate.temperature": 0.0,
    "evaluate.top_p": 1.0,
}
# What each kind of result may have been made from. All of those count, so that `clean` keeps enough.
_MADE_FROM = {
    "answers": ("samples",),
    "shards": ("samples", "target"),
    "checkpoints": ("shards",),
    "drafts": ("target",),
    "evaluations": ("shards",),
}


def unrecorded_defaults(run_dir: Path) -> dict[str, Any] | None:
    """Return the defaults.json that a folder of format 1 would have."""
    settings = read_if_whole(run_dir / "settings.json")
    return read_json(_FORMAT_1_DEFAULTS) if settings and KEEPS_DEFAULTS not in settings else None


def earlier_inputs(inputs: dict[str, Any], run_dir: Path) -> dict[str, Any] | None:
    """Return the inputs by which formats 1 and 2 named these samples, if the folder has those.

    They are split by other rules, and stay in use until the data changes, since work was done on them.
    """
    withdrawn = {name: value for name, value in WITHDRAWN_DEFAULTS.items() if inputs.get(name, value) is None}
    earlier = inputs | withdrawn
    return earlier if SampleSet.exists(run_dir / "samples" / fingerprint(earlier)) else None


def earlier_sample_sets(run_dir: Path) -> list[SampleSet]:
    folders = filter(SampleSet.is_readable, run_dir.glob(f"samples/{'?' * 16}"))
    return [samples for samples in map(SampleSet, folders) if samples.local_sources is None]


def unrecorded_holds(record: RunRecord, sources: dict[str, Any]) -> dict[str, list[str]]:
    """Return what samples/sources.json would say of a training that is under way."""
    has_begun = record.stages["extract"].status != "pending" and bool(record.stages["extract"].inputs)
    is_unfinished = has_begun and record.stages["evaluate"].status != "done"
    return {"train": list(sources["sources"])} if is_unfinished else {}


def unrecorded_manifest(result: Path, record: RunRecord) -> Manifest:
    kind = result.parent.name
    parents = [
        path for made_from in _MADE_FROM.get(kind, ()) for path in record.folder.glob(f"{made_from}/*/")
    ]
    job = _job_behind(result)
    if job and kind == "checkpoints":
        parents = [(result / job[name]).resolve() for name in ("shards", "validation_shards")]
    elif kind == "evaluations" and not (result / "replayed.json").exists():  # a timing without a draft
        parents = []
    settings = job["settings"] if job else _settings_of(result, record.folder)
    model, train = settings.get("model", {}), settings.get("train", {})
    if train.get("init_from"):  # a command does not hold what its starting draft has filled in
        model.pop("layer_ids", None)
        if train.get("finetune") and train["init_from"] == model.get("public_draft"):
            train["init_from"] = None
    # Any setting may have been an override.
    command = Command(settings, overrides=list(settings), contents=_contents(result, record))
    return Manifest(command, sorted(map(result_name, parents)))


def _job_behind(result: Path) -> dict[str, Any] | None:
    """Return the job.json of a training, or of the training that a draft was exported from."""
    for training in result.parents[1].glob("checkpoints/*/"):
        started = read_if_whole(training / "started.json") or {}
        if training == result or fingerprint({"the training": started.get("id")}) == result.name:
            return read_if_whole(training / "job.json")
    return None


def _settings_of(result: Path, run_dir: Path) -> dict[str, Any]:
    """Return the last command's settings, but with those that the result itself tells of."""
    settings = read_if_whole(run_dir / "settings.json") or {}
    settings.pop(KEEPS_DEFAULTS, None)
    own: dict[str, Any] = {}
    if result.parent.name == "drafts":
        own = (read_if_whole(run_dir / "origins" / f"{result.name}.json") or {}).get("settings", {})
        own.pop("model.layer_ids", None)
    elif result.parent.name == "shards":
        about = read_if_whole(result / "store.json", newest=2) or {}
        if about.get("inputs", {}).get("for") == "training":
            own = {name: value for name, value in about["inputs"].items() if name.startswith("data.")}
    for name, value in own.items():
        section, key = name.split(".")
        if key in settings.get(section, {}):
            settings[section][key] = value
    return settings


def _contents(result: Path, record: RunRecord) -> dict[str, str]:
    """Return the digests of the user's files. They are known only for the last command's results."""
    if result_name(result) not in record.current:
        return {}
    return contents_in(record.stages["prepare"].inputs)


def unrecorded_about(evaluation: Path, drafts: list[str], record: RunRecord) -> dict[str, Any] | None:
    """Return the about.json of an evaluation of format 1, if it is of one of `drafts` on the last prompts."""
    last = record.stages["evaluate"].inputs
    for draft in drafts if last else []:
        states, draft_tokens = last["the evaluation prompts"], last["evaluate.draft_tokens"]
        inputs = {"the draft": draft, "the evaluation prompts": states, "evaluate.draft_tokens": draft_tokens}
        if fingerprint(inputs) == evaluation.name:
            return {"draft": draft, "states": states, "answers": None}
    return None


def drop_noted_settings(record: RunRecord) -> None:
    """Format 2 kept some settings among each stage's inputs, where they would look like a change."""
    for stage in record.stages.values():
        stage.inputs.pop("settings", None)


def with_later_figures(figures: dict[str, Any]) -> dict[str, Any]:
    """Return an evaluation's figures with the keys that format 1 lacks, and without quoted answers."""
    figures.pop("examples", None)
    if served := figures.get("served"):
        # It recorded an inconclusive comparison as agreement.
        served["agrees"] &= not any("inconclusive" in warning for warning in served["warnings"])
        rates = {name: served.get(name) for name in ("tokens_per_second", "tokens_per_second_without_draft")}
        served.setdefault("by_streams", {"1": rates})
    return {"temperature": 0.0, "top_p": 1.0} | figures


def unrecorded_starts(record: RunRecord) -> list[dict[str, Any]]:
    """Return the versions of starts.json for the last training of a folder that has no such file."""
    data = data_digests(record.stages["prepare"].inputs)
    named = read_if_whole(record.folder / "init_from.json") or {}
    drafts = named.get("links", {})  # where format 2 pinned the `draft` link, by setting
    for source, draft in named.get("drafts", {}).items():
        if Path(source).name == "draft" and "train.init_from" not in drafts:
            drafts |= _start_by_link(record.folder, draft["digest"])
    if digest := record.stages["train"].inputs.get("train.init_from contents"):
        drafts[digest] = digest
    return [{"data": data, "drafts": drafts}] if data else []


def _start_by_link(run_dir: Path, digest: str) -> dict[str, str]:
    """Format 1 recorded only the digest of the draft that the link pointed to."""
    for weights in run_dir.glob(f"drafts/{'?' * 16}/model.safetensors"):
        config = json.loads(weights.with_name("config.json").read_bytes())
        if fingerprint([config, file_digest(weights)]) == digest:
            return {"train.init_from": weights.parent.name}
    return {}


def quoting_reports(run_dir: Path) -> list[Path]:
    """Return the folder's report if it is of a release whose reports showed example answers."""
    return [page for page in run_dir.glob("report.html") if b"<h2>Example answers</h2>" in page.read_bytes()]
