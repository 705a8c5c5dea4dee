"""Checks of the target's files, of our code against the target's own, and of settings that must suit it."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from eagle3pipe.plan.model_size import kv_heads, weight_bytes
from eagle3pipe.preflight.cache import gpu_setup, remembered, stamp
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding, refusals
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import remove_broken_downloads
from eagle3pipe.system.units import counted, short_list, show_bytes
from eagle3pipe.target.facts import Target
from eagle3pipe.target.head import HeadRule, find_head_rule
from eagle3pipe.target.weights import (
    FITTED,
    check_tensor,
    missing_weights,
    needed_tensors,
    read_header,
    read_tensor,
    weight_map,
    weights_folder,
    weights_to_download,
)

DIMENSIONS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def check_model(context: PreflightContext) -> Iterator[Finding]:
    target = context.target_or_error
    if not isinstance(target, Target):
        raise target
    keys = (*DIMENSIONS, "max_position_embeddings")
    if problems := [problem for key in keys for problem in refusals(target.dimension, key)]:
        yield from problems
        return
    size = f"{target.num_layers} layers of width {target.hidden_size} and {target.vocab_size:,} tokens"
    yield Finding("pass", f"{target.architecture or 'A model'} with {size}.")


def check_weights(context: PreflightContext) -> Finding | list[Finding]:
    target = context.target
    folder = weights_folder(target)
    if target.local and not folder.is_dir():
        if context.loaded_engine and not context.will("fetch"):
            raise CannotRun("The model's folder is gone, but the resident engine holds the model.")
        message = f"The model is needed, and {folder} is not on this machine."
        return Finding("fail", message, "Set model.path.")
    if target.local and not context.needs_engine:
        names = sorted({file for _, file in needed_tensors(target).values()})
    else:
        names = sorted(set(weight_map(target).values()))
    if problems := list(_absent_or_damaged(target, names)):
        return problems

    size = download_bytes(context)
    if size == 0:
        subject = f"All {len(names)} weight files are" if len(names) > 1 else f"{names[0]} is"
        return Finding("pass", f"{subject} here and whole.")
    context.require_the_machine()
    if size is None:
        raise CannotRun("The hub does not give the size of the weights that are to be downloaded.")
    remove_broken_downloads(target.path)  # they would count against the disk
    free = shutil.disk_usage(existing_parent(folder)).free
    cache = folder.parents[2]
    message = f"{show_bytes(size)} are to be downloaded to {cache}, which has {show_bytes(free)} free."
    if size > free:
        return Finding("fail", message, "Set HF_HUB_CACHE to a folder on a larger disk, or free some space.")
    return Finding("pass", message)


def _absent_or_damaged(target: Target, names: list[str]) -> Iterator[Finding]:
    if absent := [name for name in names if name not in target.weight_files]:
        share = f"{len(absent)} of its {counted(len(names), 'weight file')}"
        yield Finding("fail", f"{target.path} lacks {share}: {short_list(absent)}.", "Download them again.")
    tensors = weight_map(target)
    paths = [weights_folder(target) / name for name in names]
    faults = [_damage(path, tensors) for path in paths if path.exists()]
    if damaged := list(filter(None, faults)):
        yield Finding("fail", f"{short_list(damaged)}.", "Delete the damaged files and download them again.")


def _damage(path: Path, tensors: dict[str, str]) -> str | None:
    try:
        header = read_header(path)
    except Refusal as refusal:
        return refusal.cause.rstrip(".")
    for name, file in tensors.items():
        if file == path.name and name not in header:
            return f"{path} lacks {name}, which the index places there"
    return None


def download_bytes(context: PreflightContext) -> int | None:
    """What is still to be downloaded. With `engine.urls`, only the files of the three tensors are."""
    if not (context.will("fetch") or context.needs_engine):
        return 0
    target = context.target
    missing = weights_to_download(target, context.needs_engine or not context.settings.engine.urls)
    if all(missing.values()):
        return sum(missing.values())
    total = weight_bytes(target)
    return total * len(missing) // len(target.weight_files) if total else None


def existing_parent(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def check_tensors(context: PreflightContext) -> Iterator[Finding]:
    target = context.target
    if not _lists_its_tensors(target):
        raise CannotRun("It needs the list of tensors; see `weights`.")
    needed = needed_tensors(target)
    for role, (name, file) in needed.items():
        try:
            entry = read_header(weights_folder(target) / file)[name]
        except (Refusal, KeyError):
            continue  # still to be downloaded, or reported by `weights`
        yield from refusals(check_tensor, target, role, name, entry)
    embedding, head, norm = (name for name, _ in needed.values())
    yield Finding("pass", f"Embedding, head and norm are {embedding}, {head} and {norm}.")


def _lists_its_tensors(target: Target) -> bool:
    return not refusals(weight_map, target)


def check_head(context: PreflightContext) -> Finding:
    """Runs the target's own code on a miniature, to see how it makes logits of its last state."""
    target = context.target
    trust_remote_code = context.settings.model.trust_remote_code
    stored = target.has_tensors and context.settings.redo != "fetch"

    def probe() -> Finding:
        rule = find_head_rule(target, trust_remote_code)
        if rule is None:
            return Finding(
                "warn",
                f"transformers cannot run {target.architecture or 'this model'}, so its final norm and head "
                "are taken to be like Llama's.",
                "None is needed: the canary holds them against the engine's log-probabilities.",
            )
        if not (stored and missing_weights(target)) and _lists_its_tensors(target):
            needed_tensors(target, rule.may_tie)
        if stored and _stored_norm_is_wrong(target, rule):
            return Finding(
                "fail",
                f"The final norm in {target.tensors} does not give the model's logits.",
                "Run once with redo=fetch and, if training has begun, once with redo=train. Shards stay.",
            )
        weight = "one plus its weight" if rule.offset else "its weight"
        scale = f", times {rule.scale:.4g}" if rule.scale != 1 else ""
        return Finding("pass", f"The logits are the head applied to an RMS norm with {weight}{scale}.")

    inputs = [target.fingerprint, trust_remote_code, stamp([target.tensors] if stored else [])]
    return remembered("head", inputs, probe, slow=False)


def _stored_norm_is_wrong(target: Target, rule: HeadRule) -> bool:
    """An earlier release may have stored the norm without fitting it to the model, and it is never redone."""
    import torch
    from safetensors import safe_open

    with safe_open(target.tensors, "pt") as tensors:
        if FITTED in tensors.metadata():
            return False
        stored = tensors.get_tensor("norm").float()
    if missing_weights(target):  # and a folder that only has to train must not need the hub
        raise CannotRun("The stored final norm can be checked only where the model's weights are.")
    return not torch.allclose(stored, read_tensor(target, "norm", rule).float())


def check_embedded(context: PreflightContext) -> Finding:
    target = context.target
    trust_remote_code = context.settings.model.trust_remote_code
    length = context.settings.data.max_length

    def probe() -> Finding:
        from eagle3pipe.engine.embedded.trial import find_fault

        name = target.architecture or "this model"
        if fault := find_fault(target, trust_remote_code, length):
            message = f"The embedded engine cannot run {name}. On a miniature of it: {fault}."
            return Finding("fail", message, "Set engine.backend=vllm.")
        message = f"On a miniature of {name}, the embedded engine computes what transformers does."
        return Finding("pass", message)

    devices = gpu_setup(context, context.engine_env) if context.engine_gpus else None  # a quantizer asks
    return remembered("embedded", [target.fingerprint, trust_remote_code, length, devices], probe, slow=False)


def check_layers(context: PreflightContext) -> Finding:
    layout = context.target.layout(context.settings.model.layer_ids)
    reads = f"The draft reads the inputs of layers {layout.draft_layers}"
    return Finding("pass", f"{reads} and learns from the output, {layout.last_layer}.")


def check_length(context: PreflightContext) -> Finding:
    length = context.settings.data.max_length
    most = context.target.max_positions
    if length > most:
        message = f"data.max_length={length} is beyond the model's context of {most} tokens."
        return Finding("fail", message, f"Set data.max_length to {most} or less.")
    return Finding("pass", f"data.max_length={length} is within the model's context of {most} tokens.")


def check_tensor_parallel(context: PreflightContext) -> Iterator[Finding]:
    size = context.settings.engine.tensor_parallel_size
    heads, key_heads = context.target.num_heads, kv_heads(context.target)

    def suits(ranks: int) -> bool:
        return heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)

    if not suits(size):
        which = f"{heads} attention heads" if heads % size else f"{key_heads} key and value heads"
        *smaller, largest = (str(ranks) for ranks in range(1, max(size, 8) + 1) if suits(ranks))
        choices = f"{', '.join(smaller)} or {largest}" if smaller else largest
        message = f"engine.tensor_parallel_size={size} does not divide the model's {which}."
        yield Finding("fail", message, f"Use {choices}.")
    if size > 1 and not context.needs_vllm:
        message = f"The embedded engine uses one device, whatever engine.tensor_parallel_size={size} says."
        yield Finding("warn", message, "Set engine.backend=vllm to use several.")
    yield Finding("pass", f"engine.tensor_parallel_size={size} divides the {heads} attention heads.")
