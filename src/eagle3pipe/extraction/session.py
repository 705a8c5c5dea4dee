"""One visit to the engines: start or attach, run the canary, do the work."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from eagle3pipe.engine import canary
from eagle3pipe.engine.client import Client, Request, healthy
from eagle3pipe.engine.handover import keep_swept
from eagle3pipe.engine.launch import launch_for
from eagle3pipe.engine.logits import Head
from eagle3pipe.engine.pool import EngineStuck, Pool
from eagle3pipe.engine.registry import Resident, registered
from eagle3pipe.engine.resident import find_engine, release, use_own_server
from eagle3pipe.engine.stalls import no_replica, supervising
from eagle3pipe.engine.tolerance import StateTolerance
from eagle3pipe.extraction.authorship import verify_answers
from eagle3pipe.extraction.dialogue import NextPrompt
from eagle3pipe.extraction.extractor import Extractor
from eagle3pipe.extraction.packer import Work
from eagle3pipe.settings import Settings
from eagle3pipe.states import Layout, States
from eagle3pipe.store.ledger import READY
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.shard_file import DamagedShard, Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.split import Split
from eagle3pipe.system.files import write_json
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.watchdog import Watch
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)

_CANARY_PROMPT_TOKENS = 64
_CANARY_SECONDS = 900  # a first request may compile kernels


class Engines:
    """The run's resident engine or the user's replicas, reached only when there is work.

    Leaving the block detaches. The resident engine stops only through `finish`, so a failure leaves it up.
    """

    def __init__(
        self, settings: Settings, target: Target, splits: list[Split], next_prompt: NextPrompt
    ) -> None:
        self._settings = settings
        self._target = target
        self._splits = splits
        self._next_prompt = next_prompt
        self._layout = target.captured(settings.model)
        self._attachment = ExitStack()
        self._resident: Resident | None = None
        self._passed_canary: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._attachment.close()

    @property
    def warm(self) -> bool:
        """Whether work would start without a model load."""
        if self._settings.engine.urls or self._resident:
            return True
        return find_engine(launch_for(self._settings, self._target), self._target) is not None

    def extract(self, works: list[Work]) -> None:
        works = [work for work in works if work]
        if not works:
            return
        for work in works:
            for shard in work.rebuild:
                if shard.damage:
                    log.warning("Prefilling %s again: %s.", work.split.store.path(shard.name), shard.damage)
        urls, key = self._reach()
        with supervising(self._resident, self._settings.engine, "during extraction") as watch:
            run_async(self._extract(urls, key, works, watch))

    def finish(self) -> None:
        """Stop this run's engine, and any that an earlier, killed run of this folder left behind."""
        self._attachment.close()
        if not self._settings.engine.keep:
            ours = loads_of(self._settings.run_dir)
            for resident in registered():  # a dead one's workers may still hold GPU memory
                if resident == self._resident or resident.id in ours:
                    release(resident)
        self._resident = None
        self._passed_canary.clear()

    def _reach(self) -> tuple[list[str], str | None]:
        engine = self._settings.engine
        if engine.urls:
            up = [url for url in engine.urls if healthy(url)]
            if not up:
                raise no_replica(engine)
            for url in set(engine.urls) - set(up):
                log.warning("The engine at %s does not answer; going on without it.", url)
            self._passed_canary &= set(up)
            return up, os.environ.get("VLLM_API_KEY")
        if self._resident is None:
            server = use_own_server(self._settings, self._target, answering=False)
            self._resident = self._attachment.enter_context(server)
        return [self._resident.url], self._resident.key

    async def _extract(self, urls: list[str], key: str | None, works: list[Work], watch: Watch) -> None:
        def on_answer() -> None:
            watch.moved("extracting", "steady")
            if self._resident:
                self._resident.note_answer()

        engine = self._settings.engine
        async with AsyncExitStack() as stack:
            clients: list[Client] = []
            known: canary.KnownStates = []
            for url in urls:
                client = Client(url, key, engine.request_timeout, self._layout)
                await stack.enter_async_context(client)
                if url not in self._passed_canary:
                    known = await self._run_canary(client, known)
                    self._passed_canary.add(url)
                clients.append(client)
            handover = self._resident.handover if self._resident else engine.handover_dir
            if handover:
                sweeping = keep_swept(Path(handover).expanduser(), 2 * engine.request_timeout)
                stack.callback(asyncio.create_task(sweeping).cancel)
            pool = Pool(clients, self._canary_prompts()[-1], on_answer)
            await verify_answers(pool, self._canary.head, self._splits, self._settings.preflight.waive)
            watch.moved("extracting")  # the first batch may compile kernels too
            max_tokens = self._settings.shards.max_tokens
            await Extractor(
                pool, works, engine, max_tokens, self._next_prompt, self._canary, self._layout, watch.moved
            ).run()

    @cached_property
    def _canary(self) -> canary.Canary:
        tolerance = StateTolerance.of(self._target, self._layout.layer_ids, self._settings.engine.min_cosine)
        return canary.Canary(Head.load(self._target), tolerance)

    def _canary_prompts(self) -> list[list[int]]:
        """A kept sample is cut before its answer, so that there is room for the canary's own."""
        split = self._splits[0]
        limit = min(_CANARY_PROMPT_TOKENS, split.sampling.max_length - canary.ANSWER_TOKENS)
        first = split.ids[np.flatnonzero(split.usable())[: canary.PROMPTS]]
        return [split.samples.get(each).input_ids[: max(limit, 1)] for each in first]

    async def _run_canary(self, client: Client, known: canary.KnownStates) -> canary.KnownStates:
        split = self._splits[0]
        sampling = split.sampling.temperature, split.sampling.top_p
        try:
            async with asyncio.timeout(_CANARY_SECONDS):
                await canary.check_tokenizer(client, split.samples.tokenizer_probe)
                known = known or await self._stored_states(client)
                found = await self._canary.examine(client, self._canary_prompts(), known, *sampling)
        except TimeoutError:
            raise EngineStuck("it answers /health, but not the canary") from None
        verdict = "failed" if found.faults else "passed"
        log.info(
            "The canary %s, for layers %s: %s.", verdict, self._layout.layer_ids, "; ".join(found.figures)
        )
        if found.faults:
            raise canary.refusal(client, found.faults[0])
        if self._settings.engine.urls:
            _record_assumption(split.store.create(), client.url)
        return found.known

    async def _stored_states(self, client: Client) -> canary.KnownStates:
        """The beginnings of a few stored sequences, for the canary to compare the engine with."""
        for split in self._splits:
            store = split.store
            for number in np.flatnonzero(split.index.ledger().where(READY)).tolist():
                with suppress(DamagedShard):  # whoever needs the shard will have it repaired
                    reader = store.reader(store.shard(number))
                    sequences = map(reader.read, range(min(len(reader), canary.PROMPTS)))
                    return [await self._beginning(client, each, store.layout) for each in sequences]
        return []

    async def _beginning(
        self, client: Client, sequence: Sequence, layout: Layout
    ) -> tuple[list[int], States]:
        stored = sequence.states[: canary.KNOWN_TOKENS].copy()
        tokens = sequence.input_ids[: len(stored)].tolist()
        if layout.layer_ids == self._layout.layer_ids:
            return tokens, stored
        # The shard has fewer layers than the engine captures, so the engine supplies the rest.
        states = (await client.complete(Request(tokens))).states.copy()
        states[:, self._layout.places_of(layout)] = stored
        return tokens, states


def _record_assumption(store: ShardStore, url: str) -> None:
    assumed = store.layout.draft_layers
    log.info("A server cannot be asked for its layers: %s is assumed to capture %s.", url, assumed)
    record = {
        "assumed_layer_ids": assumed,
        "verified_layer_id": store.layout.last_layer,
        "source": "engine.urls",
    }
    write_json(store.folder / "assumed.json", record)
