"""A plain server of our own answers, and then gives way to the engine. Both are the embedded server."""

import sys

import pytest

from eagle3pipe.engine.registry import list_engines
from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.preflight import context_of
from eagle3pipe.preflight.checks.gpus import _conflicts
from eagle3pipe.preflight.checks.plan import answers_first
from eagle3pipe.store.split import lack_answers
from eagle3pipe.system import progress
from tests.conftest import at_home
from tests.pipeline.test_extraction import assert_states_are_transformers
from tests.preflight.bench import Bench, write

pytestmark = pytest.mark.slow

VLLM = """
    import json, sys
    from eagle3pipe.engine.embedded.server import main
    given = dict(zip(sys.argv, sys.argv[1:]))
    connector = json.loads(given.get("--kv-transfer-config", "{}")).get("kv_connector_extra_config", {})
    sys.argv[1:] = [given["serve"], "--port", given["--port"], "--layer-ids", "2", "4", "5", "8"]
    sys.argv += ["--handover", connector.get("shared_storage_path", "/nowhere")]
    main()
"""


class Interrupted(Exception):
    pass


def interrupt_at(monkeypatch, label, done):
    def note(work):
        if work.label == label and work.done >= done and not work.ended:
            raise Interrupted

    monkeypatch.setattr(progress, "watchers", [note])


def test_each_server_is_loaded_once_whatever_fails(job, llama, tmp_path, monkeypatch):
    bench = Bench(tmp_path, llama, monkeypatch).gpus(1)  # so that two engines cannot be up at once
    write(bench.site, {"vllm/__init__.py": "", "vllm/entrypoints/cli/main.py": VLLM})
    write(bench.site, {"vllm-0.dist-info/METADATA": "Name: vllm\nVersion: 0.36.0"})
    path = ":".join([str(bench.site), *filter(None, sys.path)])
    job = job.but("engine.backend=vllm", f"engine.python={sys.executable}", f"engine.env.PYTHONPATH='{path}'")
    job = job.but("until=extract", "engine.keep=false", "engine.concurrency=2", "data.max_samples=16")

    def attempt(*overrides):
        with pytest.raises(Exception, match="Interrupted"):
            job.run(*overrides)
        [server] = list_engines()
        return server, context_of(job.artifacts(), ["extract"])

    with at_home(tmp_path / "home"):
        interrupt_at(monkeypatch, "answer", 4)
        plain, context = attempt("engine.answer_first=true")
        assert plain.handover is None and answers_first(context) and not list(_conflicts(context))
        interrupt_at(monkeypatch, "answer", 8)
        assert attempt()[0] == plain  # `auto` keeps to the server that is loaded
        interrupt_at(monkeypatch, "extract", 1)
        engine, _ = attempt()
        assert engine.handover and not plain.server.alive and not lack_answers(job.artifacts().splits)
        monkeypatch.setattr(progress, "watchers", [])
        assert job.run("engine.answer_first=true") == ["extract"]
        assert run_status(job.folder)["engine_loads"] == 2 and list_engines() == []
    assert_states_are_transformers(llama, job.artifacts().training_split, greedy=True)


def test_the_plan_offers_no_plain_server_once_the_rounds_have_begun(job):
    job = job.but("shards.disk_budget=300KB", "evaluate.max_samples=2", "until=extract")
    plain = job.but("engine.backend=vllm", "engine.answer_first=true")
    job.run("until=prepare")
    assert answers_first(context_of(plain.artifacts(), ["extract", "train"]))
    job.run()
    assert lack_answers(job.artifacts().splits)
    assert not answers_first(context_of(plain.artifacts(), ["extract", "train"]))
