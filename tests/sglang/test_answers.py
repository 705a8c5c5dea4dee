"""`engine.answer_urls` against SGLang's protocol classes. Its server does not run here."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from eagle3pipe.engine.answer_server import examine
from eagle3pipe.engine.client import Client, Request
from tests.engine.scripted import PROBE
from tests.engine.test_answer_server import WHOLE, pool_of
from tests.sglang.test_classes import INSTALLED, pytestmark  # noqa: F401


def test_sglang_understands_the_requests_and_its_replies_are_understood(tmp_path):
    async def ask(url):
        async with Client(url, None, 60) as client, pool_of(url) as pool:
            up_to_the_context = Request([5], 99, 0.7, 0.9, 3, (12,))
            return await examine(client, "acme/tiny-1", PROBE), await pool.answer(up_to_the_context)

    env = {"PYTHONPATH": f"{INSTALLED}{os.pathsep}{Path(__file__).parents[2]}", "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "tests.sglang.protocol_server"]
    with subprocess.Popen(
        command, env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        model, reply = asyncio.run(ask(server.stdout.readline().strip()))
        understood = json.loads(server.communicate()[0].splitlines()[-1])
    assert (model.name, model.source, model.architectures) == ("chat", "acme/tiny-1", ["LlamaForCausalLM"])
    assert (reply.answer, reply.cut_off) == (WHOLE, False)
    expected = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert understood.items() >= expected.items()
