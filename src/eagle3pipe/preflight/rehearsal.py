"""The real engine on dummy weights and a few layers, and the real trainer on random states.

Each takes minutes, and meets faults that would otherwise wait for the load or for the end of extraction.
"""

import asyncio
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from eagle3pipe.data.chat import load_chat
from eagle3pipe.engine import canary
from eagle3pipe.engine.client import Client, Request, RequestFailed, healthy
from eagle3pipe.engine.handover import BadValues
from eagle3pipe.engine.installed import engine_python
from eagle3pipe.engine.likeness import StateTolerance
from eagle3pipe.engine.log_tail import why_it_died
from eagle3pipe.engine.logits import Head
from eagle3pipe.engine.own_servers import taking_turns
from eagle3pipe.engine.pool import EngineLost
from eagle3pipe.engine.registry import Resident, registered
from eagle3pipe.preflight.builds import own_torch
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding
from eagle3pipe.preflight.children import Reply, failed, gpu_setup, locate, remembered, source_digest
from eagle3pipe.preflight.pace import answers_first
from eagle3pipe.preflight.training import draft_inputs, has_begun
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
def _scratch(case: PreflightContext) -> Iterator[Path]:
    """A folder on the disk that the real checkpoints will go to."""
    try:
        (case.settings.run_dir / SCRATCH).mkdir()
        yield case.settings.run_dir / SCRATCH
    finally:
        clear_rehearsal(case.settings.run_dir)


def check_train_step(case: PreflightContext) -> Finding:
    case.require_the_machine()
    settings, cards, torch = case.settings, case.train_cards, own_torch()
    on_gpus = bool(cards and torch and torch.cuda)
    if not on_gpus and not settings.preflight.rehearse:
        raise CannotRun("Training runs on the CPU, where it is rehearsed only with preflight.rehearse=true.")
    if has_begun(case):
        raise CannotRun("The real training has begun, and goes on from its checkpoint.")

    def step() -> Finding:
        if case.holders(cards):
            raise CannotRun("Our resident engine fills the GPUs.")
        with _scratch(case) as scratch:
            try:
                last = trainer.rehearse(settings, case.target, scratch, partial(_wait, case))
            except Explained as failure:
                log = trainer.training_folder(scratch) / "train.log"
                output = Reply(1, log.read_text(errors="replace") if log.exists() else "")
                fix = "Change the train or draft setting that the message names, or repair what it names."
                return failed(case, "train_step", output, f"Training on random states fails. {failure}", fix)
        if on_gpus and last["device"] == "cpu":
            return Finding("fail", "torch cannot use the GPUs, and would train on the CPU.", "See `driver`.")
        ranks = counted(settings.train.nproc, "rank") + " of this node" * (settings.train.nnodes > 1)
        return Finding(
            "pass",
            f"A step of {last['longest_step']:,} tokens runs on {last['device']}, with {ranks} of up to "
            f"{show_bytes(last['memory_bytes'])}. A checkpoint is saved and resumed.",
        )

    train = settings.train.without("epochs", "max_steps", "lr", "warmup", "seed", "checkpoint_every")
    inputs = [draft_inputs(case), train, settings.data.max_length, gpu_setup(case, case.train_env)]
    return remembered("train_step", inputs, step)


def _wait(case: PreflightContext, ranks: TrainerProcess) -> str:
    deadline = case.probe_deadline()
    while (reply := ranks.wait(0)) is None:
        case.pause(deadline)
    return reply


def check_rehearsal(case: PreflightContext) -> Finding:
    case.require_the_machine()
    settings = case.settings
    if settings.engine.backend != "vllm":
        raise CannotRun("It is for engine.backend=vllm; the embedded engine loads in seconds.")

    def rehearse() -> Finding:
        if case.attached or case.holders(case.engine_cards):
            raise CannotRun("Our resident engine fills the GPUs.")
        with _scratch(case) as scratch:
            return _rehearse_servers(*_cut_down(settings, case.target, scratch), plain)

    plain = False
    with suppress(Refusal, CannotRun):  # for `plan` to report
        plain = answers_first(case)
    installed = locate(case, engine_python(settings.engine), case.engine_env, [])["installed"]
    requests = [settings.data.temperature, settings.data.top_p, settings.engine.fixed_concurrency, plain]
    software = [installed, source_digest("engine"), gpu_setup(case, case.engine_env)]
    return remembered(
        "rehearsal", [case.launch.command, case.target.fingerprint, requests, software], rehearse
    )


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


def _rehearse_servers(settings: Settings, target: Target, plain: bool) -> Finding:
    started, came_up = time.monotonic(), f"vLLM started with {_LAYERS} layers of dummy weights"
    try:
        for answering in [True] * plain + [False]:
            with taking_turns(settings, target, answering, counted=False) as resident:
                try:
                    run_async(_make_requests(resident, settings, target))
                except (RequestFailed, EngineLost, TimeoutError) as error:
                    if isinstance(error.__cause__, BadValues):  # dummy weights promise nothing about values
                        message = f"{came_up}, but {error}, so the canary's requests were not rehearsed."
                        return Finding("warn", message, "If the real weights do the same, try other kernels.")
                    raise _why_requests_failed(resident, error) from error
    except StageFailure as failure:
        return Finding("fail", str(failure), f"The real load would fail alike. See {failure.log}.")
    return Finding(
        "pass",
        f"{came_up}, {'first as a plain server, ' * plain}and gave the states of the longest sample, a full "
        f"batch and the canary's requests in {show_duration(time.monotonic() - started)}.",
    )


def _why_requests_failed(resident: Resident, error: Exception) -> StageFailure:
    if isinstance(error, TimeoutError):
        return StageFailure(
            "The engine started, and gave no answer in preflight.probe_timeout.", log=resident.log
        )
    if isinstance(error, RequestFailed) and healthy(resident.url):
        return StageFailure(f"The engine started, and a request failed: {error}.", log=resident.log)
    resident.await_last_words()
    return why_it_died(resident.log, "The engine died at its first requests")


async def _make_requests(resident: Resident, settings: Settings, target: Target) -> None:
    """Tokens and shapes are checked. What the canary makes of the values means nothing here."""
    import torch

    data, width, probe = settings.data, target.hidden_size, load_chat(settings.model, target).probe
    longest = list(islice(cycle(probe[1]), max(data.max_length - canary.ANSWER_TOKENS, 1)))
    prompts = [longest[: 4 + number % 60] for number in range(settings.engine.fixed_concurrency)]
    head = Head(torch.ones(width), torch.ones(width).expand(target.vocab_size, width), target.norm_eps)
    layout = target.layout(settings.model.layer_ids)
    likeness = StateTolerance.of(target, layout.layer_ids, settings.engine.min_cosine)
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
            await canary.Canary(head, likeness).examine(client, few, [], data.temperature, data.top_p)
