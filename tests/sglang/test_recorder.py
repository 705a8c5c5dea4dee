"""The recorder against SGLang's protocol classes, and a run against its request logger."""

import os
import subprocess
import sys
from pathlib import Path

import httpx

from scripts.tools.recorder_process import recorded_rows, recording
from tests.recorder.servers import ANSWER, CHAT, PROMPT, asking
from tests.sglang.test_classes import INSTALLED, pytestmark  # noqa: F401


def test_sglangs_replies_pass_unchanged_and_their_ids_and_its_log_are_read(tmp_path):
    env = {"PYTHONPATH": f"{INSTALLED}{os.pathsep}{Path(__file__).parents[2]}", "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "tests.sglang.recorded_server", str(tmp_path)]
    requests = [
        (CHAT, asking()),
        (CHAT, asking(return_token_ids=True)),
        (CHAT, asking(stream=True)),
        (CHAT, asking(stream=True)),
        (CHAT, asking(stream=True, return_output_ids_in_sglext=True)),
        ("/v1/completions", {"model": "tiny", "prompt": "A", "stream": True}),
    ]
    with subprocess.Popen(
        command, env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        url = server.stdout.readline().strip()
        with recording(url, tmp_path / "logs") as recorder:
            for route, request in requests:
                direct, through = (httpx.post(each + route, json=request) for each in (url, recorder.url))
                assert (through.status_code, through.content) == (200, direct.content)
            recorder.stop()
        assert server.communicate()[0].count("refused") == 1  # after that, the option is left out
    ids = [(list(row["prompt_token_ids"]), list(row["token_ids"])) for row in recorder.rows()]
    assert ids == [(PROMPT, ANSWER)] * len(requests)

    (whole,), (cut,) = recorded_rows(tmp_path / "level3"), recorded_rows(tmp_path / "level2")
    assert (whole["prompt_token_ids"], whole["token_ids"], cut.reason) == (
        PROMPT * 500,
        ANSWER,
        "cut by SGLang",
    )
