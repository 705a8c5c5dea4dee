"""Whether a draft that the user names is a copy of one that the run folder knows, in whichever format."""

from contextlib import suppress
from pathlib import Path

from eagle3pipe.drafts.eagle3.draft import WEIGHTS_FILE
from eagle3pipe.drafts.eagle3.shape import our_name
from eagle3pipe.drafts.io.given import GivenDraft
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import read_header


def original_of(draft: GivenDraft, folder: RunFolder, target: Target) -> str | None:
    for name, origin in folder.origins.items():
        files = origin.files or {WEIGHTS_FILE: []}
        other = GivenDraft(str(folder.folder_of(name)), None, name, origin.config, files, name)
        with suppress(Refusal):  # it is for another target, or its weights are lost
            same_shape = other.shape(target) == draft.shape(target)
            same_layers = other.layer_ids(target) == draft.layer_ids(target)
            if same_shape and same_layers and not folder.is_gone(name) and _have_same_weights(draft, other):
                return name
    return None


def _have_same_weights(draft: GivenDraft, other: GivenDraft) -> bool:
    """A tensor that only one of them has is one that the other takes from the target."""
    import torch
    from safetensors import safe_open

    def read(path: Path, key: str) -> torch.Tensor:
        with safe_open(path, "pt") as file:
            return torch.as_tensor(file.get_tensor(key))

    ours, theirs = _places(draft), _places(other)
    return all(torch.equal(read(*ours[name]), read(*theirs[name])) for name in ours.keys() & theirs.keys())


def _places(draft: GivenDraft) -> dict[str, tuple[Path, str]]:
    """Return the file and the key of each tensor, by our name for it."""
    stored = [(path, key) for path in map(draft.path, draft.files) for key in read_header(path)]
    return {name: (path, key) for path, key in stored if (name := our_name(key))}
