"""What preflight makes of the servers in `engine.answer_urls`, and of the GPUs that they hold."""

import json
from dataclasses import replace

import pytest

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.engine.answer_server import ServedModel
from eagle3pipe.preflight.checks.gpus import PUT_OFF
from eagle3pipe.preflight.checks.servers import _judge_model
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.settings.model import ModelSettings
from tests.engine.scripted import Script, serving


@pytest.fixture
def script(target):
    chat = load_chat(ModelSettings(path=target.path), target)
    return Script(tokenize=chat.encode, cards=[{"id": "chat", "root": "/srv/model", "max_model_len": 200}])


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"cards": [{"id": "chat", "max_model_len": 100}]}, "fail", "takes 100 tokens"),
        ({"key": "another"}, "fail", "refuses our key"),
        ({"before": lambda *_: 503}, "warn", "is examined when it works"),
    ],
)
def test_a_wrong_server_fails_and_a_busy_one_warns(bench, script, changes, status, words):
    vars(script).update(changes)
    with serving(script) as url:
        bench.set(engine__answer_urls=[url], engine__urls=[url]).remaining = ["extract"]
        check = bench.run()["answer_servers"]
    assert (check.status, words in check.message) == (status, True), check


@pytest.mark.parametrize(
    ("source", "architectures", "status", "words"),
    [
        ("nvidia/Tiny-2.5-NVFP4", [], "pass", "the same tokens"),
        ("/hub/models--acme--Tiny-2.5/snapshots/0a1b", ["LlamaForCausalLM"], "pass", "the same tokens"),
        ("/models/current", [], "warn", "does not show it to be acme/Tiny-2.5"),
        ("acme/Tiny-2.6", [], "fail", "serves acme/Tiny-2.6, not acme/Tiny-2.5"),
        ("acme/Tiny-2.5", ["Qwen3ForCausalLM"], "fail", "a Qwen3ForCausalLM"),
        (None, [], "fail", "hidden_size is 32, not 64"),
    ],
)
def test_what_a_server_tells_of_its_model_is_held_against_ours(
    target, tmp_path, source, architectures, status, words
):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"hidden_size": 32}}))
    model = ServedModel("chat", source or str(tmp_path), None, architectures=architectures)
    found = _judge_model("http://127.0.0.1:8000", model, replace(target, path="acme/Tiny-2.5"))
    assert (found.status, words in found.message) == (status, True), found


def test_nothing_is_tried_on_the_cards_of_the_server_and_it_is_not_needed_once_it_has_answered(
    bench, script, monkeypatch
):
    bench.vllm(count=2, free=5000).remaining += ["train"]
    bench.set(engine__tensor_parallel_size=2, preflight__rehearse=True)
    with serving(script) as url:
        before = bench.set(engine__answer_urls=[url]).run()
    monkeypatch.setattr(PreflightContext, "answers_due", False)
    after = bench.run()
    for checks in (before, after):
        assert [id for id, check in checks.items() if check.status == "fail"] == []
        assert {checks[id].message for id in ("eagle3", "all_reduce", "train_step", "rehearsal")} == {PUT_OFF}
    assert before.keys() - after.keys() == {"answer_servers"}
