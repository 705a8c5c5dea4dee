"""The draft-by-draft check in bfloat16, on 32 prompts: the right layers pass, and their neighbours fail."""

import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from eagle3pipe.drafts.eagle3.draft import speculation_of
from eagle3pipe.evaluation.figures import load_replayed
from eagle3pipe.evaluation.served import measure_served
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.evaluating import measurements
from eagle3pipe.system.files import read_json
from flows.config import load_settings
from tests.conftest import at_home
from tests.gpu.cards import ONE_CARD, needs_gpu_and_vllm
from tests.gpu.taught_kimi import save_prompts, teach_kimi
from tests.training.runs import edit_json
from tests.vllm.environment import ROOT
from tests.vllm.story import LAYERS, SMALL
from tests.vllm.tiny_kimi import save_kimi

pytestmark = needs_gpu_and_vllm

SETTINGS = [
    "data.max_samples=600",
    "data.max_length=512",
    "data.max_new_tokens=96",
    "data.held_out=0.1",
    "evaluate.max_samples=32",
    "evaluate.serve=true",
    "shards.max_tokens=8192",
    "train.batch_tokens=4096",
    "train.epochs=10",
    "preflight.rehearse=false",
    "engine.concurrency=128",
    "engine.flags.max_num_seqs=128",
    "engine.flags.enforce_eager=true",
]


def serve_changed(at, folder, change):
    """The run's draft with another config, against the replay of the unchanged one."""
    (right,) = measurements(at)
    wrong = shutil.copytree(at.draft_folder, folder / "wrong")
    edit_json(wrong / "config.json", change)
    replayed, speculation = load_replayed(right.stored.depths), speculation_of(wrong, at.target)
    with at_home(folder / "other-home"):
        return measure_served(at.settings, at.target, speculation, right.split, replayed, (wrong, wrong))


def serve_right_and_wrong(folder, settings, change):
    """While the run serves its draft, a second server is given the same draft with a changed config."""
    save_kimi(folder / "model", teach_kimi().bfloat16())
    data, log = save_prompts(folder / "data.jsonl", 600), folder / "flow.log"
    places = [f"model.path={folder / 'model'}", f"data.path={data}", f"run.dir={folder / 'run'}"]
    overrides = [*SMALL, *ONE_CARD, *SETTINGS, *places, *settings]
    command = [sys.executable, "-m", "flows.train", *overrides]
    with at_home(folder / "home"), pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        with subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as flow:
            while "Serving the target in vLLM" not in log.read_text():
                assert flow.poll() is None, log.read_text()
                time.sleep(0.2)
            wrong = serve_changed(Artifacts(load_settings(overrides)), folder, change)
    assert flow.returncode == 0, log.read_text()
    return SimpleNamespace(figures=read_json(folder / "run/evaluation.json"), wrong=wrong)


@pytest.fixture(scope="module", params=[0, 1], ids=["greedy", "sampled"])
def story(request, tmp_path_factory, prefect):
    def one_too_high(config):
        config["eagle_aux_hidden_state_layer_ids"] = [each + 1 for each in LAYERS]

    settings = [f"evaluate.temperature={request.param}"]
    return serve_right_and_wrong(tmp_path_factory.mktemp("kimi"), settings, one_too_high)


def test_the_right_draft_passes(story):
    served = story.figures["served"]
    print("right:", served["agreement"], served["acceptance_length"], story.figures["acceptance_length"])
    assert story.figures["samples"] == 32 and served["agrees"]


def test_the_same_draft_served_with_each_layer_one_too_high_fails(story):
    print("wrong:", story.wrong["agreement"], story.wrong["acceptance_length"])
    assert (story.wrong["agrees"], story.wrong["agreement"]["verdict"]) == (False, "disagrees")
