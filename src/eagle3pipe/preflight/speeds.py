"""How fast the run's parts work: as the user says, else as measured in its folder, else as guessed."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from eagle3pipe.engine.vllm_args import read_number
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.memory import cache_tokens
from eagle3pipe.preflight.model_size import active_parameters, likely_weight_bytes
from eagle3pipe.preflight.volume import Part
from eagle3pipe.store.metrics import latest_rate
from eagle3pipe.store.rates import Activity, Timing, measured_timings
from eagle3pipe.system.cores import usable_cores
from eagle3pipe.system.files import read_if_whole

# Who writes the answers: the engine as it captures, a plain vLLM of ours before it, or the user's servers.
Way = Literal["one_pass", "plain", "answer_urls"]

# Rough figures for a first estimate. Those of the engine come from reports of Kimi-K2.5 on eight SM120 cards.
_LOAD_BYTES_A_SECOND = 550e6
_PREFILL_FLOPS_OF_A_GPU = 60e12
_STEP_TOKENS, _STREAM_TOKENS = (
    217,
    1.8,
)  # a decoding step of n streams takes as long as prefilling 217 + 1.8 n
_EXTRACTION_STEP = (
    1.45  # the engine's decoding step against a plain server's; scripts/benchmarks/extraction.py
)
_TRAINING_FLOPS_OF_A_GPU = 150e12
_START_SECONDS = 30
# These two are fitted to the quick start's training and extraction in docs/benchmarks.md.
_FLOPS_OF_A_CORE = 25e9
_CPU_DECODING = 0.75  # of the prefill's rate; a batch keeps a few cores busy either way
_FASTEST_PREFILL = 50_000  # tokens a second; small models are bound by other things than arithmetic
_VLLM_STREAMS = 256  # without --max-num-seqs
_FEWEST_SAMPLES = 16  # fewer leave a server so idle that their time says nothing
_SAME_SPEED = (
    "epochs",
    "max_steps",
    "lr",
    "warmup",
    "seed",
    "weight_decay",
)  # whatever these `train` settings are


@dataclass(frozen=True)
class Speed:
    rate: float  # tokens a second
    measured: bool = False


@dataclass(frozen=True)
class ServerSpeeds:
    prefill: Speed
    decode: dict[Way, Speed]


def server_speeds(case: PreflightContext, answered: Part, way: Way) -> ServerSpeeds:
    """The rates for samples like `answered`. `preflight.decode_rate` is taken to be that of `way`.

    A rate that has not been measured keeps its guessed ratio to one that has.
    """
    given, shares = case.settings.preflight, _decode_shares(case, answered)
    measured = measured_timings(case.settings)
    timings = {name: each for name, each in measured.items() if each.samples >= _FEWEST_SAMPLES}
    prefill = _measured_prefill(timings, shares) or Speed(given.prefill_rate or _guess_prefill(case))
    own = {
        each: speed
        for each, share in shares.items()
        if each in timings and (speed := _measured_decoding(timings[each], prefill.rate, share))
    }
    unit = next(
        (own[each].rate / shares[each] for each in ("plain", "one_pass") if each in own), prefill.rate
    )
    decode = {each: own.get(each) or Speed(rounded(unit * share)) for each, share in shares.items()}
    if given.decode_rate:
        factor = given.decode_rate / decode[way].rate
        decode = {each: Speed(speed.rate * factor) for each, speed in decode.items()}
    return ServerSpeeds(Speed(given.prefill_rate) if given.prefill_rate else prefill, decode)


def _measured_prefill(timings: dict[Activity, Timing], shares: dict[Way, float]) -> Speed | None:
    """From passes that only prefilled. Else from those that also generated, split by the guessed ratio."""
    if timing := timings.get("prefill") or timings.get("one_pass"):
        return Speed((timing.read + timing.written / shares["one_pass"]) / timing.seconds, True)
    return None


def _measured_decoding(timing: Timing, prefill: float, share: float) -> Speed | None:
    """None if so little was generated that the prefill's time hides it."""
    generating = timing.seconds - timing.read / prefill
    tells = generating > timing.seconds / 10 and timing.written / share > timing.read / 10
    return Speed(timing.written / generating, True) if tells else None


def load_seconds(case: PreflightContext) -> float:
    if timing := measured_timings(case.settings).get("load"):
        return timing.seconds
    return _START_SECONDS + likely_weight_bytes(case.target) / _LOAD_BYTES_A_SECOND


def training_speed(case: PreflightContext) -> Speed:
    """As measured by the latest training of the same draft with the same steps, such as a pilot run."""
    settings, train = case.settings, case.settings.train
    ours = _deciding_speed(settings.model_dump(mode="json"))
    jobs = sorted(settings.run_dir.glob("checkpoints/*/job.json"), key=lambda path: path.stat().st_mtime)
    for path in reversed(jobs):
        theirs = _deciding_speed((read_if_whole(path) or {}).get("settings", {}))
        if theirs and theirs.items() <= ours.items() and (rate := latest_rate(path.parent)):
            return Speed(rate, True)
    flops = _flops(len(case.train_cards), _TRAINING_FLOPS_OF_A_GPU) * train.nnodes
    return Speed(rounded(flops / (6 * case.shape.parameters(case.target.hidden_size) * train.ttt_steps)))


def _deciding_speed(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide how fast a training step is, by their dotted names."""
    found = {
        f"{section}.{name}": value
        for section in ("train", "draft")
        for name, value in settings.get(section, {}).items()
    }
    found |= {"model.path": settings["model"]["path"]} if "model" in settings else {}
    return {name: value for name, value in found.items() if name.removeprefix("train.") not in _SAME_SPEED}


def rounded(value: float, digits: int = 2) -> float:
    """To so many significant digits, so that an estimate does not look exact."""
    return float(f"{value:.{digits}g}")


def _flops(gpus: int, each: float) -> float:
    """Of so many GPUs, or without any of this machine's cores."""
    return gpus * each or usable_cores() * _FLOPS_OF_A_CORE


def _engine_gpus(case: PreflightContext) -> int:
    engine = case.settings.engine
    return len(engine.urls) * engine.tensor_parallel_size or len(case.engine_cards)


def _guess_prefill(case: PreflightContext) -> float:
    flops = _flops(_engine_gpus(case), _PREFILL_FLOPS_OF_A_GPU)
    return rounded(min(flops / (2 * active_parameters(case.target)), _FASTEST_PREFILL))


def _decode_shares(case: PreflightContext, answered: Part) -> dict[Way, float]:
    """Each way's rate of generation, as a share of the engine's rate of prefill."""
    engine = case.settings.engine
    if not _engine_gpus(case):
        return {"one_pass": _CPU_DECODING, "plain": _CPU_DECODING, "answer_urls": _CPU_DECODING}
    in_flight = max(answered.given + answered.written / 2, 1)
    most = min(read_number(case.option("--max-num-seqs"), _VLLM_STREAMS), engine.concurrency or math.inf)

    def streams(states: bool) -> float:
        cache = cache_tokens(case, states)
        return min(most, engine.fixed_concurrency if cache is None else cache / in_flight)

    def share(count: float) -> float:
        count = max(min(count, answered.samples), 1)
        return count / (_STEP_TOKENS + _STREAM_TOKENS * count)

    return {
        "one_pass": share(streams(True)) / _EXTRACTION_STEP,
        "plain": share(streams(False)),
        "answer_urls": share(engine.answer_concurrency) * max(len(engine.answer_urls), 1),
    }
