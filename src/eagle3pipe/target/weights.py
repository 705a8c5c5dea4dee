"""The target's weight files: where they are, and the three tensors that training needs from them."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import FORMAT, atomic, remove, size_of
from eagle3pipe.system.hub import cache_folder, download, hub_errors, remove_broken_downloads
from eagle3pipe.system.progress import track
from eagle3pipe.target.facts import Target, read_model_json
from eagle3pipe.target.head import HeadRule, find_head_rule

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

INDEX_FILE = "model.safetensors.index.json"
FITTED = "norm_is_fitted"  # in the metadata of `target.tensors`, whose norm follows a HeadRule
_PREFIX = r"(?:(?:language_model|model)\.){0,3}"
_ROLES = ("embed_tokens", "lm_head", "norm")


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
        raise Refusal(f"{path} is missing.", "Download it again.") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refusal(
            f"{path} is not a safetensors file (a git-lfs pointer?).", "Download it again."
        ) from error
    if size != expected:
        raise Refusal(f"{path} has {size} bytes, and its header promises {expected}.", "Download it again.")
    return header


def weight_map(target: Target) -> dict[str, str]:
    """Tensor name to file name."""
    if (target.folder / INDEX_FILE).exists():
        found = read_model_json(target.folder / INDEX_FILE, target.path).get("weight_map")
        if not isinstance(found, dict):
            raise Refusal(f"{INDEX_FILE} of {target.path} has no weight_map.", "Download it again.")
        return found
    if "model.safetensors" not in target.weight_files:
        raise Refusal(
            f"{target.path} has neither model.safetensors nor {INDEX_FILE}.",
            "Download its weights there. If they are in another format than safetensors, convert them.",
        )
    if target.local or not missing_weights(target):
        names = list(read_header(weights_folder(target) / "model.safetensors"))
    else:
        import huggingface_hub as hub

        with hub_errors(f"The hub did not list the tensors of {target.path}", "Check the network."):
            about = hub.parse_safetensors_file_metadata(
                target.path, "model.safetensors", revision=target.revision
            )
        names = list(about.tensors)
    return dict.fromkeys(names, "model.safetensors")


def needed_tensors(target: Target, may_tie: bool = True) -> dict[str, tuple[str, str]]:
    """`embed_tokens`, `lm_head` and `norm`, each to its name in the checkpoint and its file."""
    files = weight_map(target)
    found = {}
    tied = may_tie and target.text_config.get("tie_word_embeddings", True)
    for role in _ROLES:
        names = [name for name in files if re.fullmatch(rf"{_PREFIX}{role}\..+", name)]
        if others := [name for name in names if not name.endswith(f"{role}.weight")]:
            raise Refusal(
                f"{target.path} has {', '.join(others)}, so its {role} is quantized or has a bias.",
                "Use a checkpoint whose embedding, head and final norm are one unquantized weight each.",
            )
        if len(names) == 1:
            found[role] = (names[0], files[names[0]])
        elif role == "lm_head" and not names and tied:
            found[role] = found["embed_tokens"]
        else:
            raise Refusal(
                f"{target.path} has {len(names)} tensors that could be its {role}.weight, and training "
                "needs exactly one.",
                "model.path must be a whole decoder-only model of the Llama kind.",
            )
    return found


def weights_folder(target: Target) -> Path:
    """The folder that an engine loads, once `missing_weights` is empty."""
    return Path(target.path) if target.local else cache_folder(target.path) / "snapshots" / target.revision


def missing_weights(target: Target) -> dict[str, int]:
    """The weight files that are not on this machine, with their sizes."""
    folder = weights_folder(target)
    return {name: size for name, size in target.weight_files.items() if not (folder / name).exists()}


def weights_to_download(target: Target, whole: bool) -> dict[str, int]:
    """The missing files; unless `whole`, only those that `copy_tensors` reads."""
    missing = {} if target.local else missing_weights(target)
    if whole or not missing:
        return missing
    needed = {file for _, file in needed_tensors(target).values()}
    return {name: size for name, size in missing.items() if name in needed}


def download_weights(target: Target, whole: bool = True) -> Path:
    """Make `weights_folder` complete, or just enough for `copy_tensors`. Finished files are kept."""
    folder = weights_folder(target)
    if target.local:
        if not folder.is_dir():
            raise Refusal(f"The model is needed now, and {folder} is not on this machine.", "Set model.path.")
        return folder
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    missing = weights_to_download(target, whole)
    total = sum((target.weight_files if whole else missing).values())
    if whole:
        missing |= {path.name: 0 for path in target.small_files if not (folder / path.name).exists()}
    if not missing:
        return folder

    fetch = partial(download, target.path, revision=target.revision)
    remove_broken_downloads(target.path)
    # Unlike an executor's, these threads are not waited for at exit, so Ctrl-C is prompt.
    with (
        ThreadPool(8) as pool,
        track("download", total / 1e6, "MB", (total - sum(missing.values())) / 1e6) as progress,
    ):
        # A file takes minutes, so its bytes count as they come. Otherwise a slow line would be a stall.
        blobs = cache_folder(target.path) / "blobs"
        before = size_of(blobs)
        fetching = pool.map_async(fetch, missing, 1)
        while not fetching.ready():
            fetching.wait(1)
            done = progress.done_at_start + (size_of(blobs) - before) / 1e6
            if done > progress.done:
                progress.update(done)
        fetching.get()
        progress.update(total / 1e6)
    return folder


def check_tensor(target: Target, role: str, name: str, entry: dict[str, Any]) -> None:
    """Refuse an embedding, head or norm of the wrong shape or dtype. `entry` is from its file's header."""
    shape = [target.hidden_size] if role == "norm" else [target.vocab_size, target.hidden_size]
    if entry["shape"] != shape or entry["dtype"] not in ("BF16", "F16", "F32"):
        raise Refusal(
            f"{name} of {target.path} is {entry['dtype']} {entry['shape']}, "
            f"and config.json implies a float {shape}.",
            "Use a checkpoint that matches its config and leaves embedding, head and norm unquantized.",
        )


def read_tensor(target: Target, role: str, rule: HeadRule) -> Tensor:
    """The embedding, head or norm, as training needs it."""
    from safetensors import safe_open

    name, file = needed_tensors(target, rule.may_tie)[role]
    check_tensor(target, role, name, read_header(weights_folder(target) / file)[name])
    with safe_open(weights_folder(target) / file, "pt") as weights:
        tensor = weights.get_tensor(name).clone()
    return rule.multiplier(tensor) if role == "norm" else tensor


def copy_tensors(target: Target, trust_remote_code: bool = False) -> None:
    """Write `target.tensors`, after which training needs nothing but the run folder."""
    rule = find_head_rule(target, trust_remote_code) or HeadRule()
    save_tensors(target, {role: read_tensor(target, role, rule) for role in _ROLES})


def save_tensors(target: Target, tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import save_file

    for left in target.folder.glob(".tmp*"):  # safetensors' own temporary file, if a kill met it
        remove(left)
    with atomic(target.tensors) as temporary:
        save_file(tensors, temporary, {"format": "pt", "eagle3pipe_format": str(FORMAT), FITTED: "true"})
        temporary.chmod(0o644)


@dataclass(frozen=True)
class TargetTensors:
    """The content of `target.tensors`."""

    embedding: Tensor  # [V, H]
    head: Tensor  # [V, H]
    norm: Tensor  # [H]

    @staticmethod
    def load(target: Target) -> TargetTensors:
        from safetensors.torch import load_file

        tensors = load_file(target.tensors)
        return TargetTensors(tensors["embed_tokens"], tensors["lm_head"], tensors["norm"])

    @property
    def dtype_name(self) -> str:
        """The type in which a server runs the target and its draft, as a config names it."""
        return str(self.embedding.dtype).removeprefix("torch.")

    def head_rows(self, token_ids: list[int]) -> Tensor:
        return self.head if len(token_ids) == len(self.head) else self.head[token_ids]
