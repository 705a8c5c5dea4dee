"""The draft in a real vLLM: its drafts beside the replay's, and the speed with and without it.

vLLM cannot turn speculation off for a request, so the target is loaded twice. Each load's result is
stored, and a failure leaves the server up, so a further attempt repeats neither.
"""

import logging
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.acceptance import before_loop
from eagle3pipe.engine.client import Client, Request, RequestFailed, healthy
from eagle3pipe.engine.installed import INSTALL_FIX, engine_python, find_vllm
from eagle3pipe.engine.launch import Launch
from eagle3pipe.engine.registry import Resident, list_engines
from eagle3pipe.engine.resident import find_engine, release, use_engine
from eagle3pipe.engine.stalls import answer_seconds, stuck, watching_engine, why_it_was_lost
from eagle3pipe.engine.vllm import Speculation, serving_launch
from eagle3pipe.evaluation.agreement import BY_ROUNDING, PROBE_TOKENS, Probe, judge, probe_starts
from eagle3pipe.evaluation.figures import Figures, Replayed, Runs, lead, runs_of
from eagle3pipe.evaluation.timing import Trial, run_trial
from eagle3pipe.samples import Turn
from eagle3pipe.settings import Settings
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.files import fingerprint, read_if_whole, read_json, write_json
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.watchdog import Watch
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import download_weights

log = logging.getLogger(__name__)

_APART = 0.05  # accepted tokens for each draft, by which served and replayed may differ without a warning
_TO_CHECK = "vLLM's version and engine.args, and measure again with redo=evaluate."


def measure_served(
    settings: Settings,
    target: Target,
    draft: Speculation,
    split: Split,
    replayed: list[Replayed],
    folders: tuple[Path, Path],
) -> Figures:
    """`served` of evaluation.json. A disagreement is logged and recorded; raising would only reload.

    `folders` keep what the server did with this draft, and what it did without any.
    """
    if find_vllm(settings.engine) is None:
        raise Refusal(f"evaluate.serve=true, and {engine_python(settings.engine)} has no vLLM.", INSTALL_FIX)
    download_weights(target)
    turns, starts = list(split.turns()), probe_starts(replayed)
    concurrency = settings.engine.fixed_concurrency
    sampling, stop = split.sampling, tuple(split.samples.stop_token_ids)
    requests = [
        Request(
            prompt, sampling.room_after(prompt), sampling.temperature, sampling.top_p, stop_token_ids=stop
        )
        for prompt, _ in turns
    ]
    probes = [
        Request(prompt + answer[:start], min(PROBE_TOKENS, len(answer) - start), stop_token_ids=stop)
        for (prompt, answer), start in ((turns[turn], start) for turn, start in starts)
    ]

    def measured(name: str, launch: Launch, trial: Trial, folder: Path) -> dict[str, Any]:
        inputs = [launch.command, launch.env, concurrency, [each.digest for each in replayed]]
        path = folder / f"trial-{fingerprint(inputs)}.json"
        if read_if_whole(path) is None:
            write_json(path, _measure(name, launch, settings, target, trial))
        return read_json(path)

    trial = Trial(requests, probes, concurrency)
    drafted = measured("with the draft", serving_launch(settings, target, draft), trial, folders[0])
    plain = measured(
        "without the draft", serving_launch(settings, target, None), replace(trial, probes=[]), folders[1]
    )
    served = compare(drafted, plain, turns, replayed, settings.evaluate)
    for warning in served["warnings"]:
        log.log(logging.ERROR if served["agreement"]["verdict"] == "disagrees" else logging.WARNING, warning)
    return served


def compare(
    drafted: dict[str, Any],
    plain: dict[str, Any],
    turns: list[Turn],
    replayed: list[Replayed],
    evaluate: EvaluateSettings,
) -> Figures:
    """Of the results of two trials."""
    replies = drafted["replies"]
    kept = [before_loop(each["answer"]) for each in replies]
    by_sample: Runs = {}
    for each, length, stored in zip(replies, kept, replayed, strict=True):
        for run in _runs(each["accepted"], length):
            by_sample.setdefault(stored.sample_id, []).append(run)
    runs = list(chain(*by_sample.values()))
    starts = zip(probe_starts(replayed), drafted["probes"], strict=True)
    agreement = judge(
        [Probe(*start, **reply) for start, reply in starts], turns, replayed, evaluate.draft_tokens
    )
    pairs = zip(replies, plain["replies"], strict=True)
    identical = sum(ours["answer"] == theirs["answer"] for ours, theirs in pairs)
    warnings = _doubts(agreement) or _gap(by_sample, replayed, evaluate.draft_tokens)
    agrees = not warnings
    if identical < len(turns) and not evaluate.temperature:
        warnings.append(
            f"{len(turns) - identical} of {len(turns)} answers differ from those without the draft. In "
            "16 bits that is expected, since rounding depends on the batch; in float32 it is a fault."
        )
    rates = {
        streams: {"tokens_per_second": rate, "tokens_per_second_without_draft": plain["rates"][streams]}
        for streams, rate in drafted["rates"].items()
    }
    positions = range(evaluate.draft_tokens)
    return {
        "acceptance_length": 1 + sum(runs) / len(runs),
        "acceptance_by_position": [sum(run > position for run in runs) / len(runs) for position in positions],
        "samples": len({each.sample_id for each in replayed}),
        "answers": len(turns),
        "tokens": sum(kept),
        "drafts": len(runs),
        "accepted": sum(runs),
        **rates["1"],
        **{f"batched_{name}": rate for name, rate in rates[max(rates, key=int)].items()},
        "by_streams": rates,
        "identical_answers": identical,
        "agrees": agrees,
        "agreement": agreement,
        "warnings": warnings,
    }


def _runs(accepted: list[int], length: int) -> list[int]:
    """Within so many tokens of the answer. vLLM also counts what it accepts past the end."""
    runs, left = [], length - 1
    for run in accepted:
        if left > 0:
            runs.append(min(run, left))
            left -= run + 1
    return runs


def _doubts(agreement: dict[str, Any]) -> list[str]:
    found = "no proposal could be compared"
    if count := agreement["drafts"]:
        found = f"{agreement['rate']:.1%} of {count:,} proposals were accepted as in the replay"
    if agreement["verdict"] == "disagrees":
        return [
            f"THE SERVED DRAFT DISAGREES WITH THE REPLAY: only {found}. Trust the served figure. vLLM gives "
            "the draft other layers than the replay does, or computes it differently: check the layer ids in "
            f"its config.json, {_TO_CHECK}"
        ]
    if agreement["verdict"] == "agrees":
        return []
    own = agreement["rate_with_itself"] or 1
    why = (
        f"The server agrees with itself on only {own:.1%}, so wrong layers would not stand out."
        if 1 - own > BY_ROUNDING
        else "That is too few to rule out wrong layers; raise evaluate.max_samples."
    )
    return [f"The comparison with the replay is inconclusive: {found}. {why}"]


def _gap(served: Runs, replayed: list[Replayed], draft_tokens: int) -> list[str]:
    """The probes are greedy and short, so they miss a server that goes wrong in whole or sampled answers."""
    stored = runs_of(replayed, draft_tokens)
    if served.keys().isdisjoint(stored):
        return []
    found = lead(served, stored, draft_tokens)
    low, high = found["difference_interval"]
    if low < _APART and high > -_APART:
        return []
    return [
        f"The served acceptance length differs from the replay's by {found['difference']:+.3f} (95%: "
        f"{low:+.3f} to {high:+.3f}), although single greedy proposals agree. With the draft, vLLM writes "
        f"other answers than the target did in extraction: check {_TO_CHECK}"
    ]


def _measure(name: str, launch: Launch, settings: Settings, target: Target, trial: Trial) -> dict[str, Any]:
    log.info("Serving the target in vLLM %s.", name)
    engine, wanted = settings.engine, find_engine(launch, target)
    for other in list_engines():  # such as the one that engine.keep left after extraction
        if other != wanted and other.id in loads_of(settings.run_dir):
            release(other)

    async def ask(resident: Resident, watch: Watch) -> dict[str, Any]:
        async with Client(resident.url, resident.key, engine.request_timeout) as client:
            return await run_trial(client, trial, watch)

    with use_engine(launch, target, engine, settings.run_dir) as resident:
        try:
            with watching_engine(resident, f"serving {name}", "slow", answer_seconds(engine)) as watch:
                measured = run_async(ask(resident, watch))
        except RequestFailed as error:
            if not healthy(resident.url):
                raise why_it_was_lost(resident, f"while serving {name}") from error
            if error.is_the_servers:
                raise stuck(resident, f"it failed a request {name} ({error})", engine) from error
            raise StageFailure(f"vLLM failed a request {name} ({error}).", log=resident.log) from error
    release(resident)
    require_drafts(trial, measured)
    return measured


def require_drafts(trial: Trial, measured: dict[str, Any]) -> None:
    if trial.probes and not any(each["accepted"] for each in measured["replies"]):
        raise Refusal(
            "vLLM reported no drafts.", "Remove whatever in engine.args turns speculation or its metrics off."
        )
