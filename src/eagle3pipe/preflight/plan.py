"""What the run will take: tokens, model loads and time, and the disk that they need."""

import math
import os
import shutil

from eagle3pipe.errors import Refusal
from eagle3pipe.extraction.placement import runs_together
from eagle3pipe.files import size_of
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import Finding, Status, worst
from eagle3pipe.preflight.model import download_bytes, existing_parent, weight_bytes
from eagle3pipe.preflight.volume import Part, Volume, count_rounds, measure_volume, round_bytes
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import weights_folder
from eagle3pipe.training.shape import tensor_shapes
from eagle3pipe.training.sizes import checkpoint_bytes, planned_shape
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
    lines = [_describe(training, "training samples", case), _describe(evaluation, "evaluation prompts", case)]
    rounds = count_rounds(case, volume, budget) if budget is not None and trains else 1
    left = max(rounds - volume.rounds_done, 1)
    extracts = case.will("extract") and bool(
        rounds > 1 or _pending(evaluation) or (_pending(training) and not volume.trained)
    )
    if extracts and evaluation.new and not training.new and rounds == 1:
        lines.append(
            f"New evaluation prompts need the engine again{'' if trains else ', but no retraining'}."
        )
    if rounds > 1:
        how = "run at the same time" if runs_together(settings) else "take turns"
        lines.append(
            f"Within shards.disk_budget, engine and trainer {how}: {_bound(training)} {left} rounds."
        )
    times: dict[str, float] = {}
    if loads := (_extraction_loads(case, left) if extracts else 0) + 2 * case.serves:
        lines.append(f"{_show_loads(case, loads)}.")
        if each := _load_seconds(case.target):
            times["loading"] = loads * each
    assumed = ""
    if extracts:
        prefill, decode = _rates(case)
        parts = [evaluation] + [training] * (not volume.trained)
        later_epochs = (settings.train.epochs - 1) * left / rounds if rounds > 1 else 0
        read = later_epochs * training.tokens(training.samples)
        read += sum(part.new * part.given + part.tokens(part.lost) for part in parts)
        times["extraction"] = read / prefill + sum(part.new * part.written for part in parts) / decode
        assumed = f", assuming {prefill:,.0f} tokens/s of prefill and {decode:,.0f} of decoding"
    if trains:
        times["training"] = _training_seconds(case, training)
        if case.train_cards and times["training"]:
            rate = _trained_tokens(case, training) * case.target.bytes_per_token / times["training"]
            lines.append(f"To keep the GPUs busy, training reads its shards at {show_bytes(rate)}/s.")
    if times:
        listed = ", ".join(f"{what} {show_duration(seconds)}" for what, seconds in times.items())
        lines.append(f"A rough estimate of the time: {listed}{assumed}.")
    return Finding("pass", "\n".join(lines))


def _extraction_loads(case: Case, rounds: int) -> int:
    takes_turns = not runs_together(case.settings) and not case.settings.engine.keep
    return (rounds if takes_turns else 1) - bool(case.attached) if case.extracts_here else 0


def _load_seconds(target: Target) -> float | None:
    try:
        size = weight_bytes(target)
    except Refusal:  # for `weights` to report
        return None
    return size and _START_SECONDS + size / _LOAD_BYTES_A_SECOND


def _show_loads(case: Case, loads: int) -> str:
    each = _load_seconds(case.target)
    cost = f"about {show_duration(each)}{' each' * (loads > 1)}" if each else "unknown length"
    return f"{loads} model load{'s' * (loads > 1)} of {cost}"


def _bound(part: Part) -> str:
    return "up to" if part.written and not part.measured else "about"


def _pending(part: Part) -> int:
    return part.new + part.lost


def _describe(part: Part, what: str, case: Case) -> str:
    tokens = part.tokens(part.samples)
    done = f", {part.samples - part.new:,} of them extracted" if part.new < part.samples else ""
    size = show_bytes(tokens * case.target.bytes_per_token)
    return f"{part.samples:,} {what}{done}: {_bound(part)} {tokens:,.0f} tokens, {size} of shards."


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


def _draft_parameters(case: Case) -> int:
    settings = case.settings
    shape = planned_shape(settings.draft, settings.train, case.target, settings.run_dir)
    return sum(map(math.prod, tensor_shapes(shape, case.target.hidden_size).values()))


def _trained_tokens(case: Case, training: Part) -> float:
    train = case.settings.train
    return min(
        training.tokens(training.samples) * train.epochs, (train.max_steps or math.inf) * train.batch_tokens
    )


def _training_seconds(case: Case, training: Part) -> float:
    train = case.settings.train
    flops = _flops(len(case.train_cards), _TRAINING_FLOPS_OF_A_GPU) * train.nnodes
    return 6 * _draft_parameters(case) * train.ttt_steps * _trained_tokens(case, training) / flops


def check_disk(case: Case) -> Finding:
    volume, settings = measure_volume(case), case.settings
    budget, folder = settings.shards.disk_budget, existing_parent(settings.run_dir)
    held = size_of(settings.run_dir / "shards")
    others = _other_bytes(case, volume)

    def shards(answered: float) -> float:
        parts = [volume.evaluation] + [volume.training] * (not volume.trained) if case.will("extract") else []
        size = sum(part.tokens(_pending(part), answered) for part in parts) * case.target.bytes_per_token
        return size if budget is None else min(size, max(budget - held, 0))

    problems = _small_budget(case, volume, budget) if budget is not None and case.will("extract") else []
    needs = ", ".join(
        f"{show_bytes(size)} for {what}" for what, size in {"shards": shards(1), **others}.items() if size
    )
    needs = f"The run needs up to {needs}" if needs else "The run needs little more space"
    if case.elsewhere:
        return worst(
            [*problems, Finding("skip", f"{needs}. Compare that with the other machine's disk.")], ""
        )
    free = shutil.disk_usage(folder).free
    message, room = f"{needs}; {folder} has {show_bytes(free)} free.", free - sum(others.values())
    if shards(1) > room:
        # Answers seldom all reach their limit, so only half of it is held against the run.
        status: Status = "fail" if shards(0.5) > room else "warn"
        if volume.training.guessed and settings.until != "preflight" and room > 0:
            status, message = "warn", f"{message} That is by the first rows; all are counted after prepare."
        problems.append(Finding(status, message, _make_room(case, volume, room + held)))
    return worst(problems, message)


def _make_room(case: Case, volume: Volume, available: float) -> str:
    """Suggests a budget only if a run could work within it."""
    budget = float(f"{0.9 * available:.2g}")
    if not _holds_a_sample(case, volume, budget):
        return "Free some space, put run.dir on a larger disk, or lower evaluate.max_samples."
    rounds = count_rounds(case, volume, budget)
    loads = _extraction_loads(case, rounds)
    cost = f"{_bound(volume.training)} {rounds} rounds" + f", {_show_loads(case, loads)}" * bool(loads)
    size = show_bytes(budget).replace(" ", "")
    return f"Set shards.disk_budget={size} ({cost}), lower data.max_samples, or move run.dir."


def _holds_a_sample(case: Case, volume: Volume, budget: float) -> bool:
    needed = 0 if volume.trained else volume.training.tokens(1) * case.target.bytes_per_token
    return round_bytes(case, volume, budget) >= needed


def _other_bytes(case: Case, volume: Volume) -> dict[str, float]:
    settings, target, sizes = case.settings, case.target, dict[str, float]()
    table = 2 * target.vocab_size * target.hidden_size
    if case.will("train") and not volume.trained:
        kept = checkpoint_bytes(settings.draft, settings.train, target, settings.run_dir)
        written = (
            size_of(case.artifacts.training_folder) if volume.training.new < volume.training.samples else 0
        )
        sizes["checkpoints"] = max(kept - written, 0)
    if case.will("export"):
        sizes["the draft"] = 2 * _draft_parameters(case) + table
    if case.will("fetch"):
        places = (weights_folder(target), settings.run_dir)
        same_disk = len({existing_parent(place).stat().st_dev for place in places}) == 1
        sizes["the target"] = 2 * table + ((download_bytes(case) or 0) if same_disk else 0)
    return sizes


def _small_budget(case: Case, volume: Volume, budget: int) -> list[Finding]:
    if _holds_a_sample(case, volume, budget):
        return []
    per_token = case.target.bytes_per_token
    certain = round_bytes(case, volume, budget, 0) < volume.training.tokens(1, 0) * per_token / 2
    certain &= not volume.evaluation.guessed
    kept = show_bytes(volume.evaluation.tokens(volume.evaluation.samples) * per_token)
    message = (
        f"shards.disk_budget={show_bytes(budget)} {'leaves' if certain else 'may leave'} no room for "
        f"training samples beside the evaluation prompts, which keep up to {kept}."
    )
    fix = "Raise the budget, or lower evaluate.max_samples."
    return [Finding("fail" if certain else "warn", message, fix)]
