"""Checks of what surrounds the job: its environment variables, its ports and the hand-over folder."""

import fcntl
import math
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from eagle3pipe.preflight.checks.model import existing_parent
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import Finding
from eagle3pipe.system.processes import LOOPBACK
from eagle3pipe.system.units import show_bytes

# Each variable, the value that does harm, and the harm.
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


def check_environment(context: PreflightContext) -> Iterator[Finding]:
    if context.needs_engine:
        yield from _harmful_variables(context, context.engine_env)
    if context.will("train"):
        yield from _harmful_variables(context, context.train_env)
    if context.needs_vllm:
        yield from _harmful_to_vllm(context)
    yield Finding("pass", "No harmful environment variable is set.")


def _harmful_variables(context: PreflightContext, env: dict[str, str]) -> Iterator[Finding]:
    for name, value, harm in _SLOW:
        if env.get(name, "").upper() == value:
            yield Finding("warn", f"{name}={env[name]} {harm}, which is slow.", f"Unset {name}.")
    if inherited := ", ".join(name for name in _OF_A_LAUNCHER if name in env):
        message = f"A launcher has set {inherited}, but the run's processes need their own values."
        yield Finding("warn", message, f"Start the pipeline once, without torchrun; unset {inherited}.")
    if context.is_for_another_machine:
        return
    interfaces = sorted(psutil.net_if_stats())
    for name in LOOPBACK:
        wanted = tuple(env.get(name, "").lstrip("=").split(","))
        if not wanted[0].startswith("^") and not any(found.startswith(wanted) for found in interfaces):
            message = f"{name}={env[name]} names no network interface of this machine."
            yield Finding("fail", message, f"Unset {name}, or choose from {', '.join(interfaces)}.")


def _harmful_to_vllm(context: PreflightContext) -> Iterator[Finding]:
    settings = context.settings
    option = "expandable_segments:True"
    if option in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        message = (
            f"PYTORCH_CUDA_ALLOC_CONF has {option}, which vLLM refuses; the engine is started without it."
        )
        yield Finding("warn", message, "Move it to hardware.env if it is meant for training.")
    if option in context.engine_env.get("PYTORCH_ALLOC_CONF", ""):
        message = f"PYTORCH_ALLOC_CONF has {option}, which does not go with vLLM's connectors."
        yield Finding("warn", message, "Unset it, or set it to expandable_segments:False in engine.env.")
    ready = (settings.hardware.env | settings.engine.env).get("VLLM_ENGINE_READY_TIMEOUT_S", "")
    if ready.isdigit() and int(ready) < settings.engine.load_timeout:
        message = f"VLLM_ENGINE_READY_TIMEOUT_S={ready} lets vLLM give up a load before engine.load_timeout."
        yield Finding("warn", message, "Remove it from engine.env and hardware.env.")


def check_ports(context: PreflightContext) -> Iterator[Finding]:
    context.require_the_machine()
    wanted = [("The loopback address", "127.0.0.1", "0", "Bring the loopback interface up.")]
    train = context.settings.train
    if context.will("train") and train.nnodes > 1 and train.rendezvous:
        host, _, port = train.rendezvous.rpartition(":")
        fix = "Set train.rendezvous to an address of this node and a free port."
        wanted.append((f"train.rendezvous={train.rendezvous}", host, port, fix))
    for what, host, port, fix in wanted:
        try:
            socket.create_server((host, int(port))).close()
        except (OSError, OverflowError) as error:
            if not _held_by_this_run(int(port), context.settings.run_dir):
                cause = str(getattr(error, "strerror", error)).partition(" (")[0]
                yield Finding("fail", f"{what} cannot be listened on: {cause}.", fix)
    yield Finding("pass", "The ports that are needed are free.")


def _held_by_this_run(port: int, run_dir: Path) -> bool:
    """Whether a rank that a killed run of this folder left holds the port. Training ends such ranks."""
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == "LISTEN" and connection.laddr[1:] == (port,) and connection.pid:
                command = psutil.Process(connection.pid).cmdline()
                return any(word.startswith(f"{run_dir.resolve()}/checkpoints") for word in command)
    return False


def check_handover(context: PreflightContext) -> Finding:
    context.require_the_machine()
    engine = context.settings.engine
    folder = existing_parent(context.launch.handover or Path())
    fix = "Set engine.handover_dir to a folder on a local disk or in memory"
    try:
        with tempfile.NamedTemporaryFile(dir=folder) as writer, Path(writer.name).open() as reader:
            fcntl.flock(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(BlockingIOError):
                fcntl.flock(reader, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return Finding("fail", f"File locks in {folder} do not keep readers out.", f"{fix}.")
    except OSError as error:
        return Finding("fail", f"A file cannot be made and locked in {folder}: {error.strerror}.", f"{fix}.")

    sample = context.settings.data.max_length * context.captured.bytes_per_token
    requests = engine.concurrency or (math.inf if context.needs_vllm else engine.fixed_concurrency)
    most = max(sample, min(engine.handover_size, requests * sample))
    free = shutil.disk_usage(folder).free
    message = (
        f"{folder} has {show_bytes(free)} free, and requests in flight may put {show_bytes(most)} there."
    )
    if most <= free:
        return Finding("pass", f"{message} Locks work.")
    smaller = ", or lower engine.handover_size" if sample <= free else ""
    fix = f"{fix} with more room{smaller}. In Docker, raise --shm-size."
    # A small model's samples are seldom all of the greatest length.
    return Finding("fail" if context.needs_vllm or sample > free else "warn", message, fix)
