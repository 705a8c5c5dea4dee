"""An MLA draft from its sizes to its export, and back from the public layout."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from eagle3pipe.drafts.eagle3.draft import Draft, DraftSpec
from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.drafts.io.copies import for_vllm
from eagle3pipe.drafts.io.export import check_export
from eagle3pipe.drafts.io.given import find_draft
from eagle3pipe.evaluation.replay import replay_sequence
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.store.checkpoints import newest_checkpoint
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.training.launch import running_trainer
from tests.drafts.models import YARN
from tests.drafts.public import PLAIN, publish_mla
from tests.drafts.test_warm_start import STILL, in_config
from tests.training.runs import ROUNDING, Run, assert_same, edit_json, sequences
from tests.vllm.tiny_kimi import TEXT_CONFIG

KIMI = {"hidden_size": 7168, "num_attention_heads": 64, "intermediate_size": 18432, "q_lora_rank": 1536}


def like_kimi(target, folder):
    (folder / "config.json").write_text(
        json.dumps({"text_config": TEXT_CONFIG | KIMI | {"vocab_size": 163840}})
    )
    return replace(target, folder=folder)


def test_for_kimi_it_has_the_public_drafts_tensors_and_the_targets_rope(target, tmp_path):
    shape = shape_of(DraftSettings(**PLAIN), like_kimi(target, tmp_path))
    assert shape.attention_modules(7168) == {
        "q_a_proj": (1536, 14336),
        "q_a_layernorm": (1536,),
        "q_b_proj": (12288, 1536),
        "kv_a_proj_with_mqa": (576, 14336),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (16384, 512),
        "o_proj": (7168, 8192),
    }
    assert (shape.mlp_size, shape.vocab_size) == (18432, 163840)
    assert [shape.rope[key] for key in ("rope_theta", "factor", "beta_fast")] == [50000, 64, 32]


def test_a_norm_that_no_server_reads_is_refused(target):
    with pytest.raises(Refusal, match=r"draft\.input_norm=joint.*per_layer"):
        shape_of(DraftSettings(kind="mla", input_norm="joint"), target)


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("mla"), target, draft=PLAIN, epochs=4)
    assert run.train() == "finished"
    run.export()
    return run


def depths(draft, target):
    return [replay_sequence(draft, each, 3)[0].depths for each in sequences(target.path)]


def test_it_learns_and_its_export_proposes_what_the_trainer_measured(trained, target):
    from eagle3pipe.evaluation.figures import summarise

    draft = Draft.load(trained.dir / "draft")
    replayed = summarise([replay_sequence(draft, each, 3)[0] for each in sequences(target.path)[-4:]], 3)
    best = max(line.get("acceptance_length", 0) for line in trained.metrics("validation"))
    assert replayed["acceptance_length"] == pytest.approx(best) and best > 1.1
    assert draft.config["eagle_aux_hidden_state_layer_ids"] == [2, 4, 5]
    assert draft.config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]


def test_it_resumes_exactly(trained, target, tmp_path):
    run = Run(tmp_path, target, draft=PLAIN, epochs=4)
    assert (run.train(stop_at=3), run.train()) == ("stopped", "finished")
    assert_same(run.weights(), trained.weights())


def test_two_ranks_train_it_as_one_does(target, tmp_path):
    one, two = (Run(tmp_path / str(n), target, draft={"kind": "mla"}, max_steps=3, nproc=n) for n in (1, 2))
    with running_trainer(two.folder, two.job) as ranks:
        assert one.train() == ranks.wait(None) == "finished"
    assert_same(two.weights(), one.weights(), ROUNDING)
    assert any(map(any, depths(Draft.load(two.export()), target)))  # through its reduced vocabulary


def test_the_exports_check_finds_another_rope(trained, target, tmp_path):
    folder = shutil.copytree(trained.dir / "draft", tmp_path / "draft")
    in_config(rope_scaling=YARN)(folder)
    with pytest.raises(StageFailure, match="RoPE"):
        check_export(folder, target, DraftSpec.load(newest_checkpoint(trained.folder).path))


@pytest.fixture
def public(trained, tmp_path):
    return publish_mla(trained.dir / "draft", tmp_path / "public")


def test_the_public_layout_is_measured_with_its_own_rope(trained, public, target, tmp_path):
    expected = depths(Draft.load(trained.dir / "draft"), target)
    assert depths(find_draft(str(public), tmp_path).load(target), target) != expected
    in_config(rope_scaling=None, architectures=["DeepseekV3ForCausalLM"])(public)
    assert depths(find_draft(str(public), tmp_path).load(target), target) == expected


def test_a_warm_start_from_it_keeps_the_kind_the_weights_and_the_rope(trained, public, target, tmp_path):
    run = Run(tmp_path / "run", target, init_from=str(public), train_head=False, **STILL)
    run.train()
    exported = run.export()
    assert_same(*(load_file(each / "model.safetensors") for each in (exported, trained.dir / "draft")), 1e-7)
    shapes = [find_draft(str(each), tmp_path).shape(target) for each in (exported, public)]
    assert shapes[0] == shapes[1] and shapes[0].rope["beta_fast"] == 1


def test_vllm_is_given_a_type_that_it_does_not_take_for_an_mtp_head(public, target, tmp_path):
    in_config(model_type="deepseek_v3", max_position_embeddings=None)(public)
    given = for_vllm(find_draft(str(public), tmp_path), target)
    assert json.loads(given["config.json"])["model_type"] == "kimi_k2"


SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (in_config(q_lora_rank=None), "no q_lora_rank"),
        (in_config(index_topk=2048), "index_topk=2048"),
        (in_config(kv_lora_rank=256), r"kv_a_proj_with_mqa.weight has shape \[576, 128\]"),
        (in_config(rope_scaling={"type": "yarn"}), "factor=None"),
        (in_config(rope_scaling=YARN | {"beta_fast": 0}), "beta_fast=0.0, and a number above 0"),
        (in_config(rope_theta=1), "rope_theta=1"),
        (in_config(rope_scaling="yarn"), "incomplete"),
        (in_config(fc_norm=True), "fc_norm.0.weight is missing"),
        (in_config(eagle_config={"use_aux_hidden_state": False}), "use_aux_hidden_state=False"),
        (in_config(quantization_config={"quant_method": "fp8"}), "quantization_config"),
        (lambda folder: (folder / SECOND).unlink(), f"lacks {SECOND}, which its index lists"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{"), "no readable model.safe"),
    ],
)
def test_what_is_unexpected_is_refused(public, target, tmp_path, spoil, message):
    spoil(public)
    with pytest.raises(Refusal, match=message):
        find_draft(str(public), tmp_path).check(target)


def test_only_the_files_of_the_index_count_whatever_their_names(public, target, tmp_path):
    (public / SECOND).rename(public / "mlp.safetensors")
    (public / "model-older.safetensors").write_text("left behind")
    edit_json(
        public / "model.safetensors.index.json",
        lambda index: index["weight_map"].update(
            {name: "mlp.safetensors" for name, file in index["weight_map"].items() if file == SECOND}
        ),
    )
    draft = find_draft(str(public), tmp_path)
    draft.check(target)
    assert list(draft.files) == ["mlp.safetensors", "model-00001-of-00002.safetensors"]
