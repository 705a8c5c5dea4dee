"""The README's three steps for Kimi, as they are written, with a small Kimi in the official vLLM."""

import json
import shlex
import subprocess
import sys

from eagle3pipe.engine.registry import list_engines
from eagle3pipe.manage.status import run_status
from eagle3pipe.system.files import read_json
from tests.drafts.public import PLAIN, publish_mla
from tests.gpu.cards import needs_gpu_and_vllm
from tests.gpu.taught_kimi import ANSWER, PROMPT, TEXT
from tests.gpu.test_mla import overrides_for
from tests.test_docs import KIMI_STEPS

pytestmark = needs_gpu_and_vllm

# The README's commands, the preset and the recipe decide these.
DECIDED = ("+model", "model.public_draft", "model.layer_ids", "data.path", "data.max_length", "run.dir")
DECIDED += ("draft.", "engine.keep", "train.lr")


def eagle3pipe(*arguments):
    ended = subprocess.run([sys.executable, "-m", "flows.cli", *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def save_log(path):
    """The text that the small Kimi has learnt, as reasoning that was cut off."""
    rows = []
    for at in range(100, len(TEXT) - PROMPT - ANSWER, 250):
        prompt, answer = (part.decode() for part in (TEXT[at:][:PROMPT], TEXT[at + PROMPT :][:ANSWER]))
        message = {"role": "assistant", "reasoning_content": answer, "content": None}
        response = {"choices": [{"message": message, "finish_reason": "length"}]}
        rows.append({"request": {"messages": [{"role": "user", "content": prompt}]}, "response": response})
    path.parent.mkdir()
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_public_draft_is_measured_beaten_and_replaced_with_one_load(tmp_path, prefect, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.chdir(tmp_path)
    small = [*overrides_for(tmp_path), "evaluate.serve=false", "engine.answer_first=false"]
    small += [
        "engine.flags.kv_cache_memory_bytes=1G",
        "engine.handover_size=500MB",
    ]  # for the recipe's length
    plain = [f"draft.{name}={json.dumps(value)}" for name, value in PLAIN.items()]
    eagle3pipe("train", *small, *plain, "train.epochs=2", "engine.keep=false", "until=export")
    measure, finetune, export = (shlex.split(step)[1:] for step in KIMI_STEPS)
    (tmp_path / measure[1]).parent.mkdir()
    publish_mla(tmp_path / "run/draft", tmp_path / measure[1])  # a folder goes before the hub
    save_log(tmp_path / "logs/monday.jsonl")

    small = [each for each in small if not each.startswith(DECIDED)] + ["data.general_path=null"]
    run = tmp_path / "runs/kimi_k25"
    eagle3pipe(*measure, *small)
    public = read_json(run / "evaluation.json")["acceptance_length"]
    assert len(list_engines()) == 1
    eagle3pipe(*finetune, *small)
    figures = read_json(run / "evaluation.json")
    print("public and fine-tuned:", public, figures["acceptance_length"])
    assert figures["baseline"]["acceptance_length"] == public
    assert figures["baseline"]["difference_interval"][0] > 0
    assert run_status(run)["engine_loads"] == 1 and not list_engines()
    assert "vllm serve" in eagle3pipe(*export)
    weights = [
        (folder / "model.safetensors").read_bytes() for folder in (tmp_path / "my-draft", run / "draft")
    ]
    assert weights[0] == weights[1]
