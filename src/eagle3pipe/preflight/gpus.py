"""Checks of the GPUs: whether there are enough of the right kind, and who else holds them."""

from dataclasses import replace

from eagle3pipe.preflight.cards import Gpu, show_version
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding, refused, worst
from eagle3pipe.store.record import loads_of
from eagle3pipe.system.units import counted, show_bytes
from eagle3pipe.target.facts import Target

_BFLOAT16 = (8, 0)


def check_gpus(case: PreflightContext) -> Finding:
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


def _show(cards: list[Gpu]) -> str:
    kinds = [(card.name, card.capability, card.memory) for card in cards]
    parts = [
        f"{kinds.count((name, capability, memory))} x {name} (capability {show_version(capability)}"
        + (f", {show_bytes(memory)})" if memory else ")")
        for name, capability, memory in dict.fromkeys(kinds)
    ]
    return ", ".join(parts) or "no GPU"


def _too_few(case: PreflightContext) -> list[Finding]:
    settings, problems = case.settings, []
    if case.needs_vllm and not case.vllm_on_cpu:
        have, need = len(case.engine_cards), case.engine_width
        if have < need:
            message = f"vLLM needs {counted(need, 'GPU')}, and finds {have or 'none'}."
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


def _conflicts(case: PreflightContext) -> list[Finding]:
    """Engines of ours that are in the way: one with other settings, or this run's own during training."""
    settings, problems = case.settings, []
    for other in case.holders(case.engine_cards + case.train_cards):
        ours = other in (case.attached, case.answering)
        if other.server.alive and not ours and isinstance(case.resolution, Target):
            blocks = case.extracts_here and not case.attached and other in case.holders(case.engine_cards)
            if blocks or other.id not in loads_of(settings.run_dir):  # else this run stops it
                problems.append(replace(refused(other.in_the_way()), status="fail" if blocks else "warn"))
    stays = settings.engine.keep or (settings.shards.disk_budget is not None and settings.runs_together)
    if stays and case.needs_vllm and case.extracts_here and set(case.engine_cards) & set(case.train_cards):
        message = "vLLM is to stay on the GPUs that training needs, and leaves little of their memory."
        fix = "Separate engine.devices from train.devices, or unset engine.keep and shards.placement."
        problems.append(Finding("warn", message, fix))
    return problems
