"""How fast the run's parts work: as the user says, else as measured in its folder, else as guessed."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from eagle3pipe.plan.model_size import active_parameters, likely_weight_bytes
from eagle3pipe.plan.workload import SplitSize
from eagle3pipe.settings import Settings
from eagle3pipe.store.metrics import latest_rate
from eagle3pipe.store.rates import Activity, Timing, measured_timings
from eagle3pipe.system.cores import usable_cores
from eagle3pipe.system.files import read_if_whole
from eagle3pipe.target.facts import Target

# Who writes the answers: the engine as it captures, a plain vLLM of ours before it, or the user's servers.
GenerationMode = Literal["one_pass", "plain", "answer_urls"]

# Rough figures for a first estimate. Those of the engine come from reports of Kimi-K2.5 on eight SM120 cards.
_START_SECONDS = 30
_LOAD_BYTES_A_SECOND = 550e6
_PREFILL_FLOPS_OF_A_GPU = 60e12
_TRAINING_FLOPS_OF_A_GPU = 150e12
_FASTEST_PREFILL = 50_000  # tokens a second; small models are bound by other things than arithmetic
# A decoding step of n streams takes as long as prefilling 217 + 1.8 n tokens.
_STEP_TOKENS = 217
_STREAM_TOKENS = 1.8
_CAPTURE_COST = 1.45  # the engine's decoding step against a plain server's, in the extraction benchmark
# These two are fitted to the quick start's training and extraction in docs/benchmarks.md.
_FLOPS_OF_A_CORE = 25e9
_CPU_DECODING = 0.75  # of the prefill's rate; a batch keeps a few cores busy either way

_FEWEST_SAMPLES = 16  # fewer leave a server so idle that their time says nothing
# A step is as fast whatever these `train` settings are.
_SAME_SPEED = ("epochs", "max_steps", "lr", "warmup", "seed", "weight_decay")


@dataclass(frozen=True)
class Rate:
    value: float  # tokens a second
    measured: bool = False


@dataclass(frozen=True)
class Rates:
    prefill: Rate
    decode: Rate
    training: Rate
    load_seconds: float


@dataclass(frozen=True)
class EngineCapacity:
    gpus: int  # over all replicas; 0 on a CPU
    max_streams: float
    # The tokens that the cache holds, where that is known.
    cache_with_states: float | None
    cache_without_states: float | None


def server_rates(
    settings: Settings, target: Target, engine: EngineCapacity, split: SplitSize, mode: GenerationMode
) -> tuple[Rate, Rate]:
    """The rates of prefill and of generation, for samples like those of `split`."""
    shares = _decode_shares(settings, engine, split)
    measured = measured_timings(settings)
    timings = {name: timing for name, timing in measured.items() if timing.samples >= _FEWEST_SAMPLES}
    given = settings.preflight

    # The time of a pass that also generated is split by the guessed ratio.
    if timing := timings.get("prefill") or timings.get("one_pass"):
        prefill = Rate((timing.read + timing.written / shares["one_pass"]) / timing.seconds, measured=True)
    else:
        guess = _flops(engine.gpus, _PREFILL_FLOPS_OF_A_GPU) / (2 * active_parameters(target))
        prefill = Rate(given.prefill_rate or rounded(min(guess, _FASTEST_PREFILL)))
    decode = _decode_rate(mode, timings, prefill.value, shares)
    if given.prefill_rate:
        prefill = Rate(given.prefill_rate)
    if given.decode_rate:
        decode = Rate(given.decode_rate)
    return prefill, decode


def _decode_rate(
    mode: GenerationMode, timings: dict[Activity, Timing], prefill: float, shares: dict[GenerationMode, float]
) -> Rate:
    """A mode that has not been measured keeps its guessed ratio to one that has, or else to the prefill."""
    candidates: list[GenerationMode] = [mode, "plain", "one_pass"]
    for timed in candidates:
        timing = timings.get(timed, Timing())
        seconds = timing.seconds - timing.read / prefill
        # If little was generated, the prefill's time hides it.
        if seconds > timing.seconds / 10 and timing.written / shares[timed] > timing.read / 10:
            if timed == mode:
                return Rate(timing.written / seconds, measured=True)
            return Rate(rounded(timing.written / seconds * shares[mode] / shares[timed]))
    return Rate(rounded(prefill * shares[mode]))


def _decode_shares(
    settings: Settings, capacity: EngineCapacity, split: SplitSize
) -> dict[GenerationMode, float]:
    """Each mode's guessed rate of generation, as a share of the engine's rate of prefill."""
    engine = settings.engine
    if not capacity.gpus:
        return {"one_pass": _CPU_DECODING, "plain": _CPU_DECODING, "answer_urls": _CPU_DECODING}
    mean_length = max(split.given + split.written / 2, 1)  # of a request in flight

    def streams(cache_tokens: float | None) -> float:
        fitting = engine.fixed_concurrency if cache_tokens is None else cache_tokens / mean_length
        return min(fitting, capacity.max_streams, engine.concurrency or math.inf)

    def share(count: float) -> float:
        count = max(min(count, split.samples), 1)
        return count / (_STEP_TOKENS + _STREAM_TOKENS * count)

    return {
        "one_pass": share(streams(capacity.cache_with_states)) / _CAPTURE_COST,
        "plain": share(streams(capacity.cache_without_states)),
        "answer_urls": share(engine.answer_concurrency) * max(len(engine.answer_urls), 1),
    }


def load_seconds(settings: Settings, target: Target) -> float:
    if timing := measured_timings(settings).get("load"):
        return timing.seconds
    return _START_SECONDS + likely_weight_bytes(target) / _LOAD_BYTES_A_SECOND


def training_rate(settings: Settings, draft_parameters: int, gpus: int) -> Rate:
    """The rate of the latest training of the same draft with the same steps, such as a pilot, or a guess."""
    ours = _deciding_speed(settings.model_dump(mode="json"))
    jobs = settings.run_dir.glob("checkpoints/*/job.json")
    for path in sorted(jobs, key=lambda path: path.stat().st_mtime, reverse=True):
        job = read_if_whole(path) or {}
        theirs = _deciding_speed(job.get("settings", {}))
        if theirs and theirs.items() <= ours.items() and (rate := latest_rate(path.parent)):
            return Rate(rate, measured=True)
    flops = _flops(gpus, _TRAINING_FLOPS_OF_A_GPU) * settings.train.nnodes
    return Rate(rounded(flops / (6 * draft_parameters * settings.train.ttt_steps)))


def _deciding_speed(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide how fast a training step is, by their dotted names."""
    if "model" not in settings:
        return {}
    train = {f"train.{name}": value for name, value in settings["train"].items() if name not in _SAME_SPEED}
    draft = {f"draft.{name}": value for name, value in settings["draft"].items()}
    return train | draft | {"model.path": settings["model"]["path"]}


def _flops(gpus: int, of_a_gpu: float) -> float:
    return gpus * of_a_gpu if gpus else usable_cores() * _FLOPS_OF_A_CORE


def rounded(value: float, digits: int = 2) -> float:
    """The value with so many significant digits, so that an estimate does not look exact."""
    return float(f"{value:.{digits}g}")
