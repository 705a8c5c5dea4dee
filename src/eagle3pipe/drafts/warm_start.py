"""`train.init_from`: a stored draft of any kind to start from.

Only JSON and safetensors are read, so nothing in a stranger's draft can run.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.kind import Shape
from eagle3pipe.drafts.kinds import KINDS, kind_reading, shape_of
from eagle3pipe.drafts.stored import read_layer_ids
from eagle3pipe.drafts.tensor_names import CHOSEN, EMBEDDING, HEAD, OFFSETS
from eagle3pipe.errors import Refusal
from eagle3pipe.files import file_digest, fingerprint, read_if_whole, write_json
from eagle3pipe.hub import download, hub_errors
from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors, read_header

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

RECORD_FILE = "init_from.json"  # in the run folder
_WEIGHTS = "model*.safetensors"


@dataclass(frozen=True)
class WarmStart:
    source: str  # as the user wrote it
    commit: str | None  # on the hub
    digest: str  # of the contents
    config: dict[str, Any]
    files: dict[str, list[int]]  # weight files; for local ones, the size and time when they were hashed

    def _refusal(self, problem: str, fix: str = "Choose a draft that was made for this target.") -> Refusal:
        return Refusal(f"train.init_from={self.source} cannot be used: {problem}.", fix)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise self._refusal(refusal.cause.rstrip("."), refusal.fix) from refusal

    def layer_ids(self, target: Target) -> list[int]:
        with self._named():
            return read_layer_ids(self.config, target)

    def shape(self, target: Target) -> Shape:
        with self._named():
            shape: Shape = kind_reading(self.config).read_shape(self.config, target)
        return shape

    def check_layers(self, layer_ids: list[int], target: Target) -> None:
        own = self.layer_ids(target)
        if own != layer_ids:
            raise self._refusal(
                f"it reads layers {own}, as vLLM counts them, and model.layer_ids is {layer_ids}",
                "Leave model.layer_ids unset, or set it to the draft's.",
            )

    def weights(self, target: Target) -> tuple[dict[str, Tensor], list[int]]:
        """Its weights under its kind's own names, and the rising ids of its head's rows."""
        import torch
        from safetensors.torch import load_file

        from eagle3pipe.drafts.vocabulary import mapped_ids

        shape = self.shape(target)
        stored: dict[str, Tensor] = {}
        for path in map(self._path, self.files):
            read_header(path)
            stored |= KINDS[shape.kind].own_names(load_file(path))
        try:
            ids = mapped_ids(stored, shape.vocab_size, target.vocab_size)
        except ValueError as error:
            raise self._refusal(str(error), "Download it again, or choose another.") from error
        weights = {}
        for name, size in shape.tensors(target.hidden_size).items():
            if name == HEAD and name not in stored:  # it shares the target's
                continue
            if name not in stored or stored[name].shape != size:
                found = f"has shape {list(stored[name].shape)}" if name in stored else "is missing"
                raise self._refusal(f"its {name} {found}, and its config.json promises {list(size)}")
            if stored[name].element_size() < 2 or not stored[name].isfinite().all():
                raise self._refusal(f"its {name} is quantized or not finite", "Choose an unquantized draft.")
            weights[name] = stored.pop(name)
        if unused := stored.keys() - {EMBEDDING, OFFSETS, CHOSEN}:
            raise self._refusal(f"its config.json has no place for {', '.join(sorted(unused))}")
        if EMBEDDING in stored and target.has_tensors:  # preflight comes before the fetch stage
            theirs = TargetTensors.load(target).embedding
            if not torch.equal(stored[EMBEDDING].bfloat16(), theirs.bfloat16()):
                log.warning("%s has an embedding of its own; training uses the target's.", self.source)
        if HEAD in weights and ids != sorted(ids):
            weights[HEAD] = weights[HEAD][torch.tensor(ids).argsort()]
        return weights, sorted(ids)

    def _path(self, name: str) -> Path:
        if self.commit is None:
            return Path(self.source).expanduser() / name
        return download(self.source, name, self.commit)


def layer_ids_of(
    init_from: str | None, target: Target, run_dir: Path, chosen: list[int] | None = None
) -> list[int] | None:
    """The three layers to extract: the warm start's if there is one, else `chosen` (model.layer_ids).

    Refuses a draft that does not fit the target, or that reads other layers than the chosen.
    """
    if init_from is None:
        return chosen
    warm = find_warm_start(init_from, run_dir)
    warm.shape(target)
    if chosen is not None:
        warm.check_layers(chosen, target)
    return warm.layer_ids(target)


def find_warm_start(source: str, run_dir: Path) -> WarmStart:
    """A hub draft is resolved once for a run folder. A local one is looked at whenever it is there."""
    record = run_dir / RECORD_FILE
    known = (read_if_whole(record) or {}).get("drafts", {})
    earlier = WarmStart(**known[source]) if source in known else None
    folder = Path(source).expanduser()
    if folder.is_dir():
        found = _from_folder(source, folder, earlier)
    elif earlier is not None:
        return earlier
    elif folder.exists() or source.startswith((".", "/", "~")) or source.count("/") != 1:
        raise Refusal(f"train.init_from={source} is not a folder.", "Give the draft's folder, or its hub id.")
    else:
        found = _from_hub(source)
    if found != earlier:
        write_json(record, {"drafts": {**known, source: asdict(found)}})
    return found


def _from_folder(source: str, folder: Path, earlier: WarmStart | None) -> WarmStart:
    config = _read_config(source, folder / "config.json")
    paths = [folder / name for name in _weight_files(source, [path.name for path in folder.iterdir()])]
    for path in paths:
        read_header(path)
    files = {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in paths}
    if earlier is not None and (earlier.config, earlier.files) == (config, files):
        return earlier
    return WarmStart(source, None, fingerprint([config, *map(file_digest, paths)]), config, files)


def _from_hub(source: str) -> WarmStart:
    import huggingface_hub as hub

    with hub_errors(
        f"train.init_from={source} is not a local folder, and the hub did not give it",
        "Check the name and the network, or give a folder that holds the draft.",
    ):
        config = Path(hub.hf_hub_download(source, "config.json"))
        commit = config.parent.name
        if hub.constants.HF_HUB_OFFLINE:
            names = [path.name for path in config.parent.iterdir()]
        else:
            names = [file.rfilename for file in hub.model_info(source, revision=commit).siblings or []]
    files: dict[str, list[int]] = {name: [] for name in _weight_files(source, names)}
    return WarmStart(source, commit, fingerprint([source, commit]), _read_config(source, config), files)


def _weight_files(source: str, names: list[str]) -> list[str]:
    found = sorted(name for name in names if fnmatch(name, _WEIGHTS) and "/" not in name)
    if not found:
        raise Refusal(
            f"train.init_from={source} has no model.safetensors.",
            "Pickled weights such as pytorch_model.bin can run code and are never read; if you trust them, "
            "convert them to safetensors.",
        )
    return found


def _read_config(source: str, path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(
            f"train.init_from={source} has no readable config.json ({error}).", "Give the draft's own folder."
        ) from error


def planned_shape(draft: DraftSettings, train: TrainSettings, target: Target, run_dir: Path) -> Shape:
    """The shape that will be trained."""
    if train.init_from is None:
        return shape_of(draft, target)
    return find_warm_start(train.init_from, run_dir).shape(target)
