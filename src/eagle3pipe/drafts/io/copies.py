"""A draft in another folder than its own: what that folder holds for vLLM, and writing it."""

import filecmp
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.eagle3.draft import CONFIG_FILE
from eagle3pipe.drafts.eagle3.kinds import kind_reading
from eagle3pipe.drafts.eagle3.layer_ids import KEY, with_layer_ids
from eagle3pipe.drafts.io.given import GivenDraft
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import PARTIAL, atomic
from eagle3pipe.target.facts import Target

Contents = dict[str, Path | bytes]  # by file name: a file to take as it is, or what to write


def config_bytes(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()


def for_vllm(draft: GivenDraft, target: Target) -> Contents:
    """The draft's own files, with the measured layers written under vLLM's key in the config.

    vLLM would otherwise feed the draft its default layers, whatever SGLang's key says.
    """
    contents: Contents = {name: draft.path(name) for name in [*draft.files, CONFIG_FILE]}
    config = _without_local_paths(kind_reading(draft.config).corrected_for_vllm(draft.config))
    layer_ids = draft.layer_ids(target)
    if config.get(KEY) != layer_ids:
        config = with_layer_ids(config, layer_ids, target)
    if config != draft.config:
        contents[CONFIG_FILE] = config_bytes(config)
    return contents


def _without_local_paths(value: Any) -> Any:
    """Such as a local target's. vLLM does not read it, and speculators takes null for "not named"."""
    if isinstance(value, dict):
        return {key: _without_local_paths(each) for key, each in value.items()}
    is_path = isinstance(value, str) and value.startswith(("/", "./", "../", "~"))
    return None if is_path else value


def write_links(folder: Path, contents: Contents) -> None:
    """Replace `folder` with links to the files, for a server on this machine."""
    with atomic(folder) as temporary:
        temporary.mkdir()
        for name, content in contents.items():
            if isinstance(content, Path):
                (temporary / name).symlink_to(content.absolute())
            else:
                (temporary / name).write_bytes(content)


def write_copy(folder: Path, contents: Contents) -> None:
    """Copy into a new or empty folder, or finish the same copy. Nothing else is overwritten.

    Whatever the umask, a server that runs as another user can read it.
    """

    def is_ours(path: Path) -> bool:
        content = contents.get(path.name)
        if content is None:
            return path.suffix == PARTIAL and path.stem in contents
        if path.is_symlink() or not path.is_file():
            return False
        if isinstance(content, Path):
            return filecmp.cmp(path, content, shallow=False)
        return path.read_bytes() == content

    if folder.exists() and not (folder.is_dir() and all(map(is_ours, folder.iterdir()))):
        raise Refusal(
            f"{folder} already holds something else, so nothing was written.", "Give a new or empty folder."
        )
    absent_parents = [parent for parent in folder.parents if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in [*absent_parents, folder]:
        _open_to_all(each, 0o555)
    # The config last, so that a copy that was cut short does not load.
    for name in sorted(contents, key=lambda name: name == CONFIG_FILE):
        content = contents[name]
        with atomic(folder / name) as temporary:
            if isinstance(content, Path):
                shutil.copyfile(content, temporary)
            else:
                temporary.write_bytes(content)
            _open_to_all(temporary, 0o444)


def _open_to_all(path: Path, rights: int) -> None:
    with suppress(PermissionError):  # another user's folder, or a file system without modes
        path.chmod(path.stat().st_mode | rights)
