"""A check that has passed is remembered, but only until something that it depends on changes."""

import subprocess
import sys

import pytest

from eagle3pipe.settings import Settings
from tests import tiny
from tests.preflight.test_rehearsal import DIES, MAIN, with_server

pytestmark = pytest.mark.slow

REMEMBERED = "Remembered from an earlier run."


def test_the_trainer_is_tried_again_with_whatever_would_train_differently(bench):
    bench.set(train__nproc=2, train__batch_tokens=256, preflight__rehearse=True).remaining = ["train"]
    checks = bench.run()
    assert [check for check in checks.values() if check.status != "pass"] == []
    assert "2 ranks of training over gloo" in checks["all_reduce"].message
    assert "256 tokens runs on cpu" in checks["train_step"].message

    # Without time to start the trainer, only a remembered check passes.
    bench.set(preflight__probe_timeout=0, preflight__waive=["all_reduce"])
    assert REMEMBERED in bench.set(train__lr=0.1, train__epochs=9).run()["train_step"].message
    changes = [
        ("shards__dtype", "fp8", "bfloat16"),
        ("draft__window", None, "auto"),
        ("model__layer_ids", [1, 2, 3], None),
        ("hardware__env", {"CC": "clang"}, {}),
    ]
    statuses = {}
    for name, changed, original in changes:
        statuses[name] = bench.set(**{name: changed}).run()["train_step"].status
        bench.set(**{name: original})
    statuses["config"] = bench.edit_json("config.json", rms_norm_eps=0.01).run()["train_step"].status
    assert statuses == dict.fromkeys(statuses, "fail")


@pytest.mark.parametrize(
    "change",
    [
        lambda bench: bench.patch_vllm(MAIN.removeprefix("vllm/"), "'BROKEN' in os.environ", "True"),
        lambda bench: bench.set(engine__env__BROKEN="1"),
    ],
    ids=["vLLM's source", "engine.env"],
)
def test_the_engine_is_rehearsed_again_after_a_change_to_it(bench, change):
    with_server(bench, f"'BROKEN' in os.environ and {DIES}").remaining = ["extract"]
    assert bench.run()["rehearsal"].status == "pass"
    assert REMEMBERED in bench.run()["rehearsal"].message
    change(bench)
    assert bench.run()["rehearsal"].status == "fail"


def test_the_arguments_are_tried_again_after_a_change_to_vllm_or_its_environment(bench):
    bench.vllm().patch_vllm("__init__.py", "\n", "import os; assert 'BROKEN' not in os.environ").run()
    assert REMEMBERED in bench.run()["vllm_args"].message
    assert bench.set(engine__env__BROKEN="1").run()["vllm_args"].status == "fail"
    del bench.settings["engine"]["env"]["BROKEN"]
    bench.patch_vllm("entrypoints/cli/serve.py", "max-model-len", "max-len")
    assert [bench.run()["vllm_args"].status for _ in range(2)] == ["fail", "fail"]


def test_a_repeat_gives_the_same_report_without_the_slow_imports(bench):
    first = bench.run()
    script = """if True:
        import sys
        from tests.preflight.bench import STAGES, Settings, checks_for
        checks = checks_for(Settings.model_validate_json(sys.argv[1]), STAGES)
        print(*(check.message for check in checks if check.id in ("tokenizer", "data", "plan")))
        print(sorted({"torch", "transformers", "datasets"} & set(sys.modules)))
    """
    command = [sys.executable, "-c", script, Settings(**bench.settings).model_dump_json()]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    messages = [first[id].message for id in ("tokenizer", "data", "plan")]
    assert printed == f" {REMEMBERED} ".join(messages) + "\n[]\n"


@pytest.mark.parametrize(
    ("change", "id", "words"),
    [
        (lambda bench: tiny.save_conversations(bench.data, 30), "data", "The first 30 rows"),
        (lambda bench: tiny.save_conversations(bench.data, 30), "plan", "27 training samples"),
        (lambda bench: bench.set(data__max_samples=10), "plan", "9 training samples"),
        (lambda bench: bench.set(data__responses="keep"), "data", "supervised tokens"),
        (lambda bench: tiny.save_tokenizer(bench.model, None), "tokenizer", "no chat template"),
    ],
)
def test_the_data_and_the_tokenizer_are_read_again_after_a_change(bench, change, id, words):
    assert words not in bench.set(data__held_out=0.1).run()[id].message
    change(bench)
    assert words in bench.run()[id].message
