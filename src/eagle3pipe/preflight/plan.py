"""What the run will take: tokens, model loads and time."""

from eagle3pipe.evaluation.figures import FEWEST_PROMPTS
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import Finding
from eagle3pipe.preflight.pace import Outlook, Times
from eagle3pipe.preflight.speeds import ServerSpeeds, Speed, load_seconds, training_speed
from eagle3pipe.preflight.steps import foresee_steps
from eagle3pipe.preflight.training import has_begun
from eagle3pipe.preflight.volume import Part
from eagle3pipe.units import show_bytes, show_duration

_DAY = 86_400


def check_plan(case: Case) -> Finding:
    outlook, settings = Outlook(case), case.settings
    training, evaluation, trains = outlook.volume.training, outlook.volume.evaluation, outlook.trains
    lines = [_describe(training, "training samples")] if case.trains else []
    lines += _of_another_dtype(case)
    lines.append(_describe(evaluation, "evaluation prompts"))
    if case.will("evaluate") and evaluation.samples < FEWEST_PROMPTS:
        lines.append("Those are too few to tell two drafts apart. Give more in evaluate.path.")
    rounds, left, way = outlook.ahead.rounds, outlook.ahead.left, outlook.way
    if outlook.extracts and case.trains and evaluation.new and not training.new and rounds == 1:
        lines.append(
            f"New evaluation prompts need the engine again{'' if trains else ', but no retraining'}."
        )
    if rounds > 1:
        how = "run at the same time" if settings.runs_together else "take turns"
        lines.append(f"Within shards.disk_budget, engine and trainer {how}: {bound(training)} {left} rounds.")
    if loads := outlook.loads(way) * outlook.extracts + 2 * case.serves:
        lines.append(f"{show_loads(case, loads)}.")
    if rounds > 1 and settings.train.epochs > 1:
        lines.append("Each later epoch prefills the retired shards again, which a larger budget would save.")
    steps = Finding("pass", "")
    if trains and training.lengths and not has_begun(case):  # another batch would start it anew
        steps = foresee_steps(training, settings.train)
        lines.append(steps.message)
    if trains and case.train_cards:
        rate = training_speed(case).rate * training.token_bytes
        lines.append(f"To keep the GPUs busy, training reads its shards at {show_bytes(rate)}/s.")
    speeds = outlook.speeds(way)
    if (times := outlook.times(way, speeds)).total:
        lines += [
            _time(times),
            *_rates(outlook, times, speeds),
            *_choice(outlook, times, speeds),
            _downtime(outlook, times, speeds),
        ]
    if trains and training.samples and not settings.train.max_steps:
        lines.append(_one_more_day(training, outlook.one_more_sample(way, speeds)))
    if trains and settings.model.public_draft and not settings.train.init_from:
        lines.append(
            f"This trains a draft from nothing, which is unlikely to beat {settings.model.public_draft}. To "
            "start from that one instead, add +recipe=finetune and your own prompts as data.path."
        )
    return Finding(steps.status, "\n".join(lines), steps.fix)


def _time(times: Times) -> str:
    extraction = times.generation + times.prefill
    parts = {"loading": times.loading, "extraction": extraction, "training": times.training}
    listed = ", ".join(f"{what} {show_duration(seconds)}" for what, seconds in parts.items() if seconds)
    beside = " beside it" * bool(times.overlap)
    line = f"A rough estimate of the time: {listed}{beside}, or {show_duration(times.total)} in total."
    if extraction:
        generation, prefill = map(show_duration, (times.generation, times.prefill))
        line += f"\nOf the extraction, generation takes {generation} and prefill {prefill}."
    return line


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


def _one_more_day(training: Part, each: Times) -> str:
    samples = int(float(f"{_DAY / each.downtime:.2g}"))
    line = (
        f"One more day of downtime would buy about {samples:,} more samples: "
        f"{float(f'{training.tokens(samples):.2g}'):,.0f} tokens, "
        f"{show_bytes(training.size(samples))} of shards."
    )
    if each.way == "answer_urls" and each.generation:
        line += f" Their answers would take {show_duration(samples * each.generation)} before it."
    return line


def show_loads(case: Case, loads: int) -> str:
    each = load_seconds(case)
    cost = f"about {show_duration(each)}{' each' * (loads > 1)}" if each else "unknown length"
    return f"{loads} model load{'s' * (loads > 1)} of {cost}"


def bound(part: Part) -> str:
    return "up to" if part.written and not part.measured else "about"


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
