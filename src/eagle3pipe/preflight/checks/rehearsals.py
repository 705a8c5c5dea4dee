"""The real engine on dummy weights and a few layers, and the real trainer on random states.

Each takes minutes, and meets faults that would otherwise wait for the load or for the end of extraction.
"""

import asyncio
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.engine import canary
from eagle3pipe.engine.client import Client, Request, RequestFailed, healthy
from eagle3pipe.engine.handover import BadValues
from eagle3pipe.engine.logits import Head
from eagle3pipe.engine.pool import EngineLost
from eagle3pipe.engine.registry import Resident, registered
from eagle3pipe.engine.resident import use_own_server
from eagle3pipe.engine.server_log import why_it_died
from eagle3pipe.engine.tolerance import StateTolerance
from eagle3pipe.plan.first_rows import CannotEstimate
from eagle3pipe.preflight.cache import gpu_setup, remembered
from eagle3pipe.preflight.checks.drafts import draft_inputs
from eagle3pipe.preflight.checks.plan import answers_first
from eagle3pipe.preflight.checks.vllm import vllm_inputs
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding
from eagle3pipe.preflight.hardware import own_torch
from eagle3pipe.preflight.probing import failure_with_log
from eagle3pipe.settings import Settings
from eagle3pipe.states import DRAFT_LAYERS
from eagle3pipe.system.errors import Explained, Refusal, StageFailure
from eagle3pipe.system.files import PARTIAL, remove
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.units import counted, show_bytes, show_duration
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.training import rehearsal as trainer
from eagle3pipe.training.launch import TrainerProcess, abandon_training

SCRATCH = f"rehearsal{PARTIAL}"  # in the run folder
# Enough for the captured layers, and to get past the dense ones that precede the experts.
_LAYERS = DRAFT_LAYERS + 1


def clear_rehearsal(run_dir: Path) -> None:
    """End its processes and delete its files, also those that a killed run has left."""
    scratch = run_dir.resolve() / SCRATCH
    if scratch.exists():
        for engine in registered():
            if Path(engine.model).is_relative_to(scratch):
                engine.stop()
        abandon_training(trainer.training_folder(scratch))
        remove(scratch)


@contextmanager
def _scratch(context: PreflightContext) -> Iterator[Path]:
    """A folder on the disk that the real checkpoints will go to."""
    try:
        (context.settings.run_dir / SCRATCH).mkdir()
        yield context.settings.run_dir / SCRATCH
    finally:
        clear_rehearsal(context.settings.run_dir)


def check_train_step(context: PreflightContext) -> Finding:
    context.require_the_machine()
    settings = context.settings
    torch = own_torch()
    on_gpus = bool(context.train_gpus and torch and torch.cuda)
    if not on_gpus and not settings.preflight.rehearse:
        raise CannotRun("Training runs on the CPU, where it is rehearsed only with preflight.rehearse=true.")
    if context.has_checkpoint:
        raise CannotRun("The real training has begun, and goes on from its checkpoint.")

    def wait(ranks: TrainerProcess) -> str:
        return context.wait_for(lambda: ranks.wait(0))

    def probe() -> Finding:
        if context.residents_on(context.train_gpus):
            raise CannotRun("Our resident engine fills the GPUs.")
        with _scratch(context) as scratch:
            try:
                last = trainer.rehearse(settings, context.target, scratch, wait)
            except Explained as failure:
                log = trainer.training_folder(scratch) / "train.log"
                output = log.read_text(errors="replace") if log.exists() else ""
                message = f"Training on random states fails. {failure}"
                fix = "Change the train or draft setting that the message names, or repair what it names."
                return failure_with_log(context, "train_step", output, message, fix)
        if on_gpus and last["device"] == "cpu":
            return Finding("fail", "torch cannot use the GPUs, and would train on the CPU.", "See `driver`.")
        ranks = counted(settings.train.nproc, "rank")
        if settings.train.nnodes > 1:
            ranks += " of this node"
        return Finding(
            "pass",
            f"A step of {last['longest_step']:,} tokens runs on {last['device']}, with {ranks} of up to "
            f"{show_bytes(last['memory_bytes'])}. A checkpoint is saved and resumed.",
        )

    inputs = [
        draft_inputs(context),
        settings.model.without("name", "path"),
        settings.train.without("epochs", "max_steps", "lr", "warmup", "seed", "checkpoint_every"),
        settings.shards.without("max_tokens", "disk_budget", "placement"),
        settings.data.max_length,
        gpu_setup(context, context.train_env),
    ]
    return remembered("train_step", inputs, probe)


def check_rehearsal(context: PreflightContext) -> Finding:
    context.require_the_machine()
    settings = context.settings
    if settings.engine.backend != "vllm":
        raise CannotRun("It is for engine.backend=vllm; the embedded engine loads in seconds.")
    plain_first = False
    with suppress(Refusal, CannotRun, CannotEstimate):  # for `plan` to report
        plain_first = answers_first(context)

    def probe() -> Finding:
        if context.loaded_engine or context.residents_on(context.engine_gpus):
            raise CannotRun("Our resident engine fills the GPUs.")
        with _scratch(context) as scratch:
            return _rehearse_servers(*_cut_down(settings, context.target, scratch), plain_first)

    data = settings.data
    requests = [data.max_length, data.temperature, data.top_p, settings.engine.fixed_concurrency, plain_first]
    return remembered("rehearsal", [vllm_inputs(context), context.launch.command, requests], probe)


def _cut_down(settings: Settings, target: Target, scratch: Path) -> tuple[Settings, Target]:
    """A copy of the model's small files. Its quantization stays, so that the same kernels run."""
    folder = scratch / "model"
    folder.mkdir()
    for file in target.small_files:
        if ".safetensors" not in file.name:
            shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps(_fewer_layers(target.config, target.num_layers)))
    model = settings.model.model_copy(update={"path": str(folder)}).with_layers(list(range(1, _LAYERS)), [])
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


def _rehearse_servers(settings: Settings, target: Target, plain_first: bool) -> Finding:
    started = time.monotonic()
    came_up = f"vLLM started with {_LAYERS} layers of dummy weights"
    try:
        for answering in [True, False] if plain_first else [False]:
            with use_own_server(settings, target, answering, counted=False) as resident:
                try:
                    run_async(_make_requests(resident, settings, target))
                except (RequestFailed, EngineLost, TimeoutError) as error:
                    if isinstance(error.__cause__, BadValues):  # dummy weights promise nothing about values
                        message = f"{came_up}, but {error}, so the canary's requests were not rehearsed."
                        return Finding("warn", message, "If the real weights do the same, try other kernels.")
                    raise _why_requests_failed(resident, error) from error
    except StageFailure as failure:
        return Finding("fail", str(failure), f"The real load would fail alike. See {failure.log}.")
    if plain_first:
        came_up += ", first as a plain server"
    gave = "the states of the longest sample, a full batch and the canary's requests"
    return Finding("pass", f"{came_up}, and gave {gave} in {show_duration(time.monotonic() - started)}.")


def _why_requests_failed(resident: Resident, error: Exception) -> StageFailure:
    if isinstance(error, TimeoutError):
        message = "The engine started, and gave no answer in preflight.probe_timeout."
        return StageFailure(message, log=resident.log)
    if isinstance(error, RequestFailed) and healthy(resident.url):
        return StageFailure(f"The engine started, and a request failed: {error}.", log=resident.log)
    resident.await_last_words()
    return why_it_died(resident.log, "The engine died at its first requests")


async def _make_requests(resident: Resident, settings: Settings, target: Target) -> None:
    """Tokens and shapes are checked. What the canary makes of the values means nothing here."""
    import torch

    data = settings.data
    probe = load_chat(settings.model, target).probe
    longest = list(islice(cycle(probe[1]), max(data.max_length - canary.ANSWER_TOKENS, 1)))
    prompts = [longest[: 4 + number % 60] for number in range(settings.engine.fixed_concurrency)]
    ones = torch.ones(target.hidden_size)
    head = Head(ones, ones.expand(target.vocab_size, -1), target.norm_eps)
    layout = target.layout(settings.model.layer_ids)
    tolerance = StateTolerance.of(target, layout.layer_ids, settings.engine.min_cosine)
    async with (
        Client(resident.url, resident.key, settings.engine.request_timeout, layout) as client,
        asyncio.timeout(settings.preflight.probe_timeout),
    ):
        await canary.check_tokenizer(client, probe)
        sampled = [Request(each, canary.ANSWER_TOKENS, data.temperature, data.top_p) for each in prompts]
        ask = client.complete if resident.handover else client.answer
        await ask(Request(longest, canary.ANSWER_TOKENS))
        await asyncio.gather(*map(ask, sampled))
        if resident.handover:
            few = prompts[-canary.PROMPTS :]
            await canary.Canary(head, tolerance).examine(client, few, [], data.temperature, data.top_p)
