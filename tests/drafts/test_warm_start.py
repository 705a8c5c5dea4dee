import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from eagle3pipe.drafts.eagle3.draft import Draft
from eagle3pipe.drafts.eagle3.shape import EMBEDDING
from eagle3pipe.drafts.io.given import find_draft, find_warm_start, planned_shape
from eagle3pipe.drafts.io.sglang import for_sglang
from eagle3pipe.evaluation.replay import replay_sequence
from eagle3pipe.pipeline.artifacts import training_inputs
from eagle3pipe.pipeline.named_drafts import with_drafts
from eagle3pipe.settings import Settings
from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.system.errors import Refusal
from flows.config import load_settings
from tests import tiny
from tests.pipeline.runs import Job
from tests.preflight.bench import checks_for
from tests.training.runs import Run, assert_same, edit_json, sequences

STILL = {"lr": 1e-12, "max_steps": 1}  # a training that leaves the weights where they start
SHAPE = {"vocab_size": 150, "mlp_size": 96, "kv_heads": 2, "head_dim": 16, "rope_theta": 5e4, "window": None}
NO_NORMS = {"input_norm": "none", "norm_before_residual": False, "norm_output": False}


@pytest.fixture(scope="module")
def ours(target, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("earlier"), target, draft=SHAPE | NO_NORMS)
    run.train()
    return run.export()


@pytest.fixture
def public(ours, tmp_path):
    """The same draft as SpecForge and TorchSpec publish theirs, its head's rows in falling order."""
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 2,
        "head_dim": 16,
        "rope_theta": 5e4,
        "rope_scaling": None,
        "vocab_size": 272,
        "draft_vocab_size": 150,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]},
    }
    tensors = {
        name.replace("layers.0", "midlayer"): t for name, t in load_file(ours / "model.safetensors").items()
    }
    del tensors["embed_tokens.weight"]
    rows = torch.arange(150)
    tensors |= {
        "lm_head.weight": tensors["lm_head.weight"].flip(0),
        "d2t": (tensors["d2t"] + rows).flip(0) - rows,
    }
    folder = tmp_path / "public"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def layer_ids_of(source, target, folder, chosen=None):
    model = {"path": target.path, "layer_ids": chosen}
    return with_drafts(
        Settings(model=model, run={"dir": str(folder)}, train={"init_from": source})
    ).model.layer_ids


def assert_same_draft(folder, original):
    assert (folder / "config.json").read_text() == (original / "config.json").read_text()
    assert_same(load_file(folder / "model.safetensors"), load_file(original / "model.safetensors"), 1e-7)


@pytest.mark.parametrize("train_head", [True, False])
@pytest.mark.parametrize("form", ["ours", "public"])
def test_a_warm_start_keeps_weights_shape_and_vocabulary(request, ours, target, tmp_path, form, train_head):
    source = request.getfixturevalue(form)
    run = Run(tmp_path / "run", target, init_from=str(source), train_head=train_head, **STILL)
    assert run.train() == "finished"
    assert_same_draft(run.export(), ours)


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ([], []),  # the preset's own sizes
        (["draft.mlp_size=96", "draft.window=64", "draft.kind=llama"], []),
        (["draft.mlp_size=32"], [("WARNING", "Ignoring draft.mlp_size=32")]),
        (["draft.kind=mla", "draft.heads=4"], [("WARNING", "Ignoring draft.kind=mla draft.heads=4")]),
    ],
)
def test_settings_that_a_warm_start_ignores_are_named(public, target, tmp_path, caplog, asked, said):
    caplog.set_level(logging.INFO, "eagle3pipe.pipeline.named_drafts")
    tiny_target = [f"model.path={target.path}", "model.layer_ids=null", f"model.public_draft={public}"]
    command = ["+model=kimi_k25", *tiny_target, f"run.dir={tmp_path}", f"train.init_from={public}", *asked]
    settings = with_drafts(load_settings(command))
    shape = planned_shape(settings.draft, settings.train, target, tmp_path)
    assert (shape.kind, shape.heads, shape.mlp_size) == ("llama", 2, 96)
    assert [(each.levelname, each.getMessage().partition(":")[0]) for each in caplog.records] == said


def test_a_hub_draft_is_read_at_its_commit(public, ours, target, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--draft", "a" * 40
    shutil.copytree(public, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run = Run(tmp_path / "run", target, init_from="someone/draft", **STILL)
    assert layer_ids_of("someone/draft", target, run.dir) == [2, 4, 5]
    (repository / "refs/main").write_text("b" * 40)
    run.train()
    assert_same_draft(run.export(), ours)
    with pytest.raises(Refusal, match="the hub did not give it"):
        layer_ids_of("someone/else", target, run.dir)


def test_a_draft_that_changes_between_its_hashing_and_the_first_step_is_refused(public, target, tmp_path):
    run = Run(tmp_path / "run", target, init_from=str(public))
    run.job = replace(run.job, start_digest=find_warm_start(str(public), run.dir).digest)
    change_tensors(public, lambda tensors: tensors["fc.weight"].mul_(2))
    with pytest.raises(Refusal, match="has changed since the run began"):
        run.train()


def test_it_counts_by_content_and_resumes_without_its_source(public, target, tmp_path):
    run = Run(tmp_path / "run", target, init_from=str(public), train_head=False)

    def inputs(source):
        return training_inputs(TrainSettings(init_from=str(source)), DraftSettings(), run.dir)

    before = inputs(public)
    run.train(stop_at=1)
    moved = public.rename(tmp_path / "moved")
    assert inputs(public) == inputs(moved) == before
    assert run.train() == "finished"
    change_tensors(moved, lambda tensors: tensors["fc.weight"].mul_(2))
    assert inputs(moved) != before


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}}, [1, 3, 7]),
        ({"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}, [0, 2, 6]),
        ({"eagle_config": None}, [2, 4, 5]),
    ],
)
def test_layers_are_translated_to_vllms_counting(public, target, tmp_path, change, expected):
    edit_json(public / "config.json", lambda config: config.update(change))
    assert layer_ids_of(str(public), target, tmp_path) == expected
    with pytest.raises(Refusal, match=r"Leave model\.layer_ids unset"):
        layer_ids_of(str(public), target, tmp_path, [1, 2, 3])


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def in_config(**change):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(change))


def in_tensors(change):
    return lambda folder: change_tensors(folder, change)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model.safetensors").write_text("version https"), "not a safetensors"),
        (lambda folder: (folder / "config.json").write_text("[1]"), "no readable config.json"),
        (in_config(hidden_size=128), "hidden_size=128, and 64 is needed"),
        (in_config(num_hidden_layers=2), "num_hidden_layers=2"),
        (in_config(architectures=["BertModel"]), "neither.*but .'BertModel'"),
        (in_config(hidden_act="gelu"), "hidden_act='gelu'"),
        (in_config(attention_bias=True), "attention_bias=True"),
        (in_config(logit_scale=-1), "logit_scale=-1"),
        (in_config(layer_types=5), "incomplete"),
        (in_config(num_attention_heads=float("inf")), "incomplete"),
        (in_config(rope_theta="1e6"), "rope_theta='1e6', and a number"),
        (in_config(rope_scaling={"type": "linear"}), "factor=None"),
        (in_config(rope_scaling={"type": "llama3", "factor": 8}), "low_freq_factor=None"),
        (in_config(rope_scaling={"type": "yarn", "factor": 8, "mscale": "1"}), "mscale='1'"),
        (in_tensors(lambda tensors: tensors.update({EMBEDDING: torch.ones(272, 64) / 0})), "not finite"),
        (in_config(fc_norm=True, norm_before_fc=True), "both fc_norm and norm_before_fc"),
        (in_config(rope_scaling={"type": "dynamic", "alpha": 2}), "its RoPE is .*dynamic"),
        (in_config(model_type="phi3", partial_rotary_factor=0.75), "partial_rotary_factor=0.75"),
        (in_config(model_type="phi3", rope_scaling={"type": "longrope"}), "transformers refuses"),
        (in_config(intermediate_size=None), "incomplete"),
        (in_config(intermediate_size=32), r"gate_proj.weight has shape \[96, 64\]"),
        (in_config(eagle_aux_hidden_state_layer_ids=[1, 2, 3]), r"it reads layers \[1, 2, 3\]"),
        (in_config(eagle_aux_hidden_state_layer_ids=[1, 2, 30]), "not three rising"),
        (in_tensors(lambda tensors: tensors.pop("d2t")), "no d2t"),
        (in_tensors(lambda tensors: tensors["d2t"].add_(torch.arange(150))), "d2t"),
        (in_tensors(lambda tensors: tensors.update({"fc.bias": torch.zeros(64)})), "no place for fc.bias"),
    ],
)
def test_an_unfit_draft_is_refused(public, target, tmp_path, spoil, message):
    spoil(public)
    with pytest.raises(Refusal, match=message):
        Run(tmp_path / "run", target, init_from=str(public)).train()


@pytest.mark.parametrize(
    ("change", "eps"),
    [
        ({"model_type": "phi3", "partial_rotary_factor": 1.0, "sliding_window": None}, 1e-5),  # Phi-4's
        ({"model_type": "qwen2", "sliding_window": 40960, "use_sliding_window": False}, 1e-6),  # QwQ's
        ({"model_type": "of_the_future", "architectures": ["MiniMaxM2ForCausalLM"], "unknown": [1]}, 1e-6),
    ],
)
def test_a_llama_layer_under_another_type_gets_that_types_defaults(public, target, tmp_path, change, eps):
    expected = replace(find_draft(str(public), tmp_path).shape(target), norm_eps=eps)
    in_config(**change)(public)
    ignored = {"mask_hidden": torch.ones(192), "input_norm.weight": torch.ones(192)}
    change_tensors(public, lambda tensors: (tensors.update(ignored), tensors.pop("lm_head.weight")))
    (public / "model.safetensors").rename(public / "draft.safetensors")
    draft = find_draft(str(public), tmp_path)
    shape = draft.shape(target)
    assert replace(shape, rope=expected.rope) == expected and expected.rope.items() <= shape.rope.items()
    assert draft.load(target).head.shape == (150, 64)


def test_what_changes_no_proposal_is_read_from_however_many_files(public, target, tmp_path):
    def depths():
        draft = find_draft(str(public), tmp_path).load(target)
        return [replay_sequence(draft, each, 3)[0].depths for each in sequences(target.path)]

    expected, head = depths(), {}
    change_tensors(public, lambda tensors: head.update({"lm_head.weight": tensors.pop("lm_head.weight")}))
    save_file(head, public / "lm_head.safetensors")
    save_file({"momentum": torch.ones(1)}, public / "optimizer.safetensors")
    rope = {"type": "dynamic", "factor": 2.0}
    in_config(logit_scale=0.5, quantization_config={}, rope_scaling=rope, max_position_embeddings=None)(
        public
    )
    assert depths() == expected


def test_a_qwen3_layer_is_measured_and_trained_on_with_its_norms(public, target, tmp_path):
    def depths(folder):
        draft = find_draft(str(folder), tmp_path).load(target)
        return [replay_sequence(draft, each, 3)[0].depths for each in sequences(target.path)]

    as_llama = depths(public)
    norms = {f"midlayer.self_attn.{name}_norm.weight": torch.linspace(-2, 2, 16) for name in "qk"}
    change_tensors(public, lambda tensors: tensors.update(norms))
    in_config(architectures=["Qwen3ForCausalLM"], model_type="qwen3")(public)
    run = Run(tmp_path / "run", target, init_from=str(public), **STILL)
    run.train()
    exported = run.export()
    assert depths(exported) == depths(public) != as_llama
    with pytest.raises(Refusal, match="Qwen3's norms"):
        for_sglang(find_draft(str(exported), tmp_path), target)
    edit_json(
        exported / "config.json", lambda config: config["transformer_layer_config"].update(model_type="phi3")
    )
    with pytest.raises(Refusal, match="model_type='phi3'"):  # vLLM refuses it in this format
        depths(exported)


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_a_pickle_is_never_loaded_whatever_its_name(public, target, tmp_path, name):
    (public / "model.safetensors").unlink()
    torch.save(Touch(tmp_path / "unpickled"), public / name)
    with pytest.raises(Refusal, match=r"never read|not a safetensors"):
        Run(tmp_path / "run", target, init_from=str(public)).train()
    assert not (tmp_path / "unpickled").exists()


def draft_check(llama, draft, folder):
    settings = Settings(model={"path": str(llama)}, run={"dir": str(folder)}, train={"init_from": str(draft)})
    return next(check for check in checks_for(settings, ["train"]) if check.id == "draft")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda tensors: tensors.pop("fc.weight"), "fc.weight is missing"),
        (lambda tensors: tensors.update({"norm.weight": torch.ones(3)}), "norm.weight has shape [3]"),
        (lambda tensors: tensors["midlayer.mlp.up_proj.weight"][5].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors["d2t"].add_(1000), "d2t"),
        (lambda tensors: tensors.update({"fc.bias": torch.ones(64)}), "no place for fc.bias"),
    ],
)
def test_preflight_checks_a_warm_start_whole_before_anything_is_fetched(
    public, llama, tmp_path, spoil, words
):
    assert "whole and fit" in draft_check(llama, public, tmp_path / "run").message
    tensors = {name: each.clone() for name, each in load_file(public / "model.safetensors").items()}
    spoil(tensors)
    save_file(tensors, public / "model.safetensors")
    check = draft_check(llama, public, tmp_path / "run")
    assert (check.status, words in check.message) == ("fail", True), check


def test_preflight_says_which_layers_are_used_where_the_servers_differ(public, llama, tmp_path):
    in_config(eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 6]})(public)
    settings = Settings(
        model={"path": str(llama)}, run={"dir": str(tmp_path / "run")}, train={"init_from": str(public)}
    )
    check = next(each for each in checks_for(with_drafts(settings), ["train"]) if each.id == "draft_layers")
    assert check.status == "warn" and "[2, 4, 5] and SGLang [1, 3, 7]; [1, 3, 7] are used" in check.message


def test_a_warm_start_is_rehearsed_and_is_needed_only_until_the_first_checkpoint(public, llama, tmp_path):
    def statuses():
        with job.but("redo=preflight", "preflight.rehearse=true").opened() as run:
            return [check.status for check in run.checks if check.id in ("draft", "train_step")]

    data = tiny.save_conversations(tmp_path / "chats.jsonl", 10)
    job = Job(tmp_path / "run", f"model.path={llama}", f"data.path={data}", f"train.init_from={public}")
    assert statuses() == ["pass", "pass"]
    away = public.rename(tmp_path / "away")
    assert statuses() == ["fail", "skip"]
    away.rename(public)
    job.run("until=train")
    shutil.rmtree(public)
    assert statuses() == ["pass", "skip"]


def test_a_public_draft_is_measured_as_a_server_runs_it_with_its_own_embedding(
    ours, public, target, tmp_path
):
    def depths(draft):
        return [replay_sequence(draft, each, 3)[0].depths for each in sequences(target.path)]

    expected = depths(Draft.load(ours))
    assert depths(find_draft(str(public), tmp_path).load(target)) == expected and any(map(any, expected))
    change_tensors(public, lambda tensors: tensors.update({"embed_tokens.weight": torch.zeros(272, 64)}))
    assert depths(find_draft(str(public), tmp_path).load(target)) != expected
    change_tensors(public, lambda tensors: tensors.update({"embed_tokens.weight": torch.zeros(100, 64)}))
    with pytest.raises(Refusal, match=r"The draft .* embedding has shape \[100, 64\]"):
        find_draft(str(public), tmp_path).check(target)
