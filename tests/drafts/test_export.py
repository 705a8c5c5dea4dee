import os
import shutil
import stat
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel

from eagle3pipe.drafts.eagle3.draft import Draft, DraftSpec, first_weights
from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.drafts.io.export import check_export
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.store.checkpoints import newest_checkpoint, read_position
from eagle3pipe.system.errors import StageFailure
from eagle3pipe.target.weights import TargetTensors
from tests.training.runs import Run, assert_same, edit_json, flip_bit, target_model


@pytest.mark.parametrize(("vocab_size", "train_head"), [(200, True), (200, False), (None, False)])
def test_speculators_loads_the_trained_weights(target, tmp_path, vocab_size, train_head):
    run = Run(tmp_path, target, draft={"vocab_size": vocab_size}, train_head=train_head, max_steps=2)
    run.train()
    model, original = SpeculatorModel.from_pretrained(run.export()), target_model(target.path)
    assert_same({name: model.state_dict()[name] for name in run.weights()}, run.weights())
    assert_same(model.embed_tokens.weight, original.model.embed_tokens.weight)
    rows = torch.arange(272) if vocab_size is None else torch.arange(200) + model.d2t
    assert torch.equal(model.lm_head.weight, original.lm_head.weight[rows]) != train_head
    assert model.config.eagle_aux_hidden_state_layer_ids == [2, 4, 5]


@pytest.fixture(scope="module")
def exported(target, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("exported"), target, max_steps=2)
    run.train()
    umask = os.umask(0o077)
    try:
        run.export()
    finally:
        os.umask(umask)
    return run


def test_the_folder_is_three_files_that_anyone_can_read(exported):
    folder = exported.dir / "draft"
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]}
    assert modes == {"draft": 0o755, "config.json": 0o644, "model.safetensors": 0o644, "README.md": 0o644}
    card = (folder / "README.md").read_text()
    assert all(fact in card for fact in ("vllm serve tiny", exported.target.revision, "[2, 4, 5]", "2 steps"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda config, _: config.update(eagle_aux_hidden_state_layer_ids=[3, 5, 6]), "layer ids"),
        (lambda config, _: config["transformer_layer_config"]["rope_parameters"].pop("rope_theta"), "RoPE"),
        (lambda config, _: config["transformer_layer_config"].update(max_position_embeddings=8), "positions"),
        (lambda _, tensors: tensors["d2t"].zero_(), "d2t"),
        (lambda _, tensors: tensors["embed_tokens.weight"].normal_(), "embedding"),
        (lambda _, tensors: tensors["fc.weight"].fill_(torch.inf), "not finite"),
    ],
)
def test_the_check_finds_each_silent_fault(exported, tmp_path, spoil, message):
    folder = shutil.copytree(exported.dir / "draft", tmp_path / "draft")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit_json(folder / "config.json", lambda config: spoil(config, tensors))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StageFailure, match=message):
        check_export(folder, exported.target, DraftSpec.load(newest_checkpoint(exported.folder).path))


def test_a_damaged_last_checkpoint_sends_the_run_back_to_training(target, tmp_path):
    run = Run(tmp_path, target, max_steps=2, checkpoint_every=1)
    run.train()
    flip_bit(newest_checkpoint(run.folder).path / "weights.safetensors", -1)
    with pytest.raises(StageFailure, match="Repeat the command"):
        run.export()
    assert not read_position(run.folder).finished and not (tmp_path / "draft").exists()


def test_a_scaled_rope_that_transformers_completes_is_exported(target, tmp_path):
    shape = replace(
        shape_of(DraftSettings(vocab_size=None), target),
        rope={"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4},
    )
    spec, frozen = DraftSpec(shape, [2, 4, 5], list(range(272))), TargetTensors.load(target)
    shape.write_config(target, spec.layer_ids, "float32", tmp_path / "config.json")
    save_file(spec.tensors(first_weights(shape, frozen, 0), frozen), tmp_path / "model.safetensors")
    check_export(tmp_path, target, spec)
    draft = Draft.load(tmp_path)
    assert draft.model.shape.read_shape(draft.config, target).rope != shape.rope
