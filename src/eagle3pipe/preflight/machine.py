"""Checks of what surrounds the job: its environment, ports, the hand-over folder, the user's servers."""

import asyncio
import fcntl
import math
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from eagle3pipe.engine.client import Client, RequestFailed
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding, worst
from eagle3pipe.preflight.model import existing_parent
from eagle3pipe.system.children import LOOPBACK
from eagle3pipe.system.errors import one_line
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.units import show_bytes

# Each variable, the values that do harm, and the harm.
_SLOW = [
    ("CUDA_LAUNCH_BLOCKING", "1", "makes every kernel wait for the one before"),
    ("TORCHDYNAMO_DISABLE", "1", "turns off the compiled kernels"),
    ("TORCH_COMPILE_DISABLE", "1", "turns off the compiled kernels"),
    ("TRITON_INTERPRET", "1", "runs Triton kernels in Python"),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "makes every allocation wait for the GPU"),
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL", "checks every collective on the CPU"),
    ("NCCL_DEBUG", "TRACE", "logs every collective"),
    ("VLLM_TRACE_FUNCTION", "1", "logs every Python call"),
]
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def check_environment(case: PreflightContext) -> Finding:
    problems = []
    for env in [case.engine_env] * case.needs_engine + [case.train_env] * case.will("train"):
        for name, value, harm in _SLOW:
            if env.get(name, "").upper() == value:
                problems.append(
                    Finding("warn", f"{name}={env[name]} {harm}, which is slow.", f"Unset {name}.")
                )
        if inherited := ", ".join(name for name in _OF_A_LAUNCHER if name in env):
            message = f"A launcher has set {inherited}, but the run's processes need their own values."
            problems.append(
                Finding("warn", message, f"Start the pipeline once, without torchrun; unset {inherited}.")
            )
        if not case.elsewhere:
            problems += _unknown_interfaces(env)
    if case.needs_vllm:
        problems += _harms_vllm(case)
    return worst(problems, "No harmful environment variable is set.")


def _unknown_interfaces(env: dict[str, str]) -> list[Finding]:
    interfaces, problems = sorted(psutil.net_if_stats()), []
    for name in LOOPBACK:
        wanted = tuple(env.get(name, "").lstrip("=").split(","))
        if not wanted[0].startswith("^") and not any(found.startswith(wanted) for found in interfaces):
            message = f"{name}={env[name]} names no network interface of this machine."
            problems.append(
                Finding("fail", message, f"Unset {name}, or choose from {', '.join(interfaces)}.")
            )
    return problems


def _harms_vllm(case: PreflightContext) -> list[Finding]:
    settings, problems = case.settings, []
    allocator = "expandable_segments:True"
    if allocator in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        message = (
            f"PYTORCH_CUDA_ALLOC_CONF has {allocator}, which vLLM refuses; the engine is started without it."
        )
        problems.append(Finding("warn", message, "Move it to hardware.env if it is meant for training."))
    if allocator in case.engine_env.get("PYTORCH_ALLOC_CONF", ""):
        message = f"PYTORCH_ALLOC_CONF has {allocator}, which does not go with vLLM's connectors."
        problems.append(
            Finding("warn", message, "Unset it, or set it to expandable_segments:False in engine.env.")
        )
    ready = (settings.hardware.env | settings.engine.env).get("VLLM_ENGINE_READY_TIMEOUT_S", "")
    if ready.isdigit() and int(ready) < settings.engine.load_timeout:
        message = f"VLLM_ENGINE_READY_TIMEOUT_S={ready} lets vLLM give up a load before engine.load_timeout."
        problems.append(Finding("warn", message, "Remove it from engine.env and hardware.env."))
    return problems


def check_ports(case: PreflightContext) -> Finding:
    case.require_the_machine()
    wanted = [("The loopback address", "127.0.0.1", "0", "Bring the loopback interface up.")]
    train = case.settings.train
    if case.will("train") and train.nnodes > 1 and train.rendezvous:
        host, _, port = train.rendezvous.rpartition(":")
        fix = "Set train.rendezvous to an address of this node and a free port."
        wanted.append((f"train.rendezvous={train.rendezvous}", host, port, fix))
    problems = []
    for what, host, port, fix in wanted:
        try:
            socket.create_server((host, int(port))).close()
        except (OSError, OverflowError) as error:
            if not _held_by_this_run(int(port), case.settings.run_dir):
                cause = str(getattr(error, "strerror", error)).partition(" (")[0]
                problems.append(Finding("fail", f"{what} cannot be listened on: {cause}.", fix))
    return worst(problems, "The ports that are needed are free.")


def _held_by_this_run(port: int, run_dir: Path) -> bool:
    """Whether a rank that a killed run of this folder left holds the port. Training ends such ranks."""
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == "LISTEN" and connection.laddr[1:] == (port,) and connection.pid:
                return any(
                    word.startswith(f"{run_dir.resolve()}/checkpoints")
                    for word in psutil.Process(connection.pid).cmdline()
                )
    return False


def check_handover(case: PreflightContext) -> Finding:
    case.require_the_machine()
    engine, length = case.settings.engine, case.settings.data.max_length
    folder = existing_parent(case.launch.handover or Path())
    fix = "Set engine.handover_dir to a folder on a local disk or in memory"
    try:
        with tempfile.NamedTemporaryFile(dir=folder) as writer, Path(writer.name).open() as reader:
            fcntl.flock(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(BlockingIOError):
                fcntl.flock(reader, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return Finding("fail", f"File locks in {folder} do not keep readers out.", f"{fix}.")
    except OSError as error:
        return Finding("fail", f"A file cannot be made and locked in {folder}: {error.strerror}.", f"{fix}.")
    sample, free = length * case.captured.bytes_per_token, shutil.disk_usage(folder).free
    flying = engine.concurrency or (math.inf if case.needs_vllm else engine.fixed_concurrency)
    most = max(sample, min(engine.handover_size, flying * sample))
    message = (
        f"{folder} has {show_bytes(free)} free, and requests in flight may put {show_bytes(most)} there."
    )
    if most > free:
        smaller = ", or lower engine.handover_size" if sample <= free else ""
        fix = f"{fix} with more room{smaller}. In Docker, raise --shm-size."
        # A small model's samples are seldom all of the greatest length.
        return Finding("fail" if case.needs_vllm or sample > free else "warn", message, fix)
    return Finding("pass", f"{message} Locks work.")


def check_servers(case: PreflightContext) -> Finding:
    async def ask_all() -> list[Finding]:
        length = case.settings.data.max_length
        return await asyncio.gather(*(_ask_server(url, length) for url in case.settings.engine.urls))

    findings = run_async(ask_all())
    if all(finding.status == "warn" for finding in findings):
        findings.append(Finding("fail", "No server in engine.urls is left to extract from."))
    return worst(findings)


async def _ask_server(url: str, length: int) -> Finding:
    """Extraction goes on without a server that is down, but stops at one that is set up wrongly."""
    try:
        async with Client(url, os.environ.get("VLLM_API_KEY"), timeout=20) as client, asyncio.timeout(10):
            model = await client.describe()
    except (RequestFailed, TimeoutError) as error:
        status = error.status if isinstance(error, RequestFailed) else None
        if status is None:
            return Finding(
                "warn",
                f"{url} does not answer ({one_line(error) or 'in 10 s'}).",
                "Start it, or correct engine.urls.",
            )
        if status in (401, 403):
            return Finding(
                "fail", f"{url} refuses our key.", "Set VLLM_API_KEY to the key that it was started with."
            )
        message = f"{url} answers /v1/models with status {status} and no model."
        return Finding("warn", message, "Wait for it to load, or correct engine.urls.")
    name, most = model["id"], model.get("max_model_len")
    if isinstance(most, int) and most < length:
        message = f"{url} takes {most} tokens, fewer than data.max_length={length}."
        return Finding("fail", message, "Restart it with a larger --max-model-len, or lower data.max_length.")
    return Finding("pass", f"{url} serves {name}.")
