"""The plan: gathers what `eagle3pipe.plan` needs to know of the run, and puts its estimate into words."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from eagle3pipe.engine.vllm_args import read_number
from eagle3pipe.evaluation.figures import FEWEST_PROMPTS
from eagle3pipe.plan.estimate import Estimate, budget_for_one_round, estimate, generation_mode
from eagle3pipe.plan.first_rows import PREVIEW_ROWS, from_samples
from eagle3pipe.plan.model_size import likely_weight_bytes, weight_bytes
from eagle3pipe.plan.rates import (
    EngineCapacity,
    Rate,
    Rates,
    load_seconds,
    rounded,
    server_rates,
    training_rate,
)
from eagle3pipe.plan.workload import SplitSize, Workload, size_of_split, with_stored_answers
from eagle3pipe.preflight.checks.data import sources_of
from eagle3pipe.preflight.checks.gpus import vllm_memory
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import Finding
from eagle3pipe.settings import Settings
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.checkpoints import newest_checkpoint
from eagle3pipe.store.rounds import count_published
from eagle3pipe.system.units import counted, show_bytes, show_duration

_VLLM_STREAMS = 256  # without --max-num-seqs
_FEW_STEPS = 200
_SMALL_BATCH = 8192  # tokens; with no more than this, few steps are due to little data


def answers_first(context: PreflightContext) -> bool:
    """Whether a plain vLLM of ours writes the missing answers, so that the engine then only prefills."""
    return generation_mode(workload_of(context), context.settings) == "plain"


@lru_cache(maxsize=1)  # the plan, the disk check and the rehearsal all ask
def workload_of(context: PreflightContext) -> Workload:
    target = context.target
    training, evaluation, assumed = _split_sizes(context)
    folder = context.resumed_training
    checkpoint = newest_checkpoint(folder) if folder else None
    return Workload(
        training=replace(training, token_bytes=target.bytes_per_token(context.settings.shards.dtype)),
        evaluation=replace(evaluation, token_bytes=target.bytes_per_token()),
        stages=context.remaining,
        trained=checkpoint.cursor.finished if checkpoint else not context.trains,
        trained_tokens=checkpoint.cursor.tokens if checkpoint else 0,
        rounds_trained=checkpoint.cursor.round if checkpoint else 0,
        rounds_extracted=count_published(folder) if folder else 0,
        engine_is_loaded=bool(context.loaded_engine),
        plain_server_is_loaded=bool(context.loaded_plain_server),
        assumed=assumed,
    )


def _split_sizes(context: PreflightContext) -> tuple[SplitSize, SplitSize, str]:
    """The training samples, the evaluation prompts, and what had to be assumed of them.

    The prompts are stored once for each choice of layers. Each further copy takes a prefill.
    """
    settings, target, prepared = context.settings, context.target, context.prepared
    split = prepared.training
    has_samples = split is None or len(split.samples) >= 2  # prepare refuses fewer
    if prepared.evaluations and has_samples:
        own, *copies = (size_of_split(each, settings, target) for each in prepared.evaluations)
        lost = own.lost + sum(copy.new + copy.lost for copy in copies)
        training = size_of_split(split, settings, target) if split else SplitSize()
        choosing = int(prepared.evaluations[0].choosing.sum())
        return training, replace(own, lost=lost, copies=1 + len(copies), choosing=choosing), ""

    sources = sources_of(context)
    if split and has_samples:
        rows = from_samples(list(islice(split.samples, PREVIEW_ROWS)), len(split.samples), settings, target)
        training = size_of_split(split, settings, target)
        held_out = split.samples.summary["held_out"]
    else:
        rows = sources.first_rows()
        training = rows.training_size(settings.data)
        held_out = rows.held_out(settings.data)
        if earlier := prepared.earlier_training:
            training = with_stored_answers(training, earlier, earlier.ids)

    count, choosing = sources.count_prompts(held_out)
    evaluation = rows.evaluation_size(settings.data, count, training.guessed or sources.prompts is not None)
    if earlier := prepared.earlier_evaluation:
        evaluation = with_stored_answers(evaluation, earlier, earlier.ids)
    layers = {tuple(draft.layer_ids(target)) for draft in context.find_drafts()}
    layers.add(tuple(target.layout(settings.model.layer_ids).draft_layers))
    evaluation = replace(evaluation, lost=(len(layers) - 1) * count, copies=len(layers), choosing=choosing)
    return training if context.trains else SplitSize(), evaluation, rows.assumed


def rates_of(context: PreflightContext) -> Rates:
    settings, target, workload = context.settings, context.target, workload_of(context)
    memory = vllm_memory(context)
    engine = EngineCapacity(
        gpus=len(settings.engine.urls) * settings.engine.tensor_parallel_size or len(context.engine_gpus),
        max_streams=read_number(context.vllm_option("--max-num-seqs"), _VLLM_STREAMS),
        cache_with_states=memory.cache_tokens(with_states=True) if memory else None,
        cache_without_states=memory.cache_tokens(with_states=False) if memory else None,
    )
    largest = max(workload.splits, key=lambda split: split.tokens_to_generate)
    prefill, decode = server_rates(settings, target, engine, largest, generation_mode(workload, settings))
    training = Rate(math.inf)
    if workload.needs_training:
        parameters = context.shape.parameters(target.hidden_size)
        training = training_rate(settings, parameters, len(context.train_gpus))
    return Rates(prefill, decode, training, load_seconds(settings, target))


def check_plan(context: PreflightContext) -> Finding:
    settings, workload, rates = context.settings, workload_of(context), rates_of(context)
    plan = estimate(workload, rates, settings)

    lines = [*_describe_samples(context, workload, plan), *_describe_loads(settings, workload, rates, plan)]
    fix = ""
    if workload.needs_training and workload.training.long_sequence and not context.has_checkpoint:
        steps, fix = describe_steps(workload.training, settings.train)
        lines.append(steps)
    if workload.needs_training and context.train_gpus:
        reading = show_bytes(rates.training.value * workload.training.token_bytes)
        lines.append(f"To keep the GPUs busy, training reads its shards at {reading}/s.")
    if plan.total:
        lines += [_describe_time(plan), *_describe_rates(plan, rates), *_describe_downtime(context, plan)]
    if workload.needs_training and settings.model.public_draft and not settings.train.init_from:
        lines.append(
            f"This trains a draft from nothing, which is unlikely to beat {settings.model.public_draft}. To "
            "start from that one instead, add +recipe=finetune and your own prompts as data.path."
        )
    return Finding("warn" if fix else "pass", "\n".join(lines), fix)


def _describe_samples(context: PreflightContext, workload: Workload, plan: Estimate) -> Iterator[str]:
    training, evaluation = workload.training, workload.evaluation
    assumed = workload.assumed
    if plan.loads and weight_bytes(context.target) is None:
        size = show_bytes(likely_weight_bytes(context.target))
        assumed += f" Without the weights, it works their size out from config.json: {size}."
    if assumed:
        yield f"This plan is only rough. {assumed.strip()}"
    if context.trains:
        yield _describe_split(training, "training sample")
    if context.prepared.training and context.settings.redo != "extract":
        dtype = context.settings.shards.dtype
        stored = {
            shard.dtype for shard in context.prepared.training.store.some_shards() if shard.state == "ready"
        }
        for other in stored - {dtype}:
            yield f"Shards that are stored in {other} stay so; redo=extract prefills them anew in {dtype}."
    yield _describe_split(evaluation, "evaluation prompt")
    if context.will("evaluate") and evaluation.samples - evaluation.choosing < FEWEST_PROMPTS:
        yield "That is too few to tell two drafts apart. Give more in evaluate.path."
    only_prompts = evaluation.new and not training.new and plan.forecast.rounds == 1
    if plan.extracts and context.trains and only_prompts:
        retraining = "" if workload.needs_training else ", but no retraining"
        yield f"New evaluation prompts need the engine again{retraining}."


def _describe_split(split: SplitSize, noun: str) -> str:
    line = counted(split.samples, noun)
    if split.new < split.samples:
        line += f", {split.samples - split.new:,} of them extracted"
    line += f": about {rounded(split.tokens, 3):,.0f} tokens and {show_bytes(split.total_bytes)} of shards"
    line += ", if every answer runs to its limit." if split.at_the_limit else "."
    if split.answered:
        line += f" The answers of {split.answered:,} are stored, and need only a prefill."
    return line


def _describe_loads(settings: Settings, workload: Workload, rates: Rates, plan: Estimate) -> list[str]:
    """The rounds and the model loads, and the disk budget that would make it one round."""
    loads = [f"{_show_loads(plan.loads, rates)}."] if plan.loads else []
    if plan.forecast.rounds == 1:
        return loads
    how = "run at the same time" if settings.runs_together else "take turns"
    rounds = (
        f"Within shards.disk_budget, engine and trainer {how}: about {counted(plan.forecast.left, 'round')}."
    )
    if settings.train.epochs > 1:
        rounds += " Each later epoch prefills the deleted shards again."
    enough = show_budget(budget_for_one_round(workload, settings))
    return [rounds, " ".join([*loads, f"{enough} would hold all shards at once."])]


def show_budget(budget: float) -> str:
    return f"shards.disk_budget={show_bytes(budget).replace(' ', '').replace('.0', '')}"


def _show_loads(loads: int, rates: Rates) -> str:
    each = " each" if loads > 1 else ""
    return f"{counted(loads, 'model load')} of about {show_duration(rates.load_seconds)}{each}"


def describe_steps(training: SplitSize, train: TrainSettings) -> tuple[str, str]:
    """The training's steps in words, and a fix if train.batch_tokens does not suit the samples."""
    tokens = training.with_shorter_answers(0.5).tokens  # so that too few steps show early
    all_steps = math.ceil(tokens / train.batch_tokens) * train.epochs
    steps = min(all_steps, train.max_steps or all_steps)
    exceeds_batch = training.long_sequence > train.batch_tokens
    message = f"Training takes {'at most' if exceeds_batch else 'about'} {counted(steps, 'step')}"
    if training.at_the_limit and steps == all_steps:
        message += ", if answers are half as long as they may be"
    message += "."

    fix = ""
    batch = f"train.batch_tokens={train.batch_tokens}"
    larger = "Raise train.batch_tokens: a step needs about the longest sequence's tokens for each rank."
    if exceeds_batch:
        message += (
            f" Steps exceed {batch}, since sequences of {training.long_sequence:,} tokens are never split."
        )
        fix = larger
    ranks = train.nproc * train.nnodes
    if ranks > 1 and ranks * training.long_sequence > train.batch_tokens:
        message += " Ranks will idle, since a step holds too few sequences to share out evenly."
        if steps >= _FEW_STEPS:  # else that costs little
            fix = larger
    # This fix wins, since few steps cost quality, and the others only time.
    if steps == all_steps < _FEW_STEPS and train.batch_tokens > _SMALL_BATCH:
        message += f" Those are few steps, since {batch} is large for this data."
        fix = "Lower train.batch_tokens, add samples or raise train.epochs."
    return message, fix


def _describe_time(plan: Estimate) -> str:
    times = {"loading": plan.loading, "extraction": plan.generation + plan.prefill, "training": plan.training}
    parts = {name: f"{name} {show_duration(seconds)}" for name, seconds in times.items() if seconds}
    if plan.generation and plan.prefill:
        generation, prefill = show_duration(plan.generation), show_duration(plan.prefill)
        parts["extraction"] += f" (generation {generation} and prefill {prefill})"
    if plan.overlap:
        parts["training"] += " beside it"
    listed = ", ".join(parts.values())
    return f"A rough estimate of the time: {listed}, or {show_duration(plan.total)} in total."


def _describe_rates(plan: Estimate, rates: Rates) -> Iterator[str]:
    measured: list[str] = []
    assumed: list[str] = []
    for name, seconds, rate in (
        ("prefill", plan.prefill, rates.prefill),
        ("generation", plan.generation, rates.decode),
        ("training", plan.training, rates.training),
    ):
        if seconds:
            listed = measured if rate.measured else assumed
            unit = "" if listed else " tokens/s"
            listed.append(f"{rate.value:,.0f}{unit} of {name}")
    openings = {"by this folder's measured": measured, "assuming": assumed}
    if clauses := [f"{opening} {' and '.join(listed)}" for opening, listed in openings.items() if listed]:
        yield f"That is {', and '.join(clauses)}."


def _describe_downtime(context: PreflightContext, plan: Estimate) -> Iterator[str]:
    if plan.mode == "plain":
        yield "A plain server answers first, and the engine then prefills."
    held = "GPUs" if context.gpus else "machine"
    downtime = f"Downtime, while the run has the {held}: {show_duration(plan.downtime)}."
    if plan.mode == "answer_urls":
        yield f"{downtime} The answers are written before that."
    elif context.gpus:  # else no server is down
        yield downtime
