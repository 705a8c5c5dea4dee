"""The report, waivers, resumed runs, and living beside our own engine."""

import importlib.util
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from eagle3pipe.engine.launch import launch_for
from eagle3pipe.engine.registry import registered
from eagle3pipe.engine.resident import use_engine
from eagle3pipe.preflight.checks import drafts, machine
from tests.preflight.bench import write

pytestmark = pytest.mark.slow

# An engine that is up and holds the GPUs, which is all that preflight can see of one.
IDLE_SERVER = """
    import sys
    from http.server import BaseHTTPRequestHandler, HTTPServer
    class Health(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
    HTTPServer(("127.0.0.1", int(sys.argv[-1])), Health).serve_forever()
"""
MAIN = "vllm/entrypoints/cli/main.py"


@contextmanager
def resident(bench, launch=launch_for):
    write(bench.site, {MAIN: IDLE_SERVER})
    context = bench.context()
    with use_engine(launch(context.settings, context.target), context.target, context.settings.engine):
        yield


def test_the_report_is_stored_as_it_is_returned(bench):
    checks = bench.set(data__max_length=5000).run()
    stored = json.loads((bench.folder / "run/preflight.json").read_text())["checks"]
    assert stored == [vars(check) for check in checks.values()]
    assert list(stored[0]) == ["id", "status", "message", "fix"]


def test_a_waived_failure_warns_and_no_longer_holds_back_other_checks(bench):
    bench.vllm().set(engine__tensor_parallel_size=3)
    assert bench.run()["vllm_args"].status == "skip"
    checks = bench.set(preflight__waive=["tensor_parallel"]).run()
    assert (checks["tensor_parallel"].status, checks["vllm_args"].status) == ("warn", "pass")
    assert checks["gpus"].status == "fail"


def test_what_cannot_run_is_skipped_with_its_reason(bench):
    shutil.rmtree(bench.model)
    checks = bench.run()
    for id in ("weights", "tensors", "kv_cache", "draft", "tokenizer", "data", "plan"):
        assert (checks[id].status, "`model`" in checks[id].message) == ("skip", True), checks[id]


def test_bad_data_is_found_although_the_model_is_missing_too(bench):
    shutil.rmtree(bench.model)
    bench.data.write_text("")
    assert "holds no rows" in bench.run()["data"].message


def test_a_check_that_crashes_fails_alone(bench):
    bench.monkeypatch.setattr(machine.psutil, "net_if_stats", lambda: 1 / 0)
    (failed,) = [check for check in bench.run().values() if check.status == "fail"]
    assert (failed.id, "ZeroDivisionError" in failed.message) == ("environment", True)


def test_a_resumed_run_checks_only_what_remains(bench):
    bench.run()
    bench.vllm(count=0).set(engine__python="/no/python").data.unlink()
    shutil.rmtree(bench.model)
    bench.remaining = ["export", "evaluate"]
    assert {id: check.status for id, check in bench.run().items()} == {
        "model": "pass",
        "speculators_api": "pass",
    }
    bench.remaining = []
    assert bench.run() == {}


def test_a_probe_that_hangs_is_ended(bench):
    pid = bench.folder / "pid"
    hang = f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    bench.vllm().patch_vllm("__init__.py", "\n", hang).set(preflight__probe_timeout=8)
    check = bench.run()["vllm_args"]
    assert (check.status, "preflight.probe_timeout" in check.message) == ("fail", True)
    assert not psutil.pid_exists(int(pid.read_text()))


def test_our_own_engine_is_not_a_gpu_in_use(bench):
    bench.vllm(count=2, free=2000).set(engine__tensor_parallel_size=2, preflight__rehearse=True)
    assert bench.run()["memory"].status == "fail"
    with resident(bench):
        checks = bench.run()
        assert [check for check in checks.values() if check.status == "fail"] == []
        for id in ("all_reduce", "rehearsal"):
            assert (checks[id].status, "resident engine" in checks[id].message) == ("skip", True)
        assert "model load" not in checks["plan"].message

        other = bench.set(model__layer_ids=[1, 2, 3]).run()["gpus"]
        assert (other.status, "eagle3pipe engine stop" in other.fix) == ("fail", True)


def test_a_reinstall_after_the_first_load_is_warned_of_from_then_on(bench):
    bench.vllm().run()
    write(bench.folder, {"run/loads/first": ""})
    bench.vllm(version="0.37.0")
    for _ in range(2):
        check = bench.run()["vllm_files"]
        assert (check.status, "it was 0.36.0, and is 0.37.0" in check.message) == ("warn", True)


def test_a_speculators_that_has_drifted_is_caught(bench):
    installed = Path(importlib.util.find_spec("speculators").origin).parent
    drifted = shutil.copytree(installed, bench.folder / "speculators", ignore=lambda *_: ["__pycache__"])
    (drifted / "proposals/greedy.py").rename(drifted / "proposals/simple.py")
    bench.monkeypatch.setattr(drafts, "package_folder", lambda _: drifted)
    bench.remaining = ["export"]
    check = bench.run()["speculators_api"]
    assert check.status == "fail"
    assert "is now in speculators.proposals.simple" in check.message


def test_secrets_stay_out_of_the_report(bench):
    bench.vllm().set(engine__env__MY_TOKEN="hunter2-and-more", engine__args=["--hf-token", "open-sesame"])
    bench.patch_vllm(
        "__init__.py", "\n", "import os, sys; sys.exit(f'{os.environ[\"MY_TOKEN\"]} {sys.argv[-2:]}')"
    )
    assert bench.run()["vllm_args"].status == "fail"
    for name in ("preflight.json", "logs/preflight-vllm_args.log"):
        kept = (bench.folder / "run" / name).read_text()
        assert ["--hf-token" in kept, "hunter2" in kept, "open-sesame" in kept] == [True, False, False]


def test_a_rehearsal_starts_a_cut_down_engine_and_reports_how_it_died(bench):
    dying = """
        import json, sys
        layers = json.load(open(f"{sys.argv[2]}/config.json"))["num_hidden_layers"]
        weights = sys.argv[sys.argv.index("--load-format") + 1]
        raise RuntimeError(f"no kernel for {layers} layers of {weights}")
    """
    write(bench.vllm().set(preflight__rehearse=True).site, {MAIN: dying})
    check = bench.run()["rehearsal"]
    assert (check.status, "no kernel for 4 layers of dummy" in check.message) == ("fail", True), check
    assert registered() == []
