"""The exports in SGLang's own draft classes, under the printed command. Its server does not run here."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from eagle3pipe.drafts.io.copies import write_copy
from eagle3pipe.manage.export_formats import SglangFormat
from eagle3pipe.system.processes import LOOPBACK
from eagle3pipe.target.weights import TargetTensors
from flows.config import load_settings
from tests.sglang.stored import as_published, save_draft

INSTALLED = Path(__file__).parents[2] / ".venv-sglang"
pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(
        not (INSTALLED / "installed").exists(), reason="no SGLang; run scripts/install-sglang"
    ),
]

STRETCH = {"factor": 256.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
PLAIN = {"input_norm": "none", "norm_output": False}
# The target, the draft's settings, and SGLang's ids if the draft is stored as others publish theirs.
CASES = {
    "llama": ("llama", {"vocab_size": 100, "head_dim": 16}, None),
    "llama, joint norm": ("llama", {"input_norm": "joint", "layer_ids": [0, 3, 7], "rope": LLAMA3}, None),
    "llama, window": ("llama", {"window": 6}, [0, 2, 5]),
    "llama, published": ("llama", {**PLAIN, "rope": {"rope_type": "yarn", **STRETCH}}, [0, 2, 5]),
    "llama beside mla": (
        "mla",
        {"layer_ids": [3, 4, 6], "rope": {"rope_type": "linear", "factor": 4.0}},
        None,
    ),
    "mla": ("mla", {"kind": "mla", "vocab_size": 100}, None),
    "mla, published": ("mla", {"kind": "mla", **PLAIN, "rope": {"mscale_all_dim": 0.5}}, [1, 2, 5]),
    "mla beside llama": ("llama", {"kind": "mla"}, None),
}
LENGTH, AFTER, COUNT = 90, [1, 9, 80], 4


@pytest.fixture(scope="module")
def outcomes(target, deepseek, tmp_path_factory):
    """For each case our draft, its logits, and what SGLang made of its export. The import takes longest."""
    root, ours = tmp_path_factory.mktemp("sglang"), {}
    for name, (family, options, nested_ids) in CASES.items():
        folder, model = root / name, {"llama": target, "mla": deepseek}[family]
        given = save_draft(folder / "trained", model, **options)
        if nested_ids:
            given = as_published(given, folder / "published", model, nested_ids)
        export, destination = SglangFormat(given, model), folder / "export"
        write_copy(destination, export.contents())
        settings = load_settings(["+model=custom", f"model.path={model.path}"])
        words = shlex.split(export.command(settings, destination).replace("\\\n", ""))
        draft, frozen, generator = given.load(model), TargetTensors.load(model), torch.manual_seed(0)
        inputs = {
            "states": 3 * torch.randn(LENGTH - 1, 3 * model.hidden_size, generator=generator),
            "input_ids": torch.randint(model.vocab_size, (LENGTH,), generator=generator),
            "after": torch.tensor(AFTER),
            "count": COUNT,
        }
        logits = draft.model(**inputs) @ draft.head.T
        ours[name] = logits, draft.model.propose(**inputs), given.layer_ids(model)
        case = {"arguments": words[2:], "embedding": frozen.embedding, "head": frozen.head}
        torch.save(case | inputs, folder / "case.pt")
    env = {"PYTHONPATH": str(INSTALLED), "HOME": str(root), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, Path(__file__).with_name("inside.py"), *(root / name for name in CASES)],
        env=os.environ | LOOPBACK | env,
        check=True,
    )
    return {name: (*ours[name], torch.load(root / name / "result.pt")) for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_sglang_loads_every_tensor_and_computes_what_we_measured(outcomes, name):
    logits, proposals, layer_ids, theirs = outcomes[name]
    assert (theirs["missing"], theirs["dropped"], theirs["layers"]) == ([], [], layer_ids)
    distance = float(((theirs["logits"] - logits).norm(dim=-1) / logits.norm(dim=-1)).max())
    print(f"largest relative difference of the logits: {distance:.1e}")
    assert distance < 1e-5
    rows = theirs["logits"].argmax(-1)
    assert torch.equal(rows if theirs["token_ids"] is None else theirs["token_ids"][rows], proposals)
