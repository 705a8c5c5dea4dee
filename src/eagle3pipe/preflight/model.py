"""Checks of the target's files, and of the settings that must suit them."""

import shutil
from pathlib import Path

from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding, refusals, some, worst
from eagle3pipe.preflight.model_size import weight_bytes
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import remove_broken_downloads
from eagle3pipe.system.units import counted, show_bytes
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import (
    check_tensor,
    needed_tensors,
    read_header,
    weight_map,
    weights_folder,
    weights_to_download,
)

_DIMENSIONS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "max_position_embeddings",
)


def check_model(case: PreflightContext) -> Finding:
    if not isinstance(case.resolution, Target):
        raise case.resolution
    target = case.target
    problems = [problem for key in _DIMENSIONS for problem in refusals(target.dimension, key)]
    if problems:
        return worst(problems)
    return Finding(
        "pass",
        f"{target.architecture or 'A model'} with {target.num_layers} layers of width {target.hidden_size} "
        f"and {target.vocab_size:,} tokens.",
    )


def download_bytes(case: PreflightContext) -> int | None:
    """What is still to be downloaded. With `engine.urls`, only the files of the three tensors are."""
    target = case.target
    whole = case.needs_engine or not case.settings.engine.urls
    missing = weights_to_download(target, whole) if case.will("fetch") or case.needs_engine else {}
    if all(missing.values()):
        return sum(missing.values())
    total = weight_bytes(target)
    return total and total * len(missing) // len(target.weight_files)


def existing_parent(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def check_weights(case: PreflightContext) -> Finding:
    target, folder = case.target, weights_folder(case.target)
    if target.local and not folder.is_dir():
        if case.attached and not case.will("fetch"):
            raise CannotRun("The model's folder is gone, but the resident engine holds the model.")
        return Finding(
            "fail", f"The model is needed, and {folder} is not on this machine.", "Set model.path."
        )
    tensors = weight_map(target)
    names = sorted(set(tensors.values()))
    if target.local and not case.needs_engine:
        names = sorted({file for _, file in needed_tensors(target).values()})
    absent = [name for name in names if name not in target.weight_files]
    damaged = [
        fault for name in names if (folder / name).exists() and (fault := _fault(folder / name, tensors))
    ]
    problems = []
    if absent:
        message = (
            f"{target.path} lacks {len(absent)} of its {counted(len(names), 'weight file')}: {some(absent)}."
        )
        problems.append(Finding("fail", message, "Download them again."))
    if damaged:
        problems.append(
            Finding("fail", f"{some(damaged)}.", "Delete the damaged files and download them again.")
        )
    size = download_bytes(case)
    if problems or size == 0:
        return worst(
            problems,
            f"All {len(names)} weight files are here and whole."
            if len(names) > 1
            else f"{names[0]} is here and whole.",
        )
    case.require_the_machine()
    if size is None:
        raise CannotRun("The hub does not give the size of the weights that are to be downloaded.")
    remove_broken_downloads(target.path)  # they would count against the disk
    free = shutil.disk_usage(existing_parent(folder)).free
    message = (
        f"{show_bytes(size)} are to be downloaded to {folder.parents[2]}, which has {show_bytes(free)} free."
    )
    if size > free:
        return Finding("fail", message, "Set HF_HUB_CACHE to a folder on a larger disk, or free some space.")
    return Finding("pass", message)


def _fault(path: Path, tensors: dict[str, str]) -> str | None:
    try:
        header = read_header(path)
    except Refusal as refusal:
        return refusal.cause.rstrip(".")
    lacking = next((name for name, file in tensors.items() if file == path.name and name not in header), None)
    return lacking and f"{path} lacks {lacking}, which the index places there"


def check_tensors(case: PreflightContext) -> Finding:
    target, problems = case.target, []
    try:
        weight_map(target)
    except Refusal:
        raise CannotRun("It needs the list of tensors; see `weights`.") from None
    needed = needed_tensors(target)
    for role, (name, file) in needed.items():
        try:
            entry = read_header(weights_folder(target) / file)[name]
        except (Refusal, KeyError):
            continue  # still to be downloaded, or reported by `weights`
        problems += refusals(check_tensor, target, role, name, entry)
    names = [name for name, _ in needed.values()]
    return worst(problems, f"Embedding, head and norm are {names[0]}, {names[1]} and {names[2]}.")


def check_layers(case: PreflightContext) -> Finding:
    layout = case.target.layout(case.settings.model.layer_ids)
    reads = f"The draft reads the inputs of layers {layout.draft_layers}"
    return Finding("pass", f"{reads} and learns from the output, {layout.last_layer}.")


def check_length(case: PreflightContext) -> Finding:
    length, most = case.settings.data.max_length, case.target.max_positions
    if length > most:
        message = f"data.max_length={length} is beyond the model's context of {most} tokens."
        return Finding("fail", message, f"Set data.max_length to {most} or less.")
    return Finding("pass", f"data.max_length={length} is within the model's context of {most} tokens.")


def check_tensor_parallel(case: PreflightContext) -> Finding:
    size, heads = case.settings.engine.tensor_parallel_size, case.target.num_heads
    kv_heads = case.target.text_config.get("num_key_value_heads") or heads

    def suits(width: int) -> bool:
        return heads % width == 0 and (kv_heads % width == 0 or width % kv_heads == 0)

    problems = []
    if not suits(size):
        which = f"{heads} attention heads" if heads % size else f"{kv_heads} key and value heads"
        good = [str(width) for width in range(1, max(size, 8) + 1) if suits(width)]
        choices = " or ".join(filter(None, [", ".join(good[:-1]), good[-1]]))
        message = f"engine.tensor_parallel_size={size} does not divide the model's {which}."
        problems.append(Finding("fail", message, f"Use {choices}."))
    if size > 1 and not case.needs_vllm:
        message = f"The embedded engine uses one device, whatever engine.tensor_parallel_size={size} says."
        problems.append(Finding("warn", message, "Set engine.backend=vllm to use several."))
    return worst(problems, f"engine.tensor_parallel_size={size} divides the {heads} attention heads.")
