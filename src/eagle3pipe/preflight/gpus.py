"""Checks of the GPUs: how many, how large, and whether the installed builds can drive them."""

from contextlib import suppress
from pathlib import Path

import psutil

from eagle3pipe.engine.kv_cache import uses_mla
from eagle3pipe.errors import Refusal
from eagle3pipe.extraction.placement import runs_together
from eagle3pipe.preflight.builds import Torch, own_torch, read_kernels
from eagle3pipe.preflight.cards import Card, show_version
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import CannotRun, Finding, some, worst
from eagle3pipe.preflight.children import remembered
from eagle3pipe.preflight.model import weight_bytes
from eagle3pipe.target.facts import Target
from eagle3pipe.units import show_bytes

_BFLOAT16 = (8, 0)
_DEFAULT_SHARE = 0.9  # of each card, that vLLM takes
_WORKING_MEMORY = 3e9  # a guess at activations, CUDA graphs and communication buffers


def check_gpus(case: Case) -> Finding:
    hardware, machine = case.settings.hardware, case.machine
    problems = [*_too_few(case), *_conflicts(case)]
    if case.elsewhere and case.settings.until not in ("preflight", "prepare", "fetch"):
        here = _show(machine.cards)
        message = f"hardware={hardware.name} describes {_show(case.cards)}, and this machine has {here}."
        fix = "Use until=preflight to judge the job from here, or hardware=auto to run it here."
        problems.append(Finding("fail", message, fix))
    if machine.trouble and not case.elsewhere:
        fix = "Repair the driver; after an update it needs a reboot."
        problems.append(Finding("warn", f"nvidia-smi fails: {machine.trouble.rstrip('.')}.", fix))
    used = list(dict.fromkeys(case.engine_cards + case.train_cards))
    if old := [card for card in used if card.capability < _BFLOAT16]:
        message = f"{old[0].name} has capability {show_version(old[0].capability)}, and bfloat16 needs 8.0."
        problems.append(Finding("fail", message, "Choose newer cards with engine.devices and train.devices."))
    if not used:
        return worst(problems, "No GPU is used; the work runs on the CPU.")
    return worst(problems, f"{_show(used)}{', as described' if case.elsewhere else ''}.")


def _show(cards: list[Card]) -> str:
    kinds = [(card.name, card.capability, card.memory) for card in cards]
    parts = [
        f"{kinds.count((name, capability, memory))} x {name} (capability {show_version(capability)}"
        + (f", {show_bytes(memory)})" if memory else ")")
        for name, capability, memory in dict.fromkeys(kinds)
    ]
    return ", ".join(parts) or "no GPU"


def _too_few(case: Case) -> list[Finding]:
    settings, problems = case.settings, []
    if case.needs_vllm and not case.vllm_on_cpu:
        have, need = len(case.engine_cards), case.engine_width
        if have < need:
            message = f"vLLM needs {need} GPU{'s' * (need > 1)}, and finds {have or 'none'}."
            fix = (
                "Check engine.tensor_parallel_size, engine.devices and CUDA_VISIBLE_DEVICES."
                if case.cards
                else "Run it where the GPUs are, or judge it here with hardware=sm120x8 until=preflight."
            )
            problems.append(Finding("fail", message, fix))
    if 0 < (have := len(case.train_cards)) < settings.train.nproc:
        message = f"train.nproc={settings.train.nproc} needs as many GPUs, and training finds {have}."
        problems.append(
            Finding("fail", message, "Check train.nproc, train.devices and CUDA_VISIBLE_DEVICES.")
        )
    indices = {card.index for card in case.cards}
    for name, devices, needed in (
        ("engine", settings.engine.devices, case.needs_engine),
        ("train", settings.train.devices, case.will("train")),
    ):
        if needed and indices and not indices.issuperset(map(str, devices or [])):
            message = f"{name}.devices={devices} names a GPU that is not among the {len(indices)} here."
            problems.append(Finding("fail", message, f"Choose from 0 to {len(indices) - 1}."))
    return problems


def _conflicts(case: Case) -> list[Finding]:
    settings, problems = case.settings, []
    for other in case.holders(case.engine_cards + case.train_cards):
        if other.server.alive and other != case.attached and isinstance(case.resolution, Target):
            blocks = case.extracts_here and not case.attached and other in case.holders(case.engine_cards)
            if blocks or not (settings.run_dir / "loads" / other.id).exists():  # else this run stops it
                message = f"An engine with other settings holds the GPUs (pid {other.pid}, {other.model})."
                fix = "Repeat the settings that started it, or stop it with `eagle3pipe engine stop`."
                problems.append(Finding("fail" if blocks else "warn", message, fix))
    stays = settings.engine.keep or (settings.shards.disk_budget is not None and runs_together(settings))
    if stays and case.needs_vllm and case.extracts_here and set(case.engine_cards) & set(case.train_cards):
        message = "vLLM is to stay on the GPUs that training needs, and leaves little of their memory."
        fix = "Separate engine.devices from train.devices, or unset engine.keep and shards.placement."
        problems.append(Finding("warn", message, fix))
    return problems


def cache_bytes_per_token(target: Target, width: int) -> int:
    """On each GPU: the attention cache in bfloat16, and the captured states, which every rank keeps too."""
    config = target.text_config
    if uses_mla(target):
        values = config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)
    else:
        head = config.get("head_dim") or target.hidden_size // target.num_heads
        values = 2 * head * max((config.get("num_key_value_heads") or target.num_heads) // width, 1)
    return int(2 * values * target.num_layers + target.bytes_per_token)


def check_memory(case: Case) -> Finding:
    problems = []
    for card in case.train_cards:
        if card.memory and card.free is not None and card.free < card.memory / 2 and not case.holders([card]):
            message = f"Other processes leave {show_bytes(card.free)} of GPU {card.index} to training."
            problems.append(Finding("warn", message, "End them, or choose other cards with train.devices."))
    if case.attached:
        return worst(problems, "The resident engine already holds the model.")
    if not case.needs_engine:
        return worst(problems, "No other process crowds the GPUs that training uses.")
    weights = None
    with suppress(Refusal):
        weights = weight_bytes(case.target)
    if weights is None:
        raise CannotRun("The size of the weights is unknown; see `weights`.")
    if case.needs_vllm and not case.vllm_on_cpu:
        finding = _vllm_memory(case, weights)
    else:
        finding = _one_device_memory(case, weights)
    return worst(problems + [finding] * (finding.status != "pass"), finding.message)


def _one_device_memory(case: Case, weights: int) -> Finding:
    if case.engine_cards:
        card = case.engine_cards[0]
        where, room = f"GPU {card.index}", card.memory if case.holders([card]) else card.free
    else:
        where, room = "the host's memory", psutil.virtual_memory().total
    if room is None:
        raise CannotRun("nvidia-smi does not report this GPU's memory.")
    message = f"The weights take {show_bytes(weights)} of the {show_bytes(room)} available in {where}."
    if weights > room:
        return Finding("fail", message, "Use engine.backend=vllm on enough GPUs, or a smaller model.")
    return Finding("pass", message)


def _vllm_memory(case: Case, weights: int) -> Finding:
    cards, width = case.engine_cards, case.settings.engine.tensor_parallel_size
    if len(cards) < case.engine_width:
        raise CannotRun("It needs the engine's GPUs; see `gpus`.")
    if any(card.memory is None or card.free is None for card in cards):
        raise CannotRun("nvidia-smi does not report these GPUs' memory.")
    share = _number(case.option("--gpu-memory-utilization"), _DEFAULT_SHARE)
    length = int(_number(case.option("--max-model-len"), case.settings.data.max_length))
    stages = _number(case.option("--pipeline-parallel-size"), 1)
    held = max(weights / width / stages - _number(case.option("--cpu-offload-gb"), 0) * 2**30, 0)
    per_token = cache_bytes_per_token(case.target, width)
    room = share * min(card.memory or 0 for card in cards)
    spare = room - held - length * per_token
    message = (
        f"On each GPU, vLLM may use {show_bytes(room)}: {show_bytes(held)} for weights, and "
        f"{show_bytes(length * per_token)} for the attention cache and states of {length:,} tokens."
    )
    problems = []
    if spare < _WORKING_MEMORY:
        verdict = f" That is {show_bytes(-spare)} too much." if spare < 0 else " Little is left to work with."
        fix = "Use more GPUs, lower data.max_length, or raise --gpu-memory-utilization."
        problems.append(Finding("fail" if spare < 0 else "warn", message + verdict, fix))
    busy = [c for c in cards if (c.free or 0) < share * (c.memory or 0) and not case.holders([c])]
    if busy:
        listed = some([f"GPU {card.index} has {show_bytes(card.free or 0)}" for card in busy], 8)
        fix = (
            "End the processes that nvidia-smi lists (a killed server leaves workers), or set engine.devices."
        )
        problems.append(
            Finding("fail", f"vLLM needs {show_bytes(room)} free on each GPU, and {listed}.", fix)
        )
    fitting = max(room - held - _WORKING_MEMORY, 0) / per_token
    return worst(problems, f"{message} About {fitting:,.0f} tokens fit at once.")


def _number(text: str | None, otherwise: float) -> float:
    try:
        return float(text or otherwise)
    except ValueError:
        return otherwise


def _builds(case: Case) -> list[tuple[str, Torch, list[Card]]]:
    """The builds of torch that are to drive GPUs: whose each is, and its cards."""
    case.require_the_machine()
    users = [("vLLM's" if case.needs_vllm else "our", case.engine_torch, case.engine_cards)]
    users.append(("our", own_torch(), case.train_cards))
    found = [(whose, torch, cards) for whose, torch, cards in users if torch and cards]
    if not found:
        raise CannotRun("It needs a GPU and a torch to drive it; see `gpus`.")
    return found


def check_driver(case: Case) -> Finding:
    builds, machine, problems = _builds(case), case.machine, []
    if machine.cuda is None:
        raise CannotRun("nvidia-smi does not say which CUDA the driver supports.")
    supported = f"Driver {machine.driver} supports CUDA {show_version(machine.cuda)}"
    for whose, torch, _ in builds:
        if torch.cuda is None:
            message = f"There are GPUs, but {whose} torch {torch.version} has no CUDA and will use the CPU."
            problems.append(Finding("warn", message, "Install a CUDA build of torch."))
        elif torch.cuda > machine.cuda:
            # Within a major release only PTX kernels fail. vLLM has some, first used after the load.
            fatal = torch.cuda[0] > machine.cuda[0] or whose == "vLLM's"
            message = (
                f"{supported}, and {whose} torch {torch.version} was built for {show_version(torch.cuda)}."
            )
            fix = f"Upgrade the driver, or install builds for CUDA {show_version(machine.cuda)} or older."
            problems.append(Finding("fail" if fatal else "warn", message, fix))
    return worst(problems, f"{supported}, which covers the installed builds.")


def check_kernels(case: Case) -> Finding:
    libraries: dict[Path, set[tuple[int, int]]] = {}
    for whose, torch, cards in _builds(case):
        files = list(torch.folder.glob("lib/libtorch_cuda.so"))
        if whose == "vLLM's":
            files += [*case.vllm.source.glob("_C[._]*so"), *case.vllm.source.glob("_moe_C[._]*so")]
        for file in files:
            libraries.setdefault(file, set()).update(card.capability for card in cards)

    def read() -> Finding:
        problems, seen = [], []
        for file, capabilities in libraries.items():
            kernels = read_kernels(file)
            if not kernels.binary and not kernels.ptx:
                continue
            seen.append(file.name)
            for capability in sorted(c for c in capabilities if not kernels.native_to(c)):
                built = ", ".join(map(show_version, sorted(kernels.binary | kernels.ptx)))
                message = (
                    f"{file} has kernels for {built}, and none for capability {show_version(capability)}."
                )
                fix = f"Install a build that includes {show_version(capability)}."
                if kernels.compilable_for(capability):
                    problems.append(Finding("warn", f"{message} The driver has to compile older ones.", fix))
                else:
                    problems.append(Finding("fail", message, fix))
        if not seen:
            raise CannotRun("No CUDA kernels were found in the installed builds.")
        return worst(problems, f"These GPUs have kernels of their own in {some(seen)}.")

    stamps = [
        [str(f), f.stat().st_size, f.stat().st_mtime_ns, sorted(wanted)] for f, wanted in libraries.items()
    ]
    return remembered("kernels", stamps, read, slow=False)
