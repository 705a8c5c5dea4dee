"""The draft in a real vLLM: its acceptance beside the replay's, and the speed with and without it.

vLLM cannot turn speculation off for a request, so the target is loaded twice. Each load's result is
stored, and a failure leaves the server up, so a further attempt repeats neither.
"""

import asyncio
import logging
import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from eagle3pipe.engine.client import Client, Request, RequestFailed, healthy
from eagle3pipe.engine.installed import INSTALL_FIX, engine_python, find_vllm
from eagle3pipe.engine.launch import Launch
from eagle3pipe.engine.registry import Resident, list_engines
from eagle3pipe.engine.resident import find_engine, release, use_engine
from eagle3pipe.engine.stalls import answer_seconds, stuck, watching_engine, why_it_was_lost
from eagle3pipe.engine.vllm import Speculation, serving_launch
from eagle3pipe.errors import Refusal, StageFailure
from eagle3pipe.files import fingerprint, read_if_whole, read_json, write_json
from eagle3pipe.progress import track
from eagle3pipe.samples import supervised_spans
from eagle3pipe.settings import Settings
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import download_weights
from eagle3pipe.watchdog import Watch

log = logging.getLogger(__name__)

TOLERANCE = 0.01
_WRONG_LAYERS = 0.02  # what a draft lost that was served with every layer id one too high
_ALONE = 4  # prompts that are also timed one at a time, which is where a draft helps most
_DRAFTS = "vllm:spec_decode_num_drafts_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"

Turn = tuple[list[int], list[int]]  # a prompt, and the stored answer that the replay used


@dataclass(frozen=True)
class Measured:
    """What one server did with the prompts."""

    answers: list[list[int]]
    counters: dict[str, int]
    rate_alone: float
    rate_batched: float


def measure_served(
    settings: Settings,
    target: Target,
    draft: Speculation,
    store: ShardStore,
    sample_ids: list[str],
    stop_token_ids: list[int],
    replayed: dict[str, Any],
    folder: Path,
) -> dict[str, Any]:
    """`served` of evaluation.json. A disagreement is logged and recorded; raising would only reload."""
    if find_vllm(settings.engine) is None:
        raise Refusal(f"evaluate.serve=true, and {engine_python(settings.engine)} has no vLLM.", INSTALL_FIX)
    download_weights(target)
    turns = [turn for sequence in store.sequences(sample_ids) for turn in _turns(sequence)]

    def measured(name: str, launch: Launch) -> Measured:
        path = (
            folder / f"server-{fingerprint([launch.command, launch.env, settings.engine.concurrency])}.json"
        )
        if read_if_whole(path) is None:
            write_json(path, vars(_measure(name, launch, settings, target, turns, stop_token_ids)))
        return Measured(**read_json(path))

    drafted = measured("with the draft", serving_launch(settings, target, draft))
    plain = measured("without the draft", serving_launch(settings, target, None))
    served = compare(drafted, plain, turns, replayed)
    log.info(
        "Acceptance length %.3f served, %.3f replayed. One stream: %.1f tokens/s, %.1f without the draft.",
        served["acceptance_length"],
        replayed["acceptance_length"],
        served["tokens_per_second"],
        served["tokens_per_second_without_draft"],
    )
    for warning in served["warnings"]:
        log.log(logging.WARNING if served["agrees"] else logging.ERROR, warning)
    return served


def compare(
    drafted: Measured, plain: Measured, turns: list[Turn], replayed: dict[str, Any]
) -> dict[str, Any]:
    counters = Counter(drafted.counters)
    drafts, accepted = counters[_DRAFTS], counters[_ACCEPTED]
    if drafts == 0:
        raise Refusal(
            "vLLM counted no drafts.", "Remove whatever in engine.args turns speculation or metrics off."
        )
    tokens, length = sum(map(len, drafted.answers)), 1 + accepted / drafts
    identical = sum(ours == theirs for ours, theirs in zip(drafted.answers, plain.answers, strict=True))
    rewritten = sum(answer != stored for answer, (_, stored) in zip(drafted.answers, turns, strict=True))

    # vLLM also counts tokens accepted past the end of an answer, so compare the tokens that drafts yielded.
    yields = (tokens - len(turns)) / drafts, (replayed["tokens"] - len(turns)) / replayed["drafts"]
    # Where rounding has led to other answers than the stored ones, chance adds to the difference.
    low, high = replayed["confidence_interval"]
    chance = (high - low) / 2 * math.sqrt(2 * rewritten / len(turns))
    margin = TOLERANCE + chance / yields[1]
    agrees = abs(yields[0] / yields[1] - 1) <= margin

    warnings = []
    if not agrees:
        warnings.append(
            f"THE SERVED DRAFT DISAGREES WITH THE REPLAY: acceptance length {length:.3f} in vLLM, "
            f"{replayed['acceptance_length']:.3f} replayed. Trust the served figure. vLLM computes "
            "the draft or its input differently from training: check its version and engine.args."
        )
    elif margin >= _WRONG_LAYERS:
        warnings.append(
            f"The comparison with the replay is inconclusive: {rewritten} of {len(turns)} served answers are "
            f"not the stored ones, so a difference of up to {margin:.1%} passes as chance, and wrong layers "
            f"can cost as little as {_WRONG_LAYERS:.0%}. Raise evaluate.max_samples to narrow it."
        )
    if identical < len(turns):
        warnings.append(
            f"{len(turns) - identical} of {len(turns)} answers differ from those without the draft. In "
            "16 bits that is expected, since rounding depends on the batch; in float32 it is a fault."
        )
    positions = range(replayed["draft_tokens"])
    return {
        "acceptance_length": length,
        "acceptance_by_position": [counters[f"{_BY_POSITION}{n}"] / drafts for n in positions],
        "samples": replayed["samples"],
        "answers": len(turns),
        "tokens": tokens,
        "drafts": drafts,
        "accepted": accepted,
        "tokens_per_second": drafted.rate_alone,
        "tokens_per_second_without_draft": plain.rate_alone,
        "batched_tokens_per_second": drafted.rate_batched,
        "batched_tokens_per_second_without_draft": plain.rate_batched,
        "identical_answers": identical,
        "agrees": agrees,
        "warnings": warnings,
    }


def read_counters(metrics: str) -> Counter[str]:
    """The speculation counters, summed over engines. A draft position is appended to its counter's name."""
    counters: Counter[str] = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name in (_DRAFTS, _ACCEPTED, _BY_POSITION):
                counters[sample.name + sample.labels.get("position", "")] += int(sample.value)
    return counters


def _turns(sequence: Sequence) -> list[Turn]:
    ids = sequence.input_ids.tolist()
    return [(ids[:start], ids[start:stop]) for start, stop in supervised_spans(sequence.loss_mask)]


def _measure(
    name: str, launch: Launch, settings: Settings, target: Target, turns: list[Turn], stop: list[int]
) -> Measured:
    log.info("Serving the target in vLLM %s.", name)
    engine, wanted = settings.engine, find_engine(launch, target)
    for other in list_engines():  # such as the one that engine.keep left after extraction
        if other != wanted and other.id in loads_of(settings.run_dir):
            release(other)
    requests = [Request(prompt, len(stored), stop_token_ids=tuple(stop)) for prompt, stored in turns]
    with use_engine(launch, target, engine, settings.run_dir) as resident:
        try:
            with watching_engine(resident, f"serving {name}", "slow", answer_seconds(engine)) as watch:
                measured = asyncio.run(_ask(resident, requests, engine, watch))
        except RequestFailed as error:
            if not healthy(resident.url):
                raise why_it_was_lost(resident, f"while serving {name}") from error
            if error.is_the_servers:
                raise stuck(resident, f"it failed a request {name} ({error})", engine) from error
            raise StageFailure(f"vLLM failed a request {name} ({error}).", log=resident.log) from error
    release(resident)
    return measured


async def _ask(resident: Resident, requests: list[Request], engine: EngineSettings, watch: Watch) -> Measured:
    async with Client(resident.url, resident.key, engine.request_timeout) as client:
        first = requests[0]
        await client.answer(replace(first, max_tokens=min(first.max_tokens, 16)))  # it compiles kernels
        before = read_counters(await client.metrics())
        answers, rate_batched = await _timed(client, requests, engine.concurrency, watch)
        counters = read_counters(await client.metrics()) - before
        _, rate_alone = await _timed(client, requests[:_ALONE], 1, watch)
    return Measured(answers, counters, rate_alone, rate_batched)


async def _timed(
    client: Client, requests: list[Request], at_once: int, watch: Watch
) -> tuple[list[list[int]], float]:
    """The answers, and their tokens per second of wall time, prefill included."""
    slots = asyncio.Semaphore(at_once)

    async def answer(request: Request) -> list[int]:
        async with slots:
            tokens = await client.answer(request)
        watch.moved(pace="steady")
        progress.advance()
        return tokens

    with track("serve", len(requests), "prompts") as progress:
        answers = await asyncio.gather(*map(answer, requests))
    return answers, sum(map(len, answers)) / progress.seconds
