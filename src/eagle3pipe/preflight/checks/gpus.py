"""Checks of the GPUs: whether there are enough of the right kind, who else holds them, and their memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from eagle3pipe.engine.vllm_args import read_number
from eagle3pipe.plan.model_size import kv_bytes_per_token, rank_bytes, weight_bytes
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding
from eagle3pipe.preflight.hardware import Gpu, show_version
from eagle3pipe.store.record import loads_of
from eagle3pipe.system.errors import GpusTaken
from eagle3pipe.system.units import counted, short_list, show_bytes

PUT_OFF = "It is put off until the GPUs are free. The answers are written without them."

_BFLOAT16 = (8, 0)  # the first capability that has it
_DEFAULT_SHARE = 0.9  # of each GPU's memory, that vLLM takes
_CROWDED = 0.5  # for any other work, a GPU with less than this share free counts as taken
# For activations, CUDA graphs and communication buffers. The share fits reports of Kimi-K2.5 on SM120.
_WORKING_SHARE = 0.05
_LEAST_WORKING_BYTES = 3e9


def check_gpus(context: PreflightContext) -> Iterator[Finding]:
    settings, machine = context.settings, context.machine
    yield from _too_few(context)
    yield from _conflicts(context)
    if context.is_for_another_machine and settings.until not in ("preflight", "prepare", "fetch"):
        described = f"hardware={settings.hardware.name} describes {_show(context.gpus)}"
        fix = "Use until=preflight to judge the job from here, or hardware=auto to run it here."
        yield Finding("fail", f"{described}, and this machine has {_show(machine.gpus)}.", fix)
    if machine.trouble and not context.is_for_another_machine:
        fix = "Repair the driver; after an update it needs a reboot."
        yield Finding("warn", f"nvidia-smi fails: {machine.trouble.rstrip('.')}.", fix)
    used = list(dict.fromkeys(context.engine_gpus + context.train_gpus))
    if old := [gpu for gpu in used if gpu.capability < _BFLOAT16]:
        message = f"{old[0].name} has capability {show_version(old[0].capability)}, and bfloat16 needs 8.0."
        yield Finding("fail", message, "Choose newer cards with engine.devices and train.devices.")
    if used:
        yield Finding("pass", f"{_show(used)}{', as described' if context.is_for_another_machine else ''}.")
    else:
        yield Finding("pass", "No GPU is used; the work runs on the CPU.")


def _show(gpus: list[Gpu]) -> str:
    def kind(gpu: Gpu) -> str:
        memory = f", {show_bytes(gpu.memory)}" if gpu.memory else ""
        return f"{gpu.name} (capability {show_version(gpu.capability)}{memory})"

    return ", ".join(f"{count} x {name}" for name, count in Counter(map(kind, gpus)).items()) or "no GPU"


def _too_few(context: PreflightContext) -> Iterator[Finding]:
    engine, train = context.settings.engine, context.settings.train
    found = len(context.engine_gpus)
    if context.vllm_on_gpus and found < context.engine_ranks:
        message = f"vLLM needs {counted(context.engine_ranks, 'GPU')}, and finds {found or 'none'}."
        if context.gpus:
            fix = "Check engine.tensor_parallel_size, engine.devices and CUDA_VISIBLE_DEVICES."
        else:
            fix = "Run it where the GPUs are, or judge it here with hardware=sm120x8 until=preflight."
        yield Finding("fail", message, fix)
    found = len(context.train_gpus)
    if 0 < found < train.nproc:
        message = f"train.nproc={train.nproc} needs as many GPUs, and training finds {found}."
        yield Finding("fail", message, "Check train.nproc, train.devices and CUDA_VISIBLE_DEVICES.")
    indices = {gpu.index for gpu in context.gpus}
    for name, devices, needed in (
        ("engine", engine.devices, context.needs_engine),
        ("train", train.devices, context.will("train")),
    ):
        if needed and indices and not indices.issuperset(map(str, devices or [])):
            message = f"{name}.devices={devices} names a GPU that is not among the {len(indices)} here."
            yield Finding("fail", message, f"Choose from 0 to {len(indices) - 1}.")


def _conflicts(context: PreflightContext) -> Iterator[Finding]:
    """Engines of ours that are in the way: one with other settings, or this run's own during training."""
    settings = context.settings
    for other in context.residents_on(context.engine_gpus + context.train_gpus):
        is_ours = other in (context.loaded_engine, context.loaded_plain_server)
        if is_ours or not other.server.alive or not context.has_target:
            continue
        refusal = other.in_the_way()
        needs_load = context.extracts_here and not context.loaded_engine
        if needs_load and other in context.residents_on(context.engine_gpus):
            yield Finding("fail", refusal.cause, refusal.fix)
        elif other.id not in loads_of(settings.run_dir):  # else this run stops it
            yield Finding("warn", refusal.cause, refusal.fix)
    stays = settings.engine.keep or (settings.shards.disk_budget is not None and settings.runs_together)
    shared = set(context.engine_gpus) & set(context.train_gpus)
    if stays and shared and context.needs_vllm and context.extracts_here:
        message = "vLLM is to stay on the GPUs that training needs, and leaves little of their memory."
        fix = "Separate engine.devices from train.devices, or unset engine.keep and shards.placement."
        yield Finding("warn", message, fix)


def _vllm_share(context: PreflightContext) -> float:
    return read_number(context.vllm_option("--gpu-memory-utilization"), _DEFAULT_SHARE)


def busy_gpus(context: PreflightContext, gpus: list[Gpu], share: float = _CROWDED) -> list[Gpu]:
    """The GPUs on which other processes than our engines leave less than this share of the memory."""
    short = [gpu for gpu in gpus if gpu.memory and gpu.free is not None and gpu.free < share * gpu.memory]
    return [gpu for gpu in short if not context.residents_on([gpu])]


def _taken_gpus(context: PreflightContext) -> list[Gpu]:
    """The GPUs that the remaining stages need and other processes hold."""
    share = _vllm_share(context) if context.needs_vllm else _CROWDED
    taken = busy_gpus(context, context.engine_gpus, share) + busy_gpus(context, context.train_gpus)
    return list(dict.fromkeys(taken))


def waits_for_gpus(context: PreflightContext) -> bool:
    """Whether the server of `engine.answer_urls` still holds the GPUs, so that checks on them are put off."""
    taken = set(_taken_gpus(context)) if context.settings.engine.answer_urls else set()
    if not taken:
        return False
    return context.answers_due or (context.needs_vllm and not taken.isdisjoint(context.engine_gpus))


def require_free_gpus(context: PreflightContext) -> None:
    if taken := _taken_gpus(context):
        noun = "GPUs" if len(taken) > 1 else "GPU"
        indices = ", ".join(gpu.index for gpu in taken)
        raise GpusTaken(
            f"The answers are complete. The run now needs {noun} {indices}, which other processes hold.",
            "Stop your server, and repeat the command.",
        )


@dataclass(frozen=True)
class VllmMemory:
    """How vLLM divides the memory of each of its GPUs, in bytes."""

    total: float
    allowed: float  # by --gpu-memory-utilization
    weights: float
    fixed_cache: float  # by --kv-cache-memory-bytes, or else 0
    kv_per_token: int
    states_per_token: int  # every rank keeps the captured states

    @property
    def working(self) -> float:
        return max(_LEAST_WORKING_BYTES, _WORKING_SHARE * self.total)

    def cache_tokens(self, with_states: bool) -> float:
        cache = self.fixed_cache or max(self.allowed - self.weights - self.working, 0)
        return cache / (self.kv_per_token + self.states_per_token if with_states else self.kv_per_token)


def vllm_memory(context: PreflightContext) -> VllmMemory | None:
    """None unless our vLLM runs on GPUs whose memory is known."""
    total = min((gpu.memory or 0 for gpu in context.engine_gpus), default=0)
    if not (context.needs_vllm and total):
        return None
    ranks = context.settings.engine.tensor_parallel_size
    stages = read_number(context.vllm_option("--pipeline-parallel-size"), 1)
    offloaded = read_number(context.vllm_option("--cpu-offload-gb"), 0) * 2**30
    return VllmMemory(
        total=total,
        allowed=_vllm_share(context) * total,
        weights=max(rank_bytes(context.target, ranks) / stages - offloaded, 0),
        fixed_cache=read_number(context.vllm_option("--kv-cache-memory-bytes"), 0),
        kv_per_token=kv_bytes_per_token(context.target, ranks),
        states_per_token=context.captured.bytes_per_token,
    )


def check_memory(context: PreflightContext) -> Iterator[Finding]:
    if not waits_for_gpus(context):
        for gpu in busy_gpus(context, context.train_gpus):
            message = f"Other processes leave {show_bytes(gpu.free or 0)} of GPU {gpu.index} to training."
            yield Finding("warn", message, "End them, or choose other cards with train.devices.")
    if context.loaded_engine:
        yield Finding("pass", "The resident engine already holds the model.")
    elif not context.needs_engine:
        yield Finding("pass", "No other process crowds the GPUs that training uses.")
    elif (weights := weight_bytes(context.target)) is None:
        raise CannotRun("It needs the weight files' exact size; see `weights`.")
    elif context.vllm_on_gpus:
        yield from _fit_in_vllm(context)
    else:
        yield _fit_on_one_device(context, weights)


def _fit_on_one_device(context: PreflightContext, weights: int) -> Finding:
    if context.engine_gpus:
        gpu = context.engine_gpus[0]
        where = f"GPU {gpu.index}"
        will_be_free = context.residents_on([gpu]) or waits_for_gpus(context)
        room = gpu.memory if will_be_free else gpu.free
    else:
        where = "the host's memory"
        room = psutil.virtual_memory().total
    if room is None:
        raise CannotRun("nvidia-smi does not report this GPU's memory.")
    message = f"The weights take {show_bytes(weights)} of the {show_bytes(room)} available in {where}."
    if weights > room:
        return Finding("fail", message, "Use engine.backend=vllm on enough GPUs, or a smaller model.")
    return Finding("pass", message)


def _fit_in_vllm(context: PreflightContext) -> Iterator[Finding]:
    if len(context.engine_gpus) < context.engine_ranks:
        raise CannotRun("It needs the engine's GPUs; see `gpus`.")
    memory = vllm_memory(context)
    if memory is None:
        raise CannotRun("nvidia-smi does not report these GPUs' memory.")
    max_length = context.settings.data.max_length
    length = int(read_number(context.vllm_option("--max-model-len"), max_length))
    sample = length * (memory.kv_per_token + memory.states_per_token)
    if memory.fixed_cache:
        spare = memory.total - memory.weights - memory.fixed_cache
    else:
        spare = memory.allowed - memory.weights - sample

    message = (
        f"On each GPU, vLLM may use {show_bytes(memory.allowed)}: {show_bytes(memory.weights)} for weights, "
        f"and {show_bytes(sample)} for the attention cache and states of {length:,} tokens."
    )
    if 0 < memory.fixed_cache < sample:
        verdict = f"--kv-cache-memory-bytes gives that cache only {show_bytes(memory.fixed_cache)}."
        yield Finding("fail", f"{message} {verdict}", "Raise it, or remove it.")
    fix = "Use more GPUs, lower data.max_length, or raise --gpu-memory-utilization."
    if spare < 0:
        yield Finding("fail", f"{message} That is {show_bytes(-spare)} too much.", fix)
    elif spare < memory.working:
        yield Finding("warn", f"{message} Little is left to work with.", fix)
    busy = busy_gpus(context, context.engine_gpus, _vllm_share(context))
    if busy and not waits_for_gpus(context):
        listed = short_list([f"GPU {gpu.index} has {show_bytes(gpu.free or 0)}" for gpu in busy], 8)
        needs = f"vLLM needs {show_bytes(memory.allowed)} free on each GPU"
        fix = "End the processes that nvidia-smi lists (a killed server leaves workers)"
        yield Finding("fail", f"{needs}, and {listed}.", f"{fix}, or set engine.devices.")

    tokens = memory.cache_tokens(with_states=True)
    fitting = int(tokens // max_length)
    message += (
        f" The cache holds about {tokens:,.0f} tokens, or {counted(fitting, 'sequence')} of {max_length:,}."
    )
    concurrency = context.settings.engine.concurrency
    if concurrency and fitting < concurrency:
        message += f" Of engine.concurrency={concurrency} requests of that length, the others would wait."
    yield Finding("pass", message)
