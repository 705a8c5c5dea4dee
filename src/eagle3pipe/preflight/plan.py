"""What the run will take: tokens, model loads and time."""

import math

from eagle3pipe.evaluation.figures import FEWEST_PROMPTS
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding
from eagle3pipe.preflight.model_size import likely_weight_bytes, weight_bytes
from eagle3pipe.preflight.pace import Outlook, Times
from eagle3pipe.preflight.speeds import ServerSpeeds, Speed, load_seconds, rounded, training_speed
from eagle3pipe.preflight.steps import foresee_steps
from eagle3pipe.preflight.training import has_begun
from eagle3pipe.preflight.volume import Part, foresee_rounds
from eagle3pipe.system.units import counted, show_bytes, show_duration

_DAY = 86_400
_HEADROOM = 1.02  # of a budget over its shards, since the scheduler keeps 1% free


def check_plan(case: PreflightContext) -> Finding:
    outlook, settings = Outlook(case), case.settings
    training, trains, way = outlook.volume.training, outlook.trains, outlook.way
    lines = [*_assumptions(outlook), *_samples(outlook), *_loads(outlook)]
    starts = trains and bool(training.samples) and not has_begun(case)  # else it is too late for advice
    steps = Finding("pass", "")
    if starts and training.lengths:
        steps = foresee_steps(training, settings.train)
        lines.append(steps.message)
    if trains and case.train_cards:
        rate = training_speed(case).rate * training.token_bytes
        lines.append(f"To keep the GPUs busy, training reads its shards at {show_bytes(rate)}/s.")
    speeds = outlook.speeds(way)
    if (times := outlook.times(way, speeds)).total:
        lines += [_time(times), *_rates(outlook, times, speeds), *_choice(outlook, times, speeds)]
    if times.total and (case.cards or way == "answer_urls"):  # without either, no server is down
        lines.append(_downtime(outlook, times, speeds))
        if starts and case.will("extract") and not settings.train.max_steps:
            lines += _one_more_day(outlook, times, speeds)
    if trains and settings.model.public_draft and not settings.train.init_from:
        lines.append(
            f"This trains a draft from nothing, which is unlikely to beat {settings.model.public_draft}. To "
            "start from that one instead, add +recipe=finetune and your own prompts as data.path."
        )
    return Finding(steps.status, "\n".join(lines), steps.fix)


def _assumptions(outlook: Outlook) -> list[str]:
    target, assumed = outlook.case.target, outlook.volume.assumed
    if outlook.loads(outlook.way) and weight_bytes(target) is None:
        size = show_bytes(likely_weight_bytes(target))
        assumed += f" Without the weights, it works their size out from config.json: {size}."
    return [f"This plan is only rough. {assumed.strip()}"] if assumed else []


def _samples(outlook: Outlook) -> list[str]:
    case, training, evaluation = outlook.case, outlook.volume.training, outlook.volume.evaluation
    lines = [_describe(training, "training sample")] if case.trains else []
    lines += _of_another_dtype(case)
    lines.append(_describe(evaluation, "evaluation prompt"))
    if case.will("evaluate") and evaluation.samples < FEWEST_PROMPTS:
        lines.append("That is too few to tell two drafts apart. Give more in evaluate.path.")
    only_prompts = evaluation.new and not training.new and outlook.ahead.rounds == 1
    if outlook.extracts and case.trains and only_prompts:
        retraining = "" if outlook.trains else ", but no retraining"
        lines.append(f"New evaluation prompts need the engine again{retraining}.")
    return lines


def _describe(part: Part, noun: str) -> str:
    tokens = rounded(part.tokens(part.samples), 3)
    done = f", {part.samples - part.new:,} of them extracted" if part.new < part.samples else ""
    line = f"{counted(part.samples, noun)}{done}: about {tokens:,.0f} tokens and "
    line += f"{show_bytes(part.size(part.samples * part.copies))} of shards"
    line += ", if every answer runs to its limit." if part.at_the_limit else "."
    if part.answered:
        line += f" The answers of {part.answered:,} are stored, and need only a prefill."
    return line


def _of_another_dtype(case: PreflightContext) -> list[str]:
    split, dtype = case.prepared and case.prepared.training, case.settings.shards.dtype
    shards = split.store.some_shards() if split and case.settings.redo != "extract" else []
    if other := next((each.dtype for each in shards if each.state == "ready" and each.dtype != dtype), None):
        return [f"Shards that are stored in {other} stay so; redo=extract prefills them anew in {dtype}."]
    return []


def _loads(outlook: Outlook) -> list[str]:
    """The rounds and the model loads, and what a larger disk budget would save of them."""
    case, ahead, loads = outlook.case, outlook.ahead, outlook.loads(outlook.way)
    lines = [f"{show_loads(case, loads)}."] if loads else []
    if ahead.rounds == 1:
        return lines
    how = "run at the same time" if case.settings.runs_together else "take turns"
    turns = f"Within shards.disk_budget, engine and trainer {how}: about {counted(ahead.left, 'round')}."
    if case.settings.train.epochs > 1:
        turns += " Each later epoch prefills the deleted shards again."
    budget = _budget_for_all(outlook)
    fewer = outlook.loads(outlook.way, foresee_rounds(case, outlook.volume, budget))
    saved = f", and need only {counted(fewer, 'load')}" if 0 < fewer < loads else ""
    return [turns, " ".join([*lines, f"{show_budget(budget)} would hold all shards at once{saved}."])]


def _budget_for_all(outlook: Outlook) -> float:
    """The budget that needs only one round, rounded up to two digits."""
    training, evaluation = outlook.volume.training, outlook.volume.evaluation
    halves = 2 if outlook.case.settings.runs_together else 1  # a round then gets half of the room
    size = halves * training.size(training.samples) + evaluation.size(evaluation.samples * evaluation.copies)
    size *= _HEADROOM**halves
    unit = 10.0 ** (math.floor(math.log10(size)) - 1)
    return math.ceil(size / unit) * unit


def show_budget(budget: float) -> str:
    return f"shards.disk_budget={show_bytes(budget).replace(' ', '').replace('.0', '')}"


def show_loads(case: PreflightContext, loads: int) -> str:
    each = " each" if loads > 1 else ""
    return f"{counted(loads, 'model load')} of about {show_duration(load_seconds(case))}{each}"


def _time(times: Times) -> str:
    extraction = times.generation + times.prefill
    parts = {"loading": times.loading, "extraction": extraction, "training": times.training}
    said = {what: f"{what} {show_duration(seconds)}" for what, seconds in parts.items() if seconds}
    if times.generation and times.prefill:
        generation, prefill = map(show_duration, (times.generation, times.prefill))
        said["extraction"] += f" (generation {generation} and prefill {prefill})"
    listed = ", ".join(said.values()) + (" beside it" if times.overlap else "")
    return f"A rough estimate of the time: {listed}, or {show_duration(times.total)} in total."


def _rates(outlook: Outlook, times: Times, speeds: ServerSpeeds) -> list[str]:
    used = [
        ("prefill", speeds.prefill if times.prefill else None),
        ("generation", speeds.decode[times.way] if times.generation else None),
        ("training", training_speed(outlook.case) if times.training else None),
    ]

    def listed(opening: str, some: list[tuple[str, Speed]]) -> list[str]:
        said = [
            f"{speed.rate:,.0f}{' tokens/s' * (not at)} of {what}" for at, (what, speed) in enumerate(some)
        ]
        return [f"{opening} {' and '.join(said)}"] if said else []

    measured = listed(
        "by this folder's measured", [(what, each) for what, each in used if each and each.measured]
    )
    assumed = listed("assuming", [(what, each) for what, each in used if each and not each.measured])
    return [f"That is {', and '.join(measured + assumed)}."] if measured or assumed else []


def _choice(outlook: Outlook, times: Times, speeds: ServerSpeeds) -> list[str]:
    if not outlook.has_a_choice:
        return []
    first = times.way == "plain"
    other = show_duration(outlook.times("one_pass" if first else "plain", speeds).total)
    if first:
        return [
            f"A plain server answers first, and the engine then prefills. "
            f"One pass (engine.answer_first=false) would take {other}."
        ]
    return [
        f"The engine answers and captures in one pass. "
        f"Answering first (engine.answer_first=true) would take {other}."
    ]


def _downtime(outlook: Outlook, times: Times, speeds: ServerSpeeds) -> str:
    held = "GPUs" if outlook.case.cards else "machine"
    line = f"Downtime, while the run has the {held}: {show_duration(times.downtime)}."
    if times.way == "answer_urls":
        return f"{line} The answers are written before that."
    if (
        outlook.has_a_choice
        and (less := outlook.times("answer_urls", speeds).downtime) < 0.8 * times.downtime
    ):
        line += f" If your running server writes the answers (engine.answer_urls): {show_duration(less)}."
    return line


def _one_more_day(outlook: Outlook, times: Times, speeds: ServerSpeeds) -> list[str]:
    if not (samples := outlook.samples_for(_DAY, times.way, speeds)):
        return []
    training, larger = outlook.volume.training, outlook.with_more(samples)
    line = f"One more day of downtime would buy about {counted(samples, 'more sample')}"
    if outlook.case.settings.shards.disk_budget is None:
        line += f", with {show_bytes(training.size(samples))} more of shards."
    else:
        line += ", within the same shards.disk_budget."
    if times.way == "answer_urls" and training.written:
        answering = larger.times(times.way, speeds).generation - times.generation
        line += f" Their answers would take {show_duration(answering)} before it."
    return [line]
