"""What decides the content of a SampleSet. Cheap: files are hashed once, and the hub is asked once."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from eagle3pipe.data.readers.locations import (
    DATA_PATH,
    EVALUATE_PATH,
    GENERAL_PATH,
    NotFound,
    latest_commit,
    locate,
)
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.settings.effects import id_inputs
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.settings.fields import Affects
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint, read_if_whole, write_json
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)


def sample_inputs(data: DataSettings, model: ModelSettings, target: Target, run_dir: Path) -> dict[str, Any]:
    inputs = {"model.path contents": target.fingerprint} | id_inputs(model, "model", Affects.SAMPLES)
    for index, source in enumerate(data.sources):
        name = f"data.mix.{index}" if data.mix else "data"
        inputs[f"{name}.path contents"] = _contents(source, run_dir, DATA_PATH)
        inputs |= id_inputs(source, name, Affects.ROWS)
    if data.general:
        inputs[f"{GENERAL_PATH} contents"] = _contents(data.general, run_dir, GENERAL_PATH)
        inputs |= id_inputs(data, "data", Affects.GENERAL_SAMPLES)
    return inputs | id_inputs(data, "data", Affects.SAMPLES)


def evaluation_inputs(evaluate: EvaluateSettings, run_dir: Path) -> dict[str, Any]:
    contents = None if evaluate.path is None else _contents(evaluate.source, run_dir, EVALUATE_PATH)
    return {"evaluate.path contents": contents} | id_inputs(evaluate, "evaluate", Affects.PROMPTS)


def prompt_source(evaluate: EvaluateSettings, data: DataSettings) -> Source:
    """Return `evaluate.path` as a source that is read as the data is."""
    config = evaluate.config or (data.config if evaluate.path == data.path else None)
    return evaluate.source.model_copy(update={"config": config, "columns": data.columns, "roles": data.roles})


def prompt_reading_inputs(
    evaluate: EvaluateSettings, data: DataSettings, model: ModelSettings, target: Target
) -> dict[str, Any]:
    """Return what stands in for `sample_inputs` where only `evaluate.path` is read."""
    inputs = {"model.path contents": target.fingerprint} | id_inputs(model, "model", Affects.SAMPLES)
    inputs |= id_inputs(prompt_source(evaluate, data), "data", Affects.ROWS)
    return inputs | {"data.max_length": data.max_length}


def pinned_commit(source: Source, run_dir: Path, setting: str) -> str | None:
    """Return the commit of a hub dataset that this run folder reads; None for local files."""
    if locate(source, setting).files:
        return None
    memory = _recall(run_dir)
    name = str(source.path)
    if name not in memory["commits"]:
        memory["commits"][name] = latest_commit(name, setting)
        write_json(_memory_path(run_dir), memory)
    return str(memory["commits"][name])


def _memory_path(run_dir: Path) -> Path:
    return run_dir / "samples" / "sources.json"


def _recall(run_dir: Path) -> dict[str, Any]:
    return read_if_whole(_memory_path(run_dir)) or {"files": {}, "sources": {}, "commits": {}}


def _contents(source: Source, run_dir: Path, setting: str) -> str:
    """Return a digest of the source's files, or its commit on the hub."""
    memory = _recall(run_dir)
    key = f"{setting}={source.path} {source.split}"
    try:
        files = locate(source, setting).files
    except NotFound:
        if key not in memory["sources"]:
            raise
        files = []
    if not files:
        if key not in memory["sources"]:
            return f"{source.path}@{pinned_commit(source, run_dir, setting)}"
        log.warning("%s is not on this machine; using what the run folder keeps of it.", source.path)
        return str(memory["sources"][key])
    before = fingerprint(memory)
    memory["sources"][key] = fingerprint([_digest(file, memory["files"]) for file in files])
    if fingerprint(memory) != before:
        write_json(_memory_path(run_dir), memory)
    return str(memory["sources"][key])


def file_stamps(sources: list[Source], setting: str) -> dict[str, list[int]]:
    """Return the size and times of their files. Any write, replacement, addition or removal changes that."""
    with suppress(Refusal, OSError):
        return {str(file): _stamp(file) for source in sources for file in locate(source, setting).files}
    return {}


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(file: Path, known: dict[str, Any]) -> str:
    name = str(file.absolute())
    try:
        stamp = _stamp(file)
        if name not in known or known[name]["stamp"] != stamp:
            with file.open("rb") as stream:
                digest = hashlib.file_digest(stream, xxhash.xxh3_128)
            known[name] = {"stamp": stamp, "digest": digest.hexdigest()}
    except OSError as error:
        raise Refusal(f"Cannot read {file}: {error.strerror}.", "Check its permissions.") from error
    return str(known[name]["digest"])
