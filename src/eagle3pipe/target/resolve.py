"""From `model.path` to a Target in the run folder. No weights are downloaded or loaded."""

import logging
import re
import shutil
from contextlib import suppress
from pathlib import Path

import xxhash

from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import atomic, fingerprint, read_if_whole, read_json, size_of, write_json
from eagle3pipe.system.hub import download, hub_errors
from eagle3pipe.target.facts import SMALL_SUFFIXES, Target

log = logging.getLogger(__name__)

_DECIDES_STATES = re.compile(r"(generation_|hf_quant_)?config\.json|modeling_.*\.py|.*\.safetensors")
_MAY_BE_EMPTY = (".py", ".txt")
_PROBES = 16
_PROBE_BYTES = 4096


def resolve_target(model: ModelSettings, run_dir: Path) -> Target:
    """A hub model is resolved once for a run folder. A local one is looked at again whenever it is there."""
    folder = Path(model.path).expanduser()
    if folder.is_dir():
        return _pin(_from_folder(folder.resolve(), run_dir), model, run_dir)
    known = _pinned_target(model, run_dir)
    if known is not None:
        if known.local:
            log.warning("%s is not on this machine; using what the run folder keeps of it.", model.path)
        elif any(not size_of(path) for path in known.small_files if path.suffix not in _MAY_BE_EMPTY):
            return _from_hub(model.model_copy(update={"revision": known.revision}), run_dir)
        return known
    if folder.exists() or model.path.startswith((".", "/", "~")) or model.path.count("/") > 1:
        raise Refusal(f"model.path={model.path} is not a folder.", "Give the model's folder, or its hub id.")
    return _pin(_from_hub(model, run_dir), model, run_dir)


def require_unchanged(target: Target) -> None:
    """Refuse a local model that has changed since the run named its results after it."""
    folder = Path(target.path)
    if target.local and _from_folder(folder, target.folder.parents[1]).revision != target.revision:
        raise Refusal(
            f"The model in {folder} has changed since the run began.",
            "Put it back and repeat the command. Or repeat it as it is, which starts anew for that model.",
        )


def stored_target(folder: Path) -> Target:
    """The Target whose `folder` this is."""
    return Target(folder=folder, **read_json(folder / "target.json"))


def _pins(run_dir: Path) -> dict[str, str]:
    stored = read_if_whole(run_dir / "target" / "pins.json")
    return stored["pins"] if stored else {}


def _pinned_target(model: ModelSettings, run_dir: Path) -> Target | None:
    folder = run_dir / "target" / _pins(run_dir).get(f"{model.path}@{model.revision}", "none")
    return stored_target(folder) if read_if_whole(folder / "target.json") else None


def _pin(target: Target, model: ModelSettings, run_dir: Path) -> Target:
    pins = _pins(run_dir)
    key = f"{model.path}@{model.revision}"
    if pins.get(key) != target.fingerprint:
        write_json(run_dir / "target" / "pins.json", {"pins": {**pins, key: target.fingerprint}})
    return target


def _store_target(
    path: str, revision: str, name: str, small: list[Path], weights: dict[str, int], run: Path
) -> Target:
    """Copy the small files into the run folder, or repair the copies."""
    folder = run / "target" / name
    record = {"path": path, "revision": revision, "fingerprint": name, "weight_files": weights}
    if not folder.exists():
        with atomic(folder) as temporary:
            temporary.mkdir()
            for file in small:
                shutil.copyfile(file, temporary / file.name)
            write_json(temporary / "target.json", record)
    for file in small:
        if size_of(folder / file.name) != file.stat().st_size:
            log.warning("%s is damaged, and is copied again.", folder / file.name)
            with atomic(folder / file.name) as temporary:
                shutil.copyfile(file, temporary)
    if read_if_whole(folder / "target.json") != record:  # also if the same model has moved
        write_json(folder / "target.json", record)
    return stored_target(folder)


def _from_folder(folder: Path, run_dir: Path) -> Target:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    small = [path for path in files if path.suffix in SMALL_SUFFIXES]
    weights = [path for path in files if path.suffix == ".safetensors"]
    try:
        digests = {path.name: xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in small}
        digests |= {path.name: _weights_digest(path) for path in weights}
    except OSError as error:
        raise Refusal(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.") from error
    decisive = {name: digest for name, digest in digests.items() if _DECIDES_STATES.fullmatch(name)}
    sizes = {path.name: path.stat().st_size for path in weights}
    return _store_target(str(folder), fingerprint(decisive), fingerprint(digests), small, sizes, run_dir)


def _weights_digest(path: Path) -> str:
    """Hash the header and a few spread pieces: a fine-tuned model has the same header as its base."""
    size = path.stat().st_size
    digest = xxhash.xxh3_64(str(size).encode())
    with path.open("rb") as file:
        digest.update(file.read(min(int.from_bytes(file.read(8), "little"), 2**26)))
        for probe in range(_PROBES):
            file.seek(size * probe // _PROBES)
            digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()


def _from_hub(model: ModelSettings, run_dir: Path) -> Target:
    import huggingface_hub as hub

    with hub_errors(
        f"model.path={model.path} is not a local folder, and the hub did not give it",
        "Check the name and the network, run `hf auth login` if the model is gated, or set model.path to a "
        "folder that holds it.",
    ):
        if hub.is_offline_mode():
            cached = Path(hub.snapshot_download(model.path, revision=model.revision, allow_patterns="*.json"))
            commit = cached.name
            sizes = {path.name: path.stat().st_size for path in cached.iterdir()}
        else:
            info = hub.model_info(model.path, revision=model.revision, files_metadata=True, timeout=20)
            commit = str(info.sha)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    top = {name: size for name, size in sizes.items() if "/" not in name}
    small = [download(model.path, name, commit) for name in top if name.endswith(SMALL_SUFFIXES)]
    weights = {name: size for name, size in top.items() if name.endswith(".safetensors")}
    with suppress(Exception):  # some mirrors list no sizes; only the plan needs them
        for name in [name for name, size in weights.items() if not size]:
            url = hub.hf_hub_url(model.path, name, revision=commit)
            weights[name] = hub.get_hf_file_metadata(url).size or 0
    return _store_target(model.path, commit, fingerprint([model.path, commit]), small, weights, run_dir)
