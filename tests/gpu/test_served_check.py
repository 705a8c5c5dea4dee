"""The draft-by-draft check in bfloat16, on 32 prompts: the right layers pass, and their neighbours fail."""

import shutil
import sys
from types import SimpleNamespace

import pytest

from eagle3pipe.drafts.stored import speculation_of
from eagle3pipe.evaluation.figures import load_replayed
from eagle3pipe.evaluation.served import measure_served
from eagle3pipe.files import read_json
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.evaluating import measurements
from flows.config import load_settings
from tests.conftest import at_home
from tests.gpu.cards import ONE_CARD, needs_gpu_and_vllm
from tests.gpu.taught_kimi import save_prompts, teach_kimi
from tests.training.runs import edit_json
from tests.vllm.story import LAYERS, SMALL, finish
from tests.vllm.tiny_kimi import save_kimi

pytestmark = needs_gpu_and_vllm

SETTINGS = [
    "data.max_samples=400",
    "data.max_length=512",
    "data.max_new_tokens=200",
    "evaluate.max_samples=32",
    "evaluate.serve=true",
    "shards.max_tokens=2048",
    "train.batch_tokens=4096",
    "train.epochs=12",
    "preflight.rehearse=false",
    "engine.flags.enforce_eager=true",
]


@pytest.fixture(scope="module", params=[0, 1], ids=["greedy", "sampled"])
def story(request, tmp_path_factory, prefect):
    folder = tmp_path_factory.mktemp("kimi")
    save_kimi(folder / "model", teach_kimi().bfloat16())
    data = save_prompts(folder / "data.jsonl", 400)
    places = [f"model.path={folder / 'model'}", f"data.path={data}", f"run.dir={folder / 'run'}"]
    overrides = [*SMALL, *ONE_CARD, *SETTINGS, *places, f"evaluate.temperature={request.param}"]
    with at_home(folder / "home"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        finish([sys.executable, "-m", "flows.train", *overrides])
        yield SimpleNamespace(folder=folder, at=Artifacts(load_settings(overrides)))


def test_the_right_draft_passes(story):
    figures = read_json(story.at.root / "evaluation.json")
    served = figures["served"]
    print("right:", served["agreement"], served["acceptance_length"], figures["acceptance_length"])
    assert figures["samples"] == 32 and served["agrees"]


def test_the_same_draft_served_with_each_layer_one_too_high_fails(story, monkeypatch):
    monkeypatch.setenv("EAGLE3PIPE_HOME", str(story.folder / "home"))
    at, (right,) = story.at, measurements(story.at)
    wrong = shutil.copytree(at.draft_folder, story.folder / "wrong")
    layers = [each + 1 for each in LAYERS]
    edit_json(wrong / "config.json", lambda config: config.update(eagle_aux_hidden_state_layer_ids=layers))
    (plain,) = set(at.root.glob("evaluations/*")) - {right.stored.folder}
    replayed, speculation = load_replayed(right.stored.depths), speculation_of(wrong, at.target)
    served = measure_served(at.settings, at.target, speculation, right.split, replayed, (wrong, plain))
    print("wrong:", served["agreement"], served["acceptance_length"])
    assert (served["agrees"], served["agreement"]["verdict"]) == (False, "disagrees")
