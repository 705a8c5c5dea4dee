"""What the rehearsals meet before the download, and that they leave nothing behind."""

import subprocess
import sys
import time

import pytest

from eagle3pipe.engine.registry import registered
from eagle3pipe.settings import Settings
from eagle3pipe.store.record import loads_of
from eagle3pipe.system.processes import Mark
from eagle3pipe.training.rehearsal import training_folder
from flows.config import load_settings
from tests.pipeline.runs import wait_for
from tests.preflight.bench import write

pytestmark = pytest.mark.slow

MAIN = "vllm/entrypoints/cli/main.py"
# A vLLM that comes up, tokenizes rightly, and gives states; FAULT is run on each request.
SERVER = """
    import json, os, sys, uuid
    from http.server import BaseHTTPRequestHandler, HTTPServer
    import numpy as np
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer
    plain = "--kv-transfer-config" not in sys.argv
    connector = plain or json.loads(sys.argv[sys.argv.index("--kv-transfer-config") + 1])
    folder = plain or connector["kv_connector_extra_config"]["shared_storage_path"]
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, reply={"data": [{"id": "target"}]}):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize":
                tokenizer = Tokenizer.from_file(f"{sys.argv[2]}/tokenizer.json")
                return self.do_GET({"tokens": tokenizer.encode(request["prompt"]).ids})
            answer = [5] * request["max_tokens"]
            tokens = np.array(request["prompt"] + answer[:-1])
            states = np.random.rand(len(tokens), 4, 64).astype("float32")
            FAULT
            choice = {"token_ids": answer, "finish_reason": "length"}
            if plain:
                return self.do_GET({"choices": [choice]})
            path = f"{folder}/{uuid.uuid4()}.safetensors"
            save_file({"token_ids": tokens, "hidden_states": states}, path)
            self.do_GET({"choices": [choice], "kv_transfer_params": {"hidden_states_path": path}})
    HTTPServer.request_queue_size = 128
    HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""
DIES = "sys.exit('RuntimeError: no kernel image')"


def with_server(bench, fault):
    bench.vllm().set(preflight__rehearse=True, data__temperature=0.6, engine__concurrency=6)
    write(bench.site, {MAIN: SERVER.replace("FAULT", fault)})
    return bench


@pytest.mark.parametrize("preset", ["kimi_k25", "kimi_k25_nvfp4"])
def test_the_kimi_presets_rehearse(preset):
    assert load_settings([f"+model={preset}"]).preflight.rehearse


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("pass", "pass", "the canary's requests"),
        (f"len(request['prompt']) > 100 and {DIES}", "fail", "no kernel image"),
        (f"request['temperature'] and {DIES}", "fail", "no kernel image"),
        (f"request['logprobs'] and {DIES}", "fail", "no kernel image"),
        ("states = states[:, :3].copy()", "fail", "shape"),
        ("states *= np.nan", "warn", "NaN"),
    ],
    ids=["sound", "long prefill", "sampling", "log-probabilities", "a layer short", "not finite"],
)
def test_the_engine_is_taken_through_prefill_decoding_and_the_canary(bench, fault, status, words):
    check = with_server(bench, fault).run()["rehearsal"]
    assert (check.status, words in check.message) == (status, True), check
    assert registered() == [] and not (bench.folder / "run/rehearsal.partial").exists()


def test_what_a_killed_rehearsal_left_does_not_hold_up_the_next(bench):
    hangs = bench.folder / "hangs"
    hangs.touch()
    with_server(bench, f"os.path.exists({str(hangs)!r}) and __import__('time').sleep(600)")
    script = (
        "import sys; from tests.preflight.bench import Settings, checks_for; "
        "checks_for(Settings.model_validate_json(sys.argv[1]), ['extract'])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, Settings(**bench.settings).model_dump_json()]
    ) as killed:
        [left] = wait_for(registered, killed)
        killed.kill()
    hangs.unlink()
    checks = bench.run()
    assert (checks["gpus"].status, checks["rehearsal"].status) == ("pass", "pass")
    assert not left.server.alive


def with_ranks(bench, fault):
    """Two ranks, in each of which `fault` replaces a method of the real trainer."""
    site = f"""
        import os
        if "eagle3pipe.training.rank" in open("/proc/self/cmdline").read() and "RANK" in os.environ:
            from eagle3pipe.training.optimizer import Optimizer
            from eagle3pipe.training.step import TrainStep
            {fault}
    """
    write(bench.folder, {"ranks/sitecustomize.py": site})
    bench.set(train__nproc=2, train__batch_tokens=256, preflight__rehearse=True).remaining = ["train"]
    return bench.set(hardware__env={"PYTHONPATH": str(bench.folder / "ranks")})


def test_a_checkpoint_that_the_second_rank_cannot_load_is_met_in_preflight(bench):
    checks = with_ranks(
        bench, "if os.environ['RANK'] == '1': Optimizer.load = lambda *_: {}['moments']"
    ).run()
    assert (checks["train_step"].status, "KeyError: 'moments'" in checks["train_step"].message) == (
        "fail",
        True,
    )
    assert "Traceback" in (bench.folder / "run/logs/preflight-train_step.log").read_text()
    assert not (bench.folder / "run/rehearsal.partial").exists()


def test_ranks_that_hang_are_ended_without_waiting_for_a_checkpoint(bench, monkeypatch):
    stepping = bench.folder / "stepping"
    with_ranks(
        bench, f"TrainStep.step = lambda *_: open({str(stepping)!r}, 'w') and __import__('time').sleep(9999)"
    )
    clock = time.monotonic
    monkeypatch.setattr(
        "eagle3pipe.preflight.context.time",
        type("Late", (), {"monotonic": lambda: clock() + 10**6 * stepping.exists()}),
    )
    check = bench.run()["train_step"]
    assert (check.status, "preflight.probe_timeout" in check.message) == ("fail", True)
    assert not Mark("training", f"0:{training_folder(bench.folder / 'run/rehearsal.partial')}").processes()


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [("pass", "pass", "first as a plain server"), (f"plain and {DIES}", "fail", "no kernel image")],
)
def test_a_plain_server_that_is_to_answer_first_is_rehearsed_too(bench, fault, status, words):
    check = with_server(bench, fault).set(engine__answer_first=True).run()["rehearsal"]
    assert check.status == status and words in check.message
    assert registered() == [] and not loads_of(bench.folder / "run")
