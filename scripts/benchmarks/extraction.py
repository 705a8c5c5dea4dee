"""Tokens of shards an engine-hour: ours, the first release's, the peers' way, and the limit.

    python -m scripts.benchmarks.extraction WORK_DIR [--samples 1200] [--scale 4] [OVERRIDE ...]

It needs one GPU with 50 GB and vLLM. The model is one rank's share of Kimi-K2.5 with dummy weights, and its
cache is as large as eight SM120 cards leave. `--scale` divides that and all lengths. Up to three servers
are started with the preset's commands, and are timed one after another. One card has no all-reduce.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from eagle3pipe.engine.client import Client, Request
from eagle3pipe.engine.concurrency import ServerLoad
from eagle3pipe.engine.handover import wait_for_writer
from eagle3pipe.engine.launch import Launch, answering_launch, launch_for
from eagle3pipe.engine.registry import Resident
from eagle3pipe.engine.resident import use_engine
from eagle3pipe.extraction.answering import answer_on
from eagle3pipe.extraction.packer import Work
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.run import Run
from eagle3pipe.store.record import hold
from eagle3pipe.store.split import Split
from eagle3pipe.system import progress
from eagle3pipe.system.files import remove
from flows.config import load_settings
from scripts.benchmarks import rank_share

# Before scaling. The cache is what the cards are reported to hold without states, at 70,272 bytes a token.
CACHE_BYTES, MEAN_PROMPT, MEAN_ANSWER = 190_000 * 70_272, 200, 1500
LOAD_SECONDS = 18 * 60
FIRST_RELEASE = ["engine.concurrency=64", "engine.flags.max_num_seqs=128"]
PEERS_GENERATE, PEERS_PREFILL = 64, 32  # requests in flight, by default, in speculators 0.9.0
FLOOD = 384  # more than a server runs at once
FEWER = 3  # ways with few requests in flight get this much fewer samples, and so as many waves of them
WAYS = {  # with the servers that each needs
    "limit": ["plain"],
    "first": ["plain", "ours"],
    "kept": ["ours"],
    "one": ["ours"],
    "release": ["release"],
    "peers": ["plain", "ours"],
}
KEPT = "data.responses=keep"


@dataclass(frozen=True)
class Timed:
    tokens: int  # of prompts and answers
    seconds: float
    server: str = "| | |"  # its mean running requests, the share of its cache in use, and its preemptions

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def then(self, prefill: "Timed") -> "Timed":
        return replace(self, seconds=self.seconds + self.tokens / prefill.rate)


def figures(server: Resident) -> tuple[float, ...]:
    names = ("vllm:num_requests_running", "vllm:kv_cache_usage_perc", "vllm:num_preemptions_total")
    lines = httpx.get(f"{server.url}/metrics", trust_env=False, verify=False).text.splitlines()
    families = text_string_to_metric_families("\n".join(line for line in lines if line.startswith(names)))
    found = {sample.name: sample.value for family in families for sample in family.samples}
    return tuple(found[name] for name in names)


def timed(server: Resident, work: Callable[[], int]) -> Timed:
    """From the first sample on: an engine's canary is paid once a load, however long the run."""
    seen, over, began = [figures(server)], threading.Event(), [time.monotonic()]

    def look() -> None:
        while not over.wait(0.5):
            seen.append(figures(server))

    def note(each: progress.Progress) -> None:
        if each.label in ("answer", "extract") and each.started != began[-1]:
            began.append(each.started)
            del seen[1:]

    progress.watchers.append(note)
    (looking := threading.Thread(target=look, daemon=True)).start()
    tokens = work()
    seconds = time.monotonic() - began[-1]
    over.set()
    looking.join()
    progress.watchers.remove(note)
    running, used, _ = map(statistics.mean, zip(*seen, strict=True))
    preempted = figures(server)[2] - seen[0][2]
    return Timed(tokens, seconds, f"| {running:.0f} | {used:.0%} | {preempted:.0f}")


async def _ask_all(
    server: Resident,
    ask: Callable[[Client, Request], Awaitable[list[int]]],
    requests: list[Request],
    most: int,
) -> list[list[int]]:
    slots = asyncio.Semaphore(most)

    async def one(request: Request) -> list[int]:
        async with slots:
            return await ask(client, request)

    async with Client(server.url, server.key, 600) as client:
        return await asyncio.gather(*map(one, requests))


def bare(server: Resident, requests: list[Request], most: int) -> list[list[int]]:
    """Prompts with their answers. Nothing is checked or kept: states are deleted once they are written."""

    async def ask(client: Client, request: Request) -> list[int]:
        if not server.handover:
            return request.prompt + (await client.answer(request)).answer
        reply = await client._completions(vars(request), kv_transfer_params={"include_output_tokens": True})
        await asyncio.to_thread(discard, reply["kv_transfer_params"]["hidden_states_path"])
        return request.prompt + reply["choices"][0]["token_ids"]

    def discard(path: str) -> None:
        wait_for_writer(Path(f"{path}.lock"), 120)
        for each in (path, f"{path}.lock"):
            Path(each).unlink()

    return asyncio.run(_ask_all(server, ask, requests, most))


def as_first_released(launch: Launch) -> Launch:
    """Return the launch without the two options that have since made it faster."""
    command = list(launch.command)
    watermark = command.index("--watermark")
    del command[watermark : watermark + 2]
    place = command.index("--speculative-config") + 1
    speculation = json.loads(command[place])
    speculation.pop("num_speculative_tokens_per_batch_size", None)
    command[place] = json.dumps(speculation)
    return replace(launch, command=command)


def known_texts(split: Split, count: int) -> list[list[int]]:
    return [split.known_tokens(split.samples.get(each))[0].input_ids for each in split.ids[:count]]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.work, scale = options.work.resolve(), options.scale
        self.samples, self.folder = options.samples, (options.run_dir or self.work / "run").resolve()
        preset = load_settings(["+model=kimi_k25"])
        if not (self.work / "prompts.jsonl").exists():
            config = {
                key: each for key, each in (rank_share.CONFIG | options.config).items() if each is not None
            }
            words = rank_share.save_model(self.work / "model", config, MEAN_ANSWER / scale)
            answers = np.random.default_rng(1).geometric(scale / MEAN_ANSWER, 20_000)  # as the model's own
            answers = answers.clip(max=preset.data.max_new_tokens // scale)
            rank_share.save_conversations(self.work / "prompts.jsonl", MEAN_PROMPT / scale, answers, words)
        inside = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        self.overrides = [
            "+model=kimi_k25",
            "model.public_draft=null",
            f"model.path={self.work / 'model'}",
            f"data.path={self.work / 'prompts.jsonl'}",
            f"run.dir={self.folder}",
            f"data.max_samples={self.samples + 1}",
            "data.max_held_out=1",
            f"data.max_length={preset.data.max_length // scale}",
            f"data.max_new_tokens={preset.data.max_new_tokens // scale}",
            f"engine.handover_size={preset.engine.handover_size // scale}",
            "engine.tensor_parallel_size=1",
            "engine.idle_timeout=30m",
            "engine.flags.load_format=dummy",
            "engine.flags.worker_extension_cls=rank_share_weights.RankShare",
            "engine.flags.gpu_memory_utilization=0.1",  # only what must be free
            f"engine.flags.kv_cache_memory_bytes={CACHE_BYTES // scale}",
            "engine.flags.kernel_config={enable_jit_warmup:false}",  # minutes for kernels that are not used
            f"engine.env.PYTHONPATH='{inside}'",
            *options.overrides,
        ]

    def artifacts(self, *more: str) -> Artifacts:
        return Artifacts(load_settings([*self.overrides, *more]))

    def start(self, name: str) -> Resident:
        """In a process and a home of its own, since one home allows one engine on a card."""
        os.environ["EAGLE3PIPE_HOME"] = str(self.work / "homes" / name)
        at = self.artifacts(*FIRST_RELEASE * (name == "release"))
        launch = (answering_launch if name == "plain" else launch_for)(at.settings, at.target)
        if name == "release":
            launch = as_first_released(launch)
        with use_engine(launch, at.target, at.settings.engine) as server:
            if not (warmed := server.folder / f"warmed-{server.id}").exists():  # kernels compile at first use
                length = at.settings.data.max_length // 2
                warm = [
                    Request([5 + n] * (4 + n * 7 % length), 2 + n % 24, 0.6, 0.95, n) for n in range(FLOOD)
                ]
                bare(server, warm, FLOOD)
                warmed.touch()
            return server

    def prepare(self, *more: str) -> None:
        with hold(self.folder) as record:
            run = Run(load_settings([*self.overrides, *more]), record)
            for stage in ("prepare", "fetch"):
                run.run_stage(stage)

    def forget(self, *kinds: str) -> None:
        for kind in ("shards", "index", *kinds):
            remove(self.folder / kind)

    def generate(self, server: Resident, count: int, most: int) -> tuple[Timed, list[list[int]]]:
        split, texts = self.artifacts().training_split, []
        sampling, stop = split.sampling, tuple(split.samples.stop_token_ids)
        prompts = [split.samples.get(each).input_ids for each in split.ids[:count]]
        requests = [
            Request(each, sampling.room_after(each), sampling.temperature, sampling.top_p, 0, stop)
            for each in prompts
        ]

        def work() -> int:
            texts.extend(bare(server, requests, most))
            return sum(map(len, texts))

        return timed(server, work), texts

    def answer(self, server: Resident) -> Timed:
        self.forget("answers")
        at = self.artifacts()
        split = at.training_split
        found = timed(server, lambda: answer_on(server, at.settings.engine, [split], at.next_prompt) or 0)
        return replace(found, tokens=sum(map(len, known_texts(split, self.samples))))

    def extract(self, server: Resident, count: int, *more: str) -> Timed:
        """By the extract stage's own code, with the canary, its checks of real samples, and shards."""
        os.environ["VLLM_API_KEY"] = server.key
        at = self.artifacts(f"engine.urls=['{server.url}']", *more)
        split, ids = at.training_split, at.training_split.ids[:count]
        with at.engines() as engines:
            found = timed(server, lambda: engines.extract([Work(split, [], ids)]) or 0)
        assert not split.set_aside() and len(split.store.locate(ids)) == len(ids)
        tokens = sum(map(len, known_texts(split, count)))
        self.forget("answers")
        return replace(found, tokens=tokens)


def prefill(server: Resident, texts: list[list[int]], most: int) -> Timed:
    return timed(server, lambda: sum(map(len, bare(server, [Request(each[:-1]) for each in texts], most))))


@contextmanager
def servers(bench: Bench, ways: list[str], keep: bool) -> Iterator[dict[str, Resident]]:
    names = sorted({name for way in ways for name in WAYS[way]})
    bench.artifacts().target  # noqa: B018 (resolved once, before the servers ask for it)
    with multiprocessing.get_context("spawn").Pool(len(names)) as pool:
        starting = pool.map_async(bench.start, names, 1)
        bench.prepare()
        bench.prepare(KEPT)
        started = dict(zip(names, starting.get(), strict=True))
    try:
        yield started
    finally:
        for server in [] if keep else started.values():
            server.stop()


def measure(bench: Bench, up: dict[str, Resident], ways: list[str]) -> dict[str, Timed]:
    found: dict[str, Timed] = {}
    plain, ours, few = up.get("plain"), up.get("ours"), bench.samples // FEWER

    def show(name: str, result: Timed) -> Timed:
        print(
            f"| {name} | {result.tokens:,} | {result.seconds:.1f} | {result.rate:,.0f} {result.server} |",
            flush=True,
        )
        return found.setdefault(name, result)

    print(
        "| way | tokens | seconds | tokens/s | running | cache in use | preemptions |\n" + "| --- " * 7 + "|"
    )
    if "limit" in ways:
        show("plain generation", bench.generate(plain, bench.samples, FLOOD)[0])
    if "first" in ways:
        answering = show("our answering", bench.answer(plain))
        show("ours, answering first", answering.then(show("our prefill", bench.extract(ours, bench.samples))))
    if "kept" in ways:
        bench.forget()
        kept = show("ours, with kept answers", bench.extract(ours, bench.samples, KEPT))
        texts = known_texts(bench.artifacts(KEPT).training_split, bench.samples)
        share = kept.rate / show("bare prefill", prefill(ours, texts, 3 * PEERS_PREFILL)).rate
    if "one" in ways:
        bench.forget("answers")
        show("ours, in one pass", bench.extract(ours, bench.samples))
    if "release" in ways:
        bench.forget("answers")
        show("the first release", bench.extract(up["release"], few, *FIRST_RELEASE))
    if "peers" in ways:
        generating, texts = bench.generate(plain, few, PEERS_GENERATE)
        show("the peers' way", generating.then(prefill(ours, texts, PEERS_PREFILL)))
    if {"plain generation", "bare prefill"} <= found.keys():
        show("the peers' way, with a full cache", found["plain generation"].then(found["bare prefill"]))
    if "kept" in ways:
        print(f"\nWith kept answers, against the bare prefill: {share:.2f}")
    return found


def compare(found: dict[str, Timed]) -> None:
    one, first = found["ours, in one pass"], found["ours, answering first"]
    best = max(one.rate, first.rate)
    print(f"\nOurs makes {best * 3600 / 1e6:.1f} million tokens an engine-hour.")
    for name in (
        "the first release",
        "the peers' way",
        "the peers' way, with a full cache",
        "plain generation",
    ):
        print(f"Against {name}: {best / found[name].rate:.2f}")
    if first.rate > one.rate:
        hours = LOAD_SECONDS / (1 - one.rate / first.rate) / 3600
        print(
            f"Answering first pays for a load of 18 minutes where one pass would take over {hours:.1f} hours."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("overrides", nargs="*", help="of the pipeline's settings")
    parser.add_argument("--samples", type=int, default=1200)
    parser.add_argument("--scale", type=int, default=4)
    parser.add_argument("--run-dir", type=Path, help="where the shards go, if not into WORK_DIR")
    parser.add_argument("--config", type=json.loads, default={}, help="changes to the model's config.json")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--keep", action="store_true", help="leave the servers up for the next call")
    options = parser.parse_intermixed_args()
    bench = Bench(options)
    with servers(bench, options.ways, options.keep) as up:
        for name, server in up.items():
            load = ServerLoad.of(httpx.get(f"{server.url}/metrics", trust_env=False).text)
            print(f"The cache of the {name} server holds {load.cache_tokens:,} tokens.", flush=True)
        found = measure(bench, up, options.ways)
    if set(options.ways) == set(WAYS):
        compare(found)


if __name__ == "__main__":
    main()
