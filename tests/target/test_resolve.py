import json
import shutil

import pytest

from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.target.weights import INDEX_FILE, needed_tensors
from tests import tiny


def test_a_model_is_known_by_its_content_and_not_by_its_place(llama, tmp_path):
    folders = [llama, shutil.copytree(llama, tmp_path / "copy"), tiny.save_llama(tmp_path / "tuned", seed=1)]
    same, copy, tuned = (
        resolve_target(ModelSettings(path=str(each)), tmp_path).fingerprint for each in folders
    )
    assert same == copy != tuned


def test_a_hub_revision_is_resolved_once_for_a_run_folder(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--model"
    (repository / "refs").mkdir(parents=True)

    def revision_after_pushing(commit, run_dir):
        shutil.copytree(llama, repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return resolve_target(ModelSettings(path="org/model"), tmp_path / run_dir).revision

    assert revision_after_pushing("a" * 40, "first") == revision_after_pushing("b" * 40, "first") == "a" * 40
    assert revision_after_pushing("b" * 40, "second") == "b" * 40


@pytest.mark.parametrize("inner", ["language_model.model.", "language_model.", "model.language_model."])
def test_the_three_tensors_are_found_under_kimis_names(llama, tmp_path, inner):
    names = {"embed_tokens": f"{inner}embed_tokens.weight", "norm": f"{inner}norm.weight"}
    names["lm_head"] = "language_model.lm_head.weight"
    others = ["vision_tower.norm.weight", f"{inner}layers.0.self_attn.norm.weight"]
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / INDEX_FILE).write_text(
        json.dumps({"weight_map": dict.fromkeys([*names.values(), *others], "f")})
    )
    found = needed_tensors(resolve_target(ModelSettings(path=str(folder)), tmp_path))
    assert found == {role: (name, "f") for role, name in names.items()}


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(Refusal, match="is not a folder"):
        resolve_target(ModelSettings(path=str(tmp_path / "absent")), tmp_path)
