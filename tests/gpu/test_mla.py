"""MLA drafts in the official vLLM beside a small Kimi: one from nothing, and a public one fine-tuned."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from eagle3pipe.drafts.eagle3.draft import speculation_of
from eagle3pipe.evaluation.figures import load_replayed
from eagle3pipe.evaluation.served import measure_served
from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.evaluating import measurements
from eagle3pipe.pipeline.named_drafts import with_drafts
from eagle3pipe.system.files import read_json
from flows.config import load_settings
from tests.conftest import at_home
from tests.drafts.public import PLAIN, publish_mla
from tests.gpu.cards import ONE_CARD, needs_gpu_and_vllm
from tests.gpu.taught_kimi import save_prompts, teach_kimi
from tests.gpu.test_served_check import SETTINGS
from tests.vllm.story import SMALL, finish
from tests.vllm.tiny_kimi import save_kimi

pytestmark = needs_gpu_and_vllm

LONG = 4200  # beyond the 4,096 positions that Kimi's YaRN stretches
TRAIN = [sys.executable, "-m", "flows.train"]


@pytest.fixture
def folder(tmp_path, prefect, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    with at_home(tmp_path / "home"):
        yield tmp_path


def overrides_for(folder, long_prompt=None):
    save_kimi(folder / "model", teach_kimi(long_prompt=long_prompt).bfloat16())
    data = save_prompts(folder / "data.jsonl", 600)
    places = [f"model.path={folder / 'model'}", f"data.path={data}", f"run.dir={folder / 'run'}"]
    return [*SMALL, *ONE_CARD, *SETTINGS, *places, "evaluate.temperature=0", "draft.kind=mla"]


def report(title, served, replayed):
    print(title, served["agreement"], served["acceptance_length"], replayed["acceptance_length"])


def test_a_draft_from_nothing_is_served_as_replayed_beyond_4096_positions(folder):
    overrides = overrides_for(folder, LONG)
    save_prompts(folder / "data.jsonl", 100, LONG)
    prompts = save_prompts(folder / "long.jsonl", 32, LONG, first=777)
    longer = ["data.max_samples=700", "data.max_length=4608", "engine.flags.kv_cache_memory_bytes=3G"]
    roomier = ["engine.handover_size=1GB", "train.batch_tokens=16384", "train.epochs=8"]
    finish([*TRAIN, *overrides, *longer, *roomier, f"evaluate.path={prompts}"])

    figures = read_json(folder / "run/evaluation.json")
    report("from nothing, long:", figures["served"], figures)
    assert json.loads((folder / "run/draft/config.json").read_text())["rope_scaling"]["factor"] == 64
    assert list(figures["by_context_length"]) == ["4096-8191"]
    assert figures["served"]["agrees"] and figures["acceptance_length"] > 1.3


def serve_as_published(overrides, public, home):
    """The very folder, as a user would give it to vLLM."""
    at = Artifacts(with_drafts(load_settings(overrides)))
    start, speculation = measurements(at)[-1], speculation_of(public, at.target)
    replayed = load_replayed(start.stored.depths)
    with at_home(home):
        return measure_served(at.settings, at.target, speculation, start.split, replayed, (home, home))


def test_a_draft_in_the_public_layout_is_measured_finetuned_and_served(folder):
    plain = [f"draft.{name}={json.dumps(value)}" for name, value in PLAIN.items()]
    overrides = [*overrides_for(folder), *plain, "evaluate.serve=false"]
    finish([*TRAIN, *overrides, "train.epochs=2"])
    public = publish_mla(folder / "run/draft", folder / "public")

    recipe = ["+recipe=finetune", f"train.init_from={public}", "train.lr=null", "data.general_share=0"]
    overrides = [*(each for each in overrides if "layer_ids" not in each), *recipe]
    finish([*TRAIN, *overrides])
    assert run_status(folder / "run")["engine_loads"] == 1
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        published = other.submit(serve_as_published, overrides, public, folder / "other-home")
        finish([*TRAIN, *overrides, "evaluate.serve=true"])

    figures = read_json(folder / "run/evaluation.json")
    report("as published:", published.result(), figures["baseline"])
    report("fine-tuned:", figures["served"], figures)
    assert published.result()["agrees"] and figures["served"]["agrees"]
    assert figures["baseline"]["difference_interval"][0] > 0
