"""Can extraction keep up with any engine? Its whole client side, at Kimi's width, against plain writes.

    python -m scripts.benchmarks.shards [--folder DIR] [--gigabytes 2] [--dtype fp8]

The source costs nothing: a server that answers each request with a new link to one ready file in /dev/shm.
From there on it is the real code: HTTP, the checks of each sample, checksums, shards and their records.
Sizes and rates count the states as the engine gives them, in bfloat16.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from eagle3pipe.engine.canary import Canary
from eagle3pipe.engine.client import Client
from eagle3pipe.engine.pool import Pool
from eagle3pipe.engine.tolerance import StateTolerance
from eagle3pipe.extraction.extractor import Extractor
from eagle3pipe.extraction.packer import Work
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.states import Dtype, Layout
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.samples import SampleSet, SampleWriter, pack
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.split import Sampling, Split

WIDTH, TOKENS, SHARD_TOKENS = 7168, 1024, 16384
_WARM_BYTES = 4 * 10**9
SAMPLE_BYTES = (TOKENS - 1) * 4 * WIDTH * 2


def save_states(path: Path) -> None:
    import torch
    from safetensors.torch import save_file

    states = torch.randn(TOKENS - 1, 4, WIDTH).bfloat16()
    save_file({"hidden_states": states, "token_ids": torch.arange(TOKENS - 1)}, path)


def serve(ready: Path) -> str:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._send({"data": [{"id": "target"}]})

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            path = ready.with_stem(uuid.uuid4().hex)
            path.hardlink_to(ready)
            choice = {"token_ids": [0], "finish_reason": "length"}
            self._send({"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(path)}})

        def _send(self, content: object) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def write_plainly(folder: Path, samples: int, _url: str) -> float:
    block, began = np.random.default_rng(0).bytes(SAMPLE_BYTES), time.perf_counter()
    for first in range(0, samples, SHARD_TOKENS // TOKENS):
        with (folder / str(first)).open("wb") as file:
            for _ in range(min(SHARD_TOKENS // TOKENS, samples - first)):
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
    return time.perf_counter() - began


def extract(dtype: Dtype, folder: Path, samples: int, url: str) -> float:
    if dtype == "fp8":
        import torch  # noqa: F401, as the canary has by then
    writer, sample = SampleWriter(folder / "samples"), pack(list(range(TOKENS)), [1] * TOKENS)
    for row in range(samples):
        writer.add(replace(sample, id=f"{row:032x}"), "benchmark", row, False)
    writer.finish({"summary": {}, "first_rejections": {}, "stop_token_ids": [], "tokenizer_probe": ["", []]})
    captured = Layout([2, 30, 58, 61], WIDTH)
    store = ShardStore.of(folder / "shards/all", replace(captured, dtype=dtype), "", "")
    split = Split(
        SampleSet(folder / "samples"), False, Sampling(TOKENS, 1), Answers(folder / "answers"), store
    )

    async def feed() -> None:
        client, engine = Client(url, None, 600, captured), EngineSettings(concurrency=8)
        # A prefill has one token's log-probabilities to check, so leaving out the head saves next to nothing.
        head = SimpleNamespace(logprob_errors=lambda _: np.empty((0, 2)))
        canary = Canary(head, StateTolerance(store.layout.layer_ids, np.zeros(4), engine.min_cosine))
        works = [Work(split, [], split.ids)]
        async with client:
            await Extractor(
                Pool([client], [0]), works, engine, SHARD_TOKENS, lambda *_: None, canary, captured
            ).run()

    began = time.perf_counter()
    asyncio.run(feed())
    seconds = time.perf_counter() - began
    assert not split.index.ledger().unrecorded(split.usable()).any() and not split.set_aside()
    return seconds


def warm_memory(size: int) -> None:
    """In a virtual machine, memory that was not used lately is so slow that it would decide either result."""
    np.ones(size, np.uint8)


def measure(
    work: Callable[[Path, int, str], float], base: Path, samples: int, url: str
) -> tuple[float, float]:
    """Megabytes a second, and the process's peak memory in megabytes."""
    with tempfile.TemporaryDirectory(dir=base) as folder:
        os.sync()
        warming = multiprocessing.get_context("fork").Process(target=warm_memory, args=[_WARM_BYTES])
        warming.start()
        warming.join()
        seconds = work(Path(folder), samples, url)
    return samples * SAMPLE_BYTES / seconds / 1e6, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--gigabytes", type=float, default=2, help="of the small runs")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--large", type=int, default=10, help="times the size of the small runs; 0 for none")
    parser.add_argument("--dtype", choices=["bfloat16", "fp8"], default="bfloat16", help="of the shards")
    options = parser.parse_args()
    samples = round(options.gigabytes * 1e9 / SAMPLE_BYTES)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as handover,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as apart,
    ):
        apart.submit(save_states, Path(handover, "ready.safetensors")).result()
        url = serve(Path(handover, "ready.safetensors"))
        ratios = []
        print("| data | plain writes | shards | ratio | peak memory |\n| --- | --- | --- | --- | --- |")
        counts = [samples] * options.pairs
        if options.large:
            counts.append(options.large * samples)
        for count in counts:
            plain, _ = apart.submit(measure, write_plainly, options.folder, count, url).result()
            ours, memory = apart.submit(
                measure, partial(extract, options.dtype), options.folder, count, url
            ).result()
            ratios.append(ours / plain)
            row = (
                f"{count * SAMPLE_BYTES / 1e9:.0f} GB | {plain:.0f} MB/s | {ours:.0f} MB/s | {ratios[-1]:.0%}"
            )
            print(f"| {row} | {memory:.0f} MB |", flush=True)
    print(f"\nMedian ratio: {statistics.median(ratios):.0%}")


if __name__ == "__main__":
    main()
