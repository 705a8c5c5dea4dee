import json
import subprocess
import sys
from dataclasses import replace

import pytest
from pydantic import ValidationError

from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.pipeline.artifacts import training_inputs
from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.store.metrics import append_metrics, mark_start, metrics_path, read_metrics
from eagle3pipe.store.training import load_job, save_job
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from tests.training.runs import Run


def test_the_pipeline_can_ask_about_a_training_without_torch():
    modules = [
        "store.training",
        "training.launch",
        "training.packing",
        "drafts.io.export",
        "evaluation.replay",
    ]
    code = "".join(f"import eagle3pipe.{module}\n" for module in modules)
    code += "import sys; print({'torch', 'transformers', 'wandb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_only_what_decides_the_weights_is_an_input(tmp_path):
    def inputs(**train):
        return training_inputs(TrainSettings(**train), DraftSettings(), tmp_path)

    assert inputs() == inputs(nproc=8, devices=[1], checkpoint_every=7, nnodes=2, rendezvous="node0:29500")
    assert inputs() == inputs(micro_batch_tokens=16)
    assert all(inputs(**{name: 3}) != inputs() for name in ("lr", "seed", "max_steps", "batch_tokens"))


def test_several_nodes_need_an_address():
    with pytest.raises(ValidationError, match=r"needs train\.rendezvous"):
        TrainSettings(nnodes=2)


def test_a_stored_job_holds_no_secret(target, tmp_path):
    run = Run(tmp_path, target)
    save_job(run.folder, replace(run.job, env={"NCCL_P2P_LEVEL": "SYS", "HF_TOKEN": "hf_not_for_files"}))
    assert load_job(run.folder) == replace(run.job, env={"NCCL_P2P_LEVEL": "SYS"})


def test_metrics_leave_out_torn_and_superseded_lines(tmp_path):
    for step in (1, 2, 3):
        append_metrics(tmp_path, "train", step, loss=1.0)
    with metrics_path(tmp_path).open("a") as file:
        file.write('{"kind": "train", "st')
    mark_start(tmp_path, 1)
    append_metrics(tmp_path, "train", 2, loss=float("nan"))
    assert [(record["step"], record["loss"]) for record in read_metrics(tmp_path)] == [(1, 1.0), (2, None)]


@pytest.fixture
def kimi(tmp_path):
    text = {"hidden_size": 7168, "num_attention_heads": 64, "num_key_value_heads": 64, "kv_lora_rank": 512}
    text |= {"intermediate_size": 18432, "vocab_size": 163840, "max_position_embeddings": 262144}
    text |= {"rope_scaling": {"type": "yarn", "factor": 64}, "rms_norm_eps": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    return Target("moonshotai/Kimi-K2.5", "main", "kimi", tmp_path, {})


def test_kimis_draft_is_a_plain_llama_layer(kimi):
    config = shape_of(DraftSettings(), kimi).speculators_config(kimi, [2, 30, 58])
    layer = config.transformer_layer_config
    assert (layer.num_attention_heads, layer.num_key_value_heads, layer.head_dim) == (64, 8, 128)
    assert (layer.max_position_embeddings, layer.rope_parameters["rope_type"]) == (262144, "default")
    assert getattr(layer, "sliding_window", None) is None
    assert config.eagle_aux_hidden_state_layer_ids == [2, 30, 58]


@pytest.mark.parametrize(("name", "value", "better"), [("heads", 60, 56), ("kv_heads", 6, 4)])
def test_an_impossible_shape_is_refused_with_a_possible_one(kimi, name, value, better):
    with pytest.raises(Refusal, match=f"draft.{name}={value} does not divide .* Use {better}"):
        shape_of(DraftSettings(**{name: value}), kimi)
