"""What the recorder costs: python -m scripts.benchmarks.recorder WORK_DIR [--traffic agent.csv]

The recorder gets one core. A mock server, which answers at once, shares the others with the client. A chunk
carries the time at which it was sent. Every delay is measured with and without the recorder.

`--traffic` is a CSV of requests, with the columns request, session, parent, shared, input, output and turn. A
prompt has `input` tokens, `shared` of them its parent's. Unless `turn` is `new`, the parent's answer follows.
"""

import argparse
import asyncio
import csv
import json
import multiprocessing
import os
import random
import re
import socket
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import numpy as np
import psutil
from aiohttp import web

from eagle3pipe.data.readers.sources import read_source
from eagle3pipe.recorder.status import Traffic
from eagle3pipe.recorder.writer import RowWriter
from eagle3pipe.settings.data import Source
from eagle3pipe.system.files import size_of
from scripts.tools.recorder_process import RunningRecorder, recording

STREAMS, STEP_SECONDS, VOCABULARY = 256, 0.05, 163_840
CHUNK = (
    'data: {"id":"chatcmpl-87038c47b9bd9983","object":"chat.completion.chunk","created":1799074012,'
    '"model":"mock","choices":[{"index":0,"delta":{"content":"@%d"},"logprobs":null,"finish_reason":%s,'
    '"token_ids":%s}]%s}\n\n'
)
SENT_AT = re.compile(rb'"@(\d+)"')


def mock_server(listener: socket.socket) -> None:
    """A request's `mock` field says how to answer: with how many tokens, and at what pace."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=100_000).tolist()

    async def chat(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        wanted, with_ids = body["mock"], body.get("return_token_ids")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        prompt = [random.randrange(VOCABULARY), *ids[1 : wanted["prompt"]]] if with_ids else None
        more = f',"prompt_token_ids":{json.dumps(prompt, separators=(",", ":"))}'
        for left in reversed(range(wanted["answer"])):
            if "phase" in wanted:
                await asyncio.sleep(STEP_SECONDS - (time.monotonic() - wanted["phase"]) % STEP_SECONDS)
            token = f"[{random.randrange(VOCABULARY)}]" if with_ids else "null"
            chunk = CHUNK % (time.monotonic_ns(), "null" if left else '"stop"', token, more)
            await response.write(chunk.encode())
            await asyncio.sleep(0)
            more = ""
        await response.write(b"data: [DONE]\n\n")
        return response

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/v1/chat/completions", chat)
    web.run_app(app, sock=listener, print=None, backlog=2048)


async def ask(client: aiohttp.ClientSession, url: str, **wanted: float) -> tuple[float, list[float]]:
    """Return the milliseconds until the first token, and those that each chunk took."""
    text = "word" * int(wanted["prompt"])
    body = json.dumps({"messages": [{"role": "user", "content": text}], "stream": True, "mock": wanted})
    began, first, delays, rest = time.monotonic_ns(), 0, [], b""
    async with client.post(f"{url}/v1/chat/completions", data=body) as reply:
        async for data in reply.content.iter_any():
            now = time.monotonic_ns()
            whole, _, rest = (rest + data).rpartition(b"\n\n")
            delays += [(now - int(sent)) / 1e6 for sent in SENT_AT.findall(whole)]
            if delays and not first:
                first = now
    assert len(delays) == wanted["answer"]
    return (first - began) / 1e6, delays


async def streams(client: aiohttp.ClientSession, url: str, pace: str) -> tuple[float, list[float]]:
    """Return the tokens a second over all streams, and each chunk's delay."""
    paces = {
        "spread evenly": [{"phase": STEP_SECONDS * each / STREAMS} for each in range(STREAMS)],
        "all at each step": [{"phase": 0}] * STREAMS,
        "as fast as possible": [{}] * STREAMS,
    }
    began = time.monotonic()
    replies = await asyncio.gather(
        *(ask(client, url, prompt=1000, answer=600, **each) for each in paces[pace])
    )
    delays = [delay for _, each in replies for delay in each]
    return len(delays) / (time.monotonic() - began), delays


async def measure_delays(server: str, recorder: RunningRecorder) -> None:
    process = psutil.Process(recorder.process.pid)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        for pace in ("spread evenly", "all at each step", "as fast as possible"):
            for name, url in (("direct", server), ("recorded", recorder.url)):
                process.cpu_percent()
                rate, delays = await streams(client, url, pace)
                print(
                    f"{pace}, {name}: {rate:,.0f} tokens/s; a chunk takes {median(delays):.2f} ms "
                    f"(99%: {quantiles(delays, n=100)[-1]:.1f}); {process.cpu_percent():.0f}% of the core"
                )
        for name, url in (("direct", server), ("recorded", recorder.url)):
            firsts = [(await ask(client, url, prompt=100_000, answer=2))[0] for _ in range(50)]
            print(f"first token of 100,000, {name}: {median(firsts):.1f} ms (slowest {max(firsts):.1f})")


async def measure_memory(recorder: RunningRecorder) -> None:
    async def send(count: int) -> None:
        for _ in range(count):
            await ask(client, recorder.url, prompt=4000, answer=20)

    async with aiohttp.ClientSession() as client:
        sent = 0
        for total in (3200, 32_000):
            await asyncio.gather(*(send((total - sent) // 16) for _ in range(16)))
            sent, memory = total, psutil.Process(recorder.process.pid).memory_info().rss
            print(f"memory after {total:,} requests: {memory / 1e6:.0f} MB")


class Trace:
    """Random tokens with the lengths and the shared prefixes of a CSV."""

    def __init__(self, path: Path) -> None:
        self.requests = list(csv.DictReader(path.read_text().splitlines()))
        self._taken, self._own, rng = [], [], np.random.default_rng(0)
        for each in self.requests:
            answer = 0 if each["turn"] == "new" else int(self.requests[int(each["parent"])]["output"])
            self._taken.append(int(each["shared"]) + answer)
            new = int(each["input"]) + int(each["output"]) - self._taken[-1]
            self._own.append(rng.integers(VOCABULARY, size=new, dtype=np.uint32))
        self.distinct = sum(map(len, self._own))

    def _tokens(self, number: int) -> "array[int]":
        parts, wanted = [self._own[number]], self._taken[number]
        while wanted:
            number = int(self.requests[number]["parent"])
            parts.append(self._own[number][: max(wanted - self._taken[number], 0)])
            wanted = min(wanted, self._taken[number])
        return array("I", np.concatenate(parts[::-1]).tobytes())

    def rows(self, at_once: bool) -> Iterator[dict]:
        """One session after another, or all sessions taking turns."""
        seen, turns = Counter(), []
        for each in self.requests:
            turns.append(seen[each["session"]] if at_once else 0)
            seen[each["session"]] += 1
        for number in sorted(range(len(turns)), key=turns.__getitem__):
            tokens, start = self._tokens(number), int(self.requests[number]["input"])
            facts = {"began": time.time(), "ended": time.time(), "text": random.randbytes(40).hex()}
            yield facts | {"prompt_token_ids": tokens[:start], "token_ids": tokens[start:]}


def measure_size(trace: Trace, folder: Path, at_once: bool) -> None:
    traffic = Traffic()
    writer = RowWriter(folder, 20 * 10**9, traffic)
    for sent, row in enumerate(trace.rows(at_once)):
        while sent - traffic.rows > 100:
            time.sleep(0.01)
        writer.submit([row])
    writer.close()
    stored = (row.content for row in read_source(Source(path=str(folder)), None, "data.path"))
    for expected, found in zip(trace.rows(at_once), stored, strict=True):
        assert all(expected[name] == found[name] for name in ("prompt_token_ids", "token_ids"))
    print(
        f"{'sessions at once' if at_once else 'sessions in turn'}: {trace.distinct:,} distinct tokens, "
        f"{size_of(folder) / trace.distinct:.2f} bytes each, in {len(list(folder.iterdir()))} files"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="a new folder")
    parser.add_argument("--traffic", type=Path, help="also measure the bytes for each distinct token")
    options = parser.parse_args()
    own_core, *others = os.sched_getaffinity(0)
    os.sched_setaffinity(0, others)
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    server = f"http://127.0.0.1:{listener.getsockname()[1]}"
    multiprocessing.get_context("fork").Process(target=mock_server, args=[listener], daemon=True).start()
    for name, measure in (("delays", lambda each: measure_delays(server, each)), ("memory", measure_memory)):
        with recording(server, options.work / name) as recorder:
            time.sleep(1)  # until all its threads are there
            for thread in psutil.Process(recorder.process.pid).threads():
                os.sched_setaffinity(thread.id, [own_core])
            asyncio.run(measure(recorder))
            print(recorder.stop())
    if options.traffic:
        trace = Trace(options.traffic)
        measure_size(trace, options.work / "in_turn", at_once=False)
        measure_size(trace, options.work / "at_once", at_once=True)


if __name__ == "__main__":
    main()
