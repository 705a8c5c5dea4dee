"""The target's weight files: where they are, and the three tensors that training needs from them."""

import json
import logging
import re
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from eagle3pipe.errors import Refusal
from eagle3pipe.files import FORMAT, atomic
from eagle3pipe.progress import track
from eagle3pipe.target.facts import Target, read_model_json

log = logging.getLogger(__name__)

INDEX_FILE = "model.safetensors.index.json"
_PREFIX = r"(?:(?:language_model|model)\.){0,3}"
_PATTERNS = {
    "embed_tokens": _PREFIX + r"embed_tokens\.weight",
    "lm_head": _PREFIX + r"lm_head\.weight",
    "norm": _PREFIX + r"norm\.weight",
}


def read_header(path: Path) -> dict[str, Any]:
    """The tensors that a safetensors file declares. Refuses a file that is not whole."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header: dict[str, Any] = json.loads(file.read(min(length, size, 2**27)))
        header.pop("__metadata__", None)
        expected = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except FileNotFoundError as error:
        raise Refusal(f"{path} is missing. Download it again.") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"{path} is not a safetensors file (a git-lfs pointer?). Download it again.") from error
    if size != expected:
        raise Refusal(f"{path} has {size} bytes, and its header promises {expected}. Download it again.")
    return header


def weight_map(target: Target) -> dict[str, str]:
    """Tensor name to file name."""
    if (target.folder / INDEX_FILE).exists():
        found = read_model_json(target.folder / INDEX_FILE, target.path).get("weight_map")
        if not isinstance(found, dict):
            raise Refusal(f"{INDEX_FILE} of {target.path} has no weight_map. Download it again.")
        return found
    if "model.safetensors" not in target.weight_files:
        raise Refusal(
            f"{target.path} has neither model.safetensors nor {INDEX_FILE}. "
            "Only safetensors weights are read; convert the model, or choose another."
        )
    if target.local or not missing_weights(target):
        names = list(read_header(weights_folder(target) / "model.safetensors"))
    else:
        import huggingface_hub as hub

        about = hub.parse_safetensors_file_metadata(
            target.path, "model.safetensors", revision=target.revision
        )
        names = list(about.tensors)
    return dict.fromkeys(names, "model.safetensors")


def needed_tensors(target: Target) -> dict[str, tuple[str, str]]:
    """`embed_tokens`, `lm_head` and `norm`, each to its name in the checkpoint and its file."""
    files, found = weight_map(target), {}
    for role, pattern in _PATTERNS.items():
        names = [name for name in files if re.fullmatch(pattern, name)]
        if len(names) == 1:
            found[role] = (names[0], files[names[0]])
        elif role == "lm_head" and not names and target.text_config.get("tie_word_embeddings", True):
            found[role] = found["embed_tokens"]
        else:
            raise Refusal(
                f"{target.path} has {len(names)} tensors that could be its {role}.weight, and training needs "
                "exactly one. model.path must be a whole decoder-only model of the Llama kind."
            )
    return found


def weights_folder(target: Target) -> Path:
    """The folder that an engine loads, once `missing_weights` is empty."""
    if target.local:
        return Path(target.path)
    from huggingface_hub import constants

    repository = "models--" + target.path.replace("/", "--")
    return Path(constants.HF_HUB_CACHE) / repository / "snapshots" / target.revision


def missing_weights(target: Target) -> dict[str, int]:
    """The weight files that are not on this machine, with their sizes."""
    folder = weights_folder(target)
    return {name: size for name, size in target.weight_files.items() if not (folder / name).exists()}


def download_weights(target: Target, whole: bool = True) -> Path:
    """Make `weights_folder` complete, or just enough for `copy_tensors`. A broken download resumes."""
    folder = weights_folder(target)
    if target.local:
        if not folder.is_dir():
            raise Refusal(f"The model is needed now, and {folder} is not on this machine. Set model.path.")
        return folder
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    ours = {"target.json", target.tensors.name}
    small = {path.name: 0 for path in target.folder.iterdir() if path.is_file() and path.name not in ours}
    missing = {name: 0 for name in small if not (folder / name).exists()} | missing_weights(target)
    total = sum(target.weight_files.values())
    if not whole:
        needed = {file for _, file in needed_tensors(target).values()}
        missing = {name: size for name, size in missing.items() if name in needed}
        total = sum(missing.values())
    if not missing:
        return folder

    def download(name: str) -> int:
        hub.hf_hub_download(target.path, name, revision=target.revision)
        return missing[name]

    # Unlike an executor's, these threads are not waited for at exit, so Ctrl-C is prompt.
    with (
        ThreadPool(8) as pool,
        track("download", total / 1e6, "MB", (total - sum(missing.values())) / 1e6) as progress,
    ):
        for size in pool.imap_unordered(download, missing):
            progress.advance(size / 1e6)
    return folder


def copy_tensors(target: Target) -> None:
    """Write `target.tensors`, after which training needs nothing but the run folder."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    folder, tensors = weights_folder(target), {}
    for role, (name, file) in needed_tensors(target).items():
        with safe_open(folder / file, "pt") as weights:
            tensor = weights.get_tensor(name).clone()
        shape = (target.hidden_size,) if role == "norm" else (target.vocab_size, target.hidden_size)
        if tensor.shape != shape or tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise Refusal(
                f"{name} of {target.path} is {tensor.dtype} {list(tensor.shape)}, and an unquantized "
                f"{list(shape)} is needed. Use a checkpoint that leaves embedding and head unquantized."
            )
        tensors[role] = tensor
    if str(target.text_config.get("model_type")).startswith(("gemma", "qwen3_next", "qwen3_5")):
        tensors["norm"] = tensors["norm"].float() + 1  # these store the multiplier less one
    with atomic(target.tensors) as temporary:
        save_file(tensors, temporary, {"format": "pt", "eagle3pipe_format": str(FORMAT)})
        temporary.chmod(0o644)
