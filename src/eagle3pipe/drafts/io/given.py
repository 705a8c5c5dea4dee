"""A stored draft of any kind that the user names, as a folder or a hub id: to start from, or to measure.

Only JSON and safetensors are read, so nothing in a stranger's draft can run.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.eagle3.draft import CONFIG_FILE, WEIGHTS_FILE, Draft, DraftSpec, assemble
from eagle3pipe.drafts.eagle3.kinds import kind_reading, shape_of
from eagle3pipe.drafts.eagle3.layer_ids import disagreement, read_layer_ids
from eagle3pipe.drafts.eagle3.shape import CHOSEN, EMBEDDING, HEAD, OFFSETS, Shape, our_name
from eagle3pipe.drafts.eagle3.window import with_window
from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import file_digest, fingerprint, read_if_whole, write_json
from eagle3pipe.system.hub import download, hub_errors
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import INDEX_FILE, TargetTensors, read_header

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

RECORD_FILE = "init_from.json"  # in the run folder, for every draft that was named there
SEEN_FILE = "trained_on.json"  # in a draft's folder
INIT_FROM, BASELINE = "train.init_from", "evaluate.baseline"
_OF_A_TRAINING = ("optimizer", "scheduler", "training")  # files that a checkpoint has beside the weights
_IDLE_NORM = "input_norm.weight"  # vLLM drops it unless the config asks for that norm


@dataclass(frozen=True)
class GivenDraft:
    source: str  # as the user wrote it
    commit: str | None  # on the hub
    digest: str  # of the contents
    config: dict[str, Any]
    files: dict[str, list[int]]  # weight files; for local ones, the size and time when they were hashed
    title: str = field(compare=False)  # for messages, with the setting that names it
    is_ours: bool = False  # it can tell which sessions it has seen

    def _refusal(self, problem: str, fix: str = "Choose a draft that was made for this target.") -> Refusal:
        return Refusal(f"{self.title} cannot be used: {problem}.", fix)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise self._refusal(refusal.cause.rstrip("."), refusal.fix) from refusal

    def layer_ids(self, target: Target) -> list[int]:
        with self._named():
            return read_layer_ids(self.config, target)

    def layer_doubt(self, target: Target) -> str | None:
        """A sentence, if the servers would not take the same layers from its config."""
        doubt = disagreement(self.config, target)
        return doubt and f"{self.title}: {doubt}."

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
        """Its weights to train on, under our tensor names, and the rising token ids of its head's rows."""
        import torch

        weights, ids = self._read(target)
        own = weights.pop(EMBEDDING, None)
        if own is not None and target.has_tensors:  # preflight comes before the fetch stage
            theirs = TargetTensors.load(target).embedding
            if not torch.equal(own.bfloat16(), theirs.bfloat16()):
                log.warning("%s has an embedding of its own; training uses the target's.", self.source)
        return weights, ids

    def check(self, target: Target) -> None:
        """Refuses a draft that could not be loaded."""
        self._read(target)

    def load(self, target: Target) -> Draft:
        """The draft as a server runs it: in the target's dtype, and with its own embedding if it has one."""
        weights, ids = self._read(target)
        spec = DraftSpec(self.shape(target), self.layer_ids(target), ids)
        tensors = spec.as_served(weights, TargetTensors.load(target))
        return Draft(self.config, assemble(spec.shape, tensors, target.max_positions))

    def _read(self, target: Target) -> tuple[dict[str, Tensor], list[int]]:
        import torch
        from safetensors.torch import load_file

        from eagle3pipe.drafts.eagle3.model import mapped_ids

        shape = self.shape(target)
        stored: dict[str, Tensor] = {}
        for path in map(self.path, self.files):
            read_header(path)
            for name, tensor in load_file(path).items():
                if ours := our_name(name):
                    stored[ours] = tensor
        try:
            ids = mapped_ids(stored, shape.vocab_size, target.vocab_size)
        except ValueError as error:
            raise self._refusal(str(error), "Download it again, or choose another.") from error
        weights = {}
        for name, size in shape.tensors(target.hidden_size).items():
            if name == HEAD and name not in stored:  # it shares the target's
                continue
            if name not in stored or stored[name].shape != size:
                has = f"has shape {list(stored[name].shape)}" if name in stored else "is missing"
                raise self._refusal(f"its {name} {has}, and its config.json promises {list(size)}")
            if stored[name].element_size() < 2 or not stored[name].isfinite().all():
                raise self._refusal(f"its {name} is quantized or not finite", "Choose an unquantized draft.")
            weights[name] = stored.pop(name)
        if unused := stored.keys() - {EMBEDDING, OFFSETS, CHOSEN, _IDLE_NORM}:
            raise self._refusal(f"its config.json has no place for {', '.join(sorted(unused))}")
        if EMBEDDING in stored:
            weights[EMBEDDING] = stored[EMBEDDING]
            found = list(stored[EMBEDDING].shape)
            if found != [target.vocab_size, target.hidden_size]:
                raise self._refusal(f"its embedding has shape {found}, which is not the target's")
            if not stored[EMBEDDING].isfinite().all():
                raise self._refusal("its embedding is not finite", "Download it again, or choose another.")
        if HEAD in weights and ids != sorted(ids):
            weights[HEAD] = weights[HEAD][torch.tensor(ids).argsort()]
        return weights, sorted(ids)

    def path(self, name: str) -> Path:
        """The local path of one of its files, which is downloaded if need be."""
        if self.commit is None:
            return Path(self.source).expanduser().resolve() / name
        return download(self.source, name, self.commit)


def find_draft(source: str, run_dir: Path, setting: str | None = None) -> GivenDraft:
    """A hub draft is resolved once for a run folder. A local one is looked at whenever it is there."""
    record = run_dir / RECORD_FILE
    title = f"{setting}={source}" if setting else f"The draft {source}"
    content = read_if_whole(record) or {}
    known = content.get("drafts", {})
    earlier = GivenDraft(**known[source], title=title) if source in known else None
    folder = Path(source).expanduser()
    if (folder / "run.json").exists():
        raise Refusal(f"{title} is a run folder.", f"Give one of its drafts, such as {folder / 'draft'}.")
    if folder.is_dir():
        found = _from_folder(source, title, folder, earlier)
    elif earlier is not None:
        return earlier
    elif folder.exists() or source.startswith((".", "/", "~")) or source.count("/") != 1:
        raise Refusal(f"{title} is not a folder.", "Give the draft's folder, or its hub id.")
    else:
        found = _from_hub(source, title)
    if found != earlier:
        stored = {name: value for name, value in asdict(found).items() if name != "title"}
        write_json(record, content | {"drafts": known | {source: stored}})
    return found


def still_holds(folder: Path, digest: str, config: dict[str, Any], files: dict[str, list[int]]) -> bool:
    """Whether a local draft is as it was found. Only files that were touched since are read."""
    try:
        return _from_folder("", "", folder, GivenDraft("", None, digest, config, files, "")).digest == digest
    except (Refusal, OSError):
        return False


def _from_folder(source: str, title: str, folder: Path, earlier: GivenDraft | None) -> GivenDraft:
    config = _read_config(title, folder / CONFIG_FILE)
    names = _weight_files(title, [path.name for path in folder.iterdir()], folder.joinpath)
    paths = [folder / name for name in names]
    for path in paths:
        read_header(path)
    files = {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in paths}
    is_ours = (folder / SEEN_FILE).exists() or (folder.resolve().parent.parent / "run.json").exists()
    if earlier is not None and (earlier.config, earlier.files) == (config, files):
        return replace(earlier, is_ours=is_ours)
    digest = fingerprint([config, *map(file_digest, paths)])
    return GivenDraft(source, None, digest, config, files, title, is_ours)


def _from_hub(source: str, title: str) -> GivenDraft:
    import huggingface_hub as hub

    with hub_errors(
        f"{title} is not a local folder, and the hub did not give it",
        "Check the name, the network and `hf auth login`, or give a folder that holds the draft.",
    ):
        config = Path(hub.hf_hub_download(source, CONFIG_FILE))
        commit = config.parent.name
        if hub.is_offline_mode():
            names = [path.name for path in config.parent.iterdir()]
        else:
            names = [file.rfilename for file in hub.model_info(source, revision=commit).siblings or []]
    weights = _weight_files(title, names, lambda name: download(source, name, commit))
    files: dict[str, list[int]] = {name: [] for name in weights}
    digest = fingerprint([source, commit])
    return GivenDraft(source, commit, digest, _read_config(title, config), files, title, SEEN_FILE in names)


def _weight_files(title: str, names: list[str], path_of: Callable[[str], Path]) -> list[str]:
    """The names of the weight files: all safetensors files, as in vLLM, unless an index lists them."""
    present = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    found = [name for name in present if not name.startswith(_OF_A_TRAINING)]
    if INDEX_FILE in names and present != [WEIGHTS_FILE]:
        listed = _read_config(title, path_of(INDEX_FILE)).get("weight_map")
        found = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else found
        if missing := [name for name in found if name not in present]:
            raise Refusal(f"{title} lacks {', '.join(missing)}, which its index lists.", "Download it again.")
    if not found:
        raise Refusal(
            f"{title} has no model.safetensors.",
            "Pickled weights such as pytorch_model.bin can run code and are never read; if you trust them, "
            "convert them to safetensors.",
        )
    return found


def _read_config(title: str, path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(
            f"{title} has no readable {path.name} ({error}).", "Give the draft's own folder."
        ) from error


def find_warm_start(source: str, run_dir: Path) -> GivenDraft:
    return find_draft(source, run_dir, INIT_FROM)


def planned_shape(
    draft: DraftSettings, train: TrainSettings, target: Target, run_dir: Path, lengths: Sequence[int] = ()
) -> Shape:
    """The shape that will be trained. An automatic window needs the `lengths` of the samples."""
    if train.init_from is None:
        return with_window(shape_of(draft, target), draft, train, lengths)
    own = find_warm_start(train.init_from, run_dir).shape(target)
    shape = with_window(own, draft, train, lengths)
    if own.window not in (None, shape.window):
        said = "%s=%s: draft.window replaces its window of %d; draft.window=auto keeps that."
        log.warning(said, INIT_FROM, train.init_from, own.window)
    return shape
