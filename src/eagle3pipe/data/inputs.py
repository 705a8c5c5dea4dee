"""What decides the content of a SampleSet. Cheap: files are hashed once, and the hub is asked once."""

from pathlib import Path
from typing import Any

from eagle3pipe.data.readers.locations import DATA_PATH, EVALUATE_PATH, GENERAL_PATH
from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.settings.effects import id_inputs
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.settings.fields import Affects
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.target.facts import Target


def sample_inputs(data: DataSettings, model: ModelSettings, target: Target, run_dir: Path) -> dict[str, Any]:
    inputs = {"model.path contents": target.fingerprint} | id_inputs(model, "model", Affects.SAMPLES)
    for index, source in enumerate(data.sources):
        name = f"data.mix.{index}" if data.mix else "data"
        inputs[f"{name}.path contents"] = Snapshot(run_dir).digest(source, DATA_PATH)
        inputs |= id_inputs(source, name, Affects.ROWS)
    if data.general:
        inputs[f"{GENERAL_PATH} contents"] = Snapshot(run_dir).digest(data.general, GENERAL_PATH)
        inputs |= id_inputs(data, "data", Affects.GENERAL_SAMPLES)
    return inputs | id_inputs(data, "data", Affects.SAMPLES)


def evaluation_inputs(evaluate: EvaluateSettings, run_dir: Path) -> dict[str, Any]:
    contents = None if evaluate.path is None else Snapshot(run_dir).digest(evaluate.source, EVALUATE_PATH)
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
