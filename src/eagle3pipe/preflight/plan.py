"""What the run will take: tokens, model loads and time."""

import math
import os

from eagle3pipe.errors import Refusal
from eagle3pipe.evaluation.figures import FEWEST_PROMPTS
from eagle3pipe.preflight.case import Case, Forecast
from eagle3pipe.preflight.check import Finding
from eagle3pipe.preflight.model import weight_bytes
from eagle3pipe.preflight.steps import foresee_steps
from eagle3pipe.preflight.training import has_begun
from eagle3pipe.preflight.volume import (
    Part,
    foresee_rounds,
    measure_volume,
)
from eagle3pipe.target.facts import Target
from eagle3pipe.units import show_bytes, show_duration

# Rough figures for a first estimate. The first two come from reports of Kimi-K2.5 on eight SM120 cards.
_LOAD_BYTES_A_SECOND = 550e6
_PREFILL_FLOPS_OF_A_GPU = 72e12
_TRAINING_FLOPS_OF_A_GPU = 150e12
_START_SECONDS = 30
_FLOPS_OF_A_CORE = 18e9
_FASTEST_PREFILL = 50_000  # tokens a second; small models are bound by other things than arithmetic


def check_plan(case: Case) -> Finding:
    volume, settings = measure_volume(case), case.settings
    training, evaluation, budget = volume.training, volume.evaluation, settings.shards.disk_budget
    trains = case.will("train") and not volume.trained
    lines = [_describe(training, "training samples")] if case.trains else []
    lines += _of_another_dtype(case)
    lines.append(_describe(evaluation, "evaluation prompts"))
    if case.will("evaluate") and evaluation.samples < FEWEST_PROMPTS:
        lines.append("Those are too few to tell two drafts apart. Give more in evaluate.path.")
    ahead = (foresee_rounds(case, volume, budget) if budget is not None and trains else None) or Forecast(
        1, 1, 1
    )
    rounds, left = ahead.rounds, ahead.left
    extracts = case.will("extract") and bool(
        rounds > 1 or pending(evaluation) or (pending(training) and not volume.trained)
    )
    if extracts and case.trains and evaluation.new and not training.new and rounds == 1:
        lines.append(
            f"New evaluation prompts need the engine again{'' if trains else ', but no retraining'}."
        )
    if rounds > 1:
        how = "run at the same time" if settings.runs_together else "take turns"
        lines.append(f"Within shards.disk_budget, engine and trainer {how}: {bound(training)} {left} rounds.")
    times: dict[str, float] = {}
    if loads := (extraction_loads(case, ahead) if extracts else 0) + 2 * case.serves:
        lines.append(f"{show_loads(case, loads)}.")
        if each := _load_seconds(case.target):
            times["loading"] = loads * each
    assumed = ""
    if extracts:
        prefill, decode = _rates(case)
        parts = [evaluation] + [training] * (not volume.trained)
        later_epochs = (settings.train.epochs - 1) * ahead.with_engine / rounds if rounds > 1 else 0
        read = later_epochs * training.tokens(training.samples)
        read += sum(part.tokens(pending(part)) for part in parts)
        written = sum(part.new * part.written * (1 - part.reused) for part in parts)
        times["extraction"] = (read - written) / prefill + written / decode
        assumed = f", assuming {prefill:,.0f} tokens/s of prefill and {decode:,.0f} of decoding"
    steps = Finding("pass", "")
    if trains and training.lengths and not has_begun(case):  # another batch would start it anew
        steps = foresee_steps(training, settings.train)
        lines.append(steps.message)
    if trains:
        times["training"] = _training_seconds(case, training)
        if case.train_cards and times["training"]:
            rate = _trained_tokens(case, training) * training.token_bytes / times["training"]
            lines.append(f"To keep the GPUs busy, training reads its shards at {show_bytes(rate)}/s.")
    if times:
        listed = ", ".join(f"{what} {show_duration(seconds)}" for what, seconds in times.items())
        lines.append(f"A rough estimate of the time: {listed}{assumed}.")
    if trains and settings.model.public_draft and not settings.train.init_from:
        lines.append(
            f"This trains a draft from nothing, which is unlikely to beat {settings.model.public_draft}. To "
            "start from that one instead, add +recipe=finetune and your own prompts as data.path."
        )
    return Finding(steps.status, "\n".join(lines), steps.fix)


def extraction_loads(case: Case, ahead: Forecast) -> int:
    return (
        (1 if case.settings.engine_stays else max(ahead.with_engine, 1)) - bool(case.attached)
        if case.extracts_here
        else 0
    )


def _load_seconds(target: Target) -> float | None:
    try:
        size = weight_bytes(target)
    except Refusal:  # for `weights` to report
        return None
    return size and _START_SECONDS + size / _LOAD_BYTES_A_SECOND


def show_loads(case: Case, loads: int) -> str:
    each = _load_seconds(case.target)
    cost = f"about {show_duration(each)}{' each' * (loads > 1)}" if each else "unknown length"
    return f"{loads} model load{'s' * (loads > 1)} of {cost}"


def bound(part: Part) -> str:
    return "up to" if part.written and not part.measured else "about"


def pending(part: Part) -> int:
    return part.new + part.lost


def _describe(part: Part, what: str) -> str:
    tokens = part.tokens(part.samples)
    done = f", {part.samples - part.new:,} of them extracted" if part.new < part.samples else ""
    size = show_bytes(part.size(part.samples * part.copies))
    stored = f" The answers of {part.answered:,} are stored, and need only a prefill." * bool(part.answered)
    return f"{part.samples:,} {what}{done}: {bound(part)} {tokens:,.0f} tokens, {size} of shards.{stored}"


def _of_another_dtype(case: Case) -> list[str]:
    split, dtype = case.prepared and case.prepared.training, case.settings.shards.dtype
    shards = split.store.some_shards() if split and case.settings.redo != "extract" else []
    other = next((each.dtype for each in shards if each.state == "ready" and each.dtype != dtype), None)
    return [f"Shards that are stored in {other} stay so; redo=extract prefills them anew in {dtype}."] * bool(
        other
    )


def _flops(gpus: int, each: float) -> float:
    return gpus * each or len(os.sched_getaffinity(0)) * _FLOPS_OF_A_CORE


def _rates(case: Case) -> tuple[float, float]:
    """Tokens a second of prefill and of decoding, from the parameters that one token passes through."""
    target, config, settings = case.target, case.target.text_config, case.settings
    inner = config.get("intermediate_size") or 4 * target.hidden_size
    if experts := config.get("num_experts_per_tok"):
        inner = (config.get("moe_intermediate_size") or inner) * (
            experts + (config.get("n_shared_experts") or 0)
        )
    active = target.num_layers * target.hidden_size * (4 * target.hidden_size + 3 * inner)
    gpus = len(case.engine_cards) or len(settings.engine.urls) * settings.engine.tensor_parallel_size
    guess = min(_flops(gpus, _PREFILL_FLOPS_OF_A_GPU) / (2 * active), _FASTEST_PREFILL)
    prefill = settings.preflight.prefill_rate or float(f"{guess:.2g}")
    return prefill, settings.preflight.decode_rate or float(f"{prefill / (8 if gpus else 3):.2g}")


def _trained_tokens(case: Case, training: Part) -> float:
    train = case.settings.train
    return min(
        training.tokens(training.samples) * train.epochs, (train.max_steps or math.inf) * train.batch_tokens
    )


def _training_seconds(case: Case, training: Part) -> float:
    train = case.settings.train
    flops = _flops(len(case.train_cards), _TRAINING_FLOPS_OF_A_GPU) * train.nnodes
    return (
        6
        * case.shape.parameters(case.target.hidden_size)
        * train.ttt_steps
        * _trained_tokens(case, training)
        / flops
    )
