"""The real engine with the real arguments, on dummy weights and a few layers: minutes, not a full load."""

import asyncio
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from eagle3pipe.data.chat import load_chat
from eagle3pipe.engine.backends import launch_for
from eagle3pipe.engine.canary import check_tokenizer
from eagle3pipe.engine.client import Client, Request, RequestFailed
from eagle3pipe.engine.installed import engine_python
from eagle3pipe.engine.log_tail import why_it_died
from eagle3pipe.engine.registry import Resident
from eagle3pipe.engine.resident import find_engine, use_engine
from eagle3pipe.errors import StageFailure
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import CannotRun, Finding
from eagle3pipe.preflight.children import gpu_setup, locate, remembered
from eagle3pipe.settings import Settings
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.units import show_duration

_LAYERS = 4  # enough for three captured layers, and to get past the dense ones that precede the experts


def check_rehearsal(case: Case) -> Finding:
    case.require_the_machine()
    if case.settings.engine.backend != "vllm":
        raise CannotRun("It is for engine.backend=vllm; the embedded engine loads in seconds.")

    def rehearse() -> Finding:
        if case.attached or case.holders(case.engine_cards):
            raise CannotRun("Our resident engine fills the GPUs.")
        with case.gpu_turn, tempfile.TemporaryDirectory(prefix="eagle3pipe-rehearsal-") as scratch:
            return _rehearse(*_cut_down(case.settings, case.target, Path(scratch)))

    installed = locate(case, engine_python(case.settings.engine), case.engine_env, [])["installed"]
    inputs = [case.launch.command, case.target.fingerprint, installed, gpu_setup(case, case.engine_env)]
    return remembered("rehearsal", inputs, rehearse)


def _cut_down(settings: Settings, target: Target, scratch: Path) -> tuple[Settings, Target]:
    """A copy of the model's small files. Its quantization stays, so that the same kernels run."""
    folder = scratch / "model"
    ignored = shutil.ignore_patterns("*.safetensors*", "target.json", "config.json")
    shutil.copytree(target.folder, folder, ignore=ignored)
    (folder / "config.json").write_text(json.dumps(_fewer_layers(target.config, target.num_layers)))
    model = settings.model.model_copy(update={"path": str(folder), "layer_ids": [1, 2, 3]})
    arguments = [*settings.engine.args, "--load-format", "dummy"]
    engine = settings.engine.model_copy(update={"args": arguments, "idle_timeout": 10})
    return settings.model_copy(update={"model": model, "engine": engine}), resolve_target(model, scratch)


def _fewer_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    cut = dict(config)
    for key, value in config.items():
        if key == "text_config":
            cut[key] = _fewer_layers(value, layers)
        elif key == "num_hidden_layers":
            cut[key] = _LAYERS
        elif "layer" in key and isinstance(value, list) and len(value) == layers:
            cut[key] = value[:_LAYERS]
    return cut


def _rehearse(settings: Settings, target: Target) -> Finding:
    launch, started = launch_for(settings, target), time.monotonic()
    try:
        with use_engine(launch, target, settings.engine) as resident:
            try:
                asyncio.run(_extract_one(resident, settings, target))
            except RequestFailed as error:
                if not resident.server.alive:
                    raise why_it_died(resident.log, "The engine died at its first request") from error
                # Dummy weights promise nothing about values; these are checked last, after tokens and shape.
                if not any(word in str(error) for word in ("NaN", "constant")):
                    raise StageFailure(
                        f"The engine started, and extraction failed: {error}.", resident.log
                    ) from error
    except StageFailure as failure:
        return Finding("fail", str(failure), f"The real load would fail alike. See {failure.log}.")
    finally:
        if left := find_engine(launch, target):
            left.stop()
    took = show_duration(time.monotonic() - started)
    return Finding(
        "pass", f"vLLM started with {_LAYERS} layers of dummy weights and gave one sample's states in {took}."
    )


async def _extract_one(resident: Resident, settings: Settings, target: Target) -> None:
    client = Client(resident.url, resident.key, target.hidden_size, settings.engine.request_timeout)
    try:
        await check_tokenizer(client, load_chat(settings.model, target).probe)
        await client.complete(Request([3, 4, 5, 6], 3, settings.data.temperature, settings.data.top_p))
    finally:
        await client.close()
