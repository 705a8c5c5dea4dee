"""Whether the disk holds what the plan comes to, and the budget to suggest if it does not."""

import shutil
from collections.abc import Iterator
from dataclasses import replace

from eagle3pipe.drafts.eagle3.draft import checkpoint_bytes
from eagle3pipe.plan.estimate import forecast_rounds, with_budget
from eagle3pipe.plan.model_size import likely_weight_bytes, weight_bytes
from eagle3pipe.plan.rates import rounded
from eagle3pipe.plan.workload import Workload
from eagle3pipe.preflight.checks.model import download_bytes, existing_parent
from eagle3pipe.preflight.checks.plan import show_budget, workload_of
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import Finding, Status
from eagle3pipe.settings import Settings
from eagle3pipe.system.files import size_of
from eagle3pipe.system.units import counted, show_bytes
from eagle3pipe.target.weights import weights_folder


def check_disk(context: PreflightContext) -> Iterator[Finding]:
    settings, workload = context.settings, workload_of(context)
    budget = settings.shards.disk_budget
    stored = size_of(settings.run_dir / "shards")

    def shard_bytes(workload: Workload) -> float:
        size = workload.pending_bytes if context.will("extract") else 0
        return size if budget is None else min(size, max(budget - stored, 0))

    if budget is not None and context.will("extract") and not forecast_rounds(workload, settings):
        yield _budget_too_small(workload, settings, budget)
    shards = shard_bytes(workload)
    others = _other_bytes(context, workload)
    needs = _describe_needs(context, workload, {"shards": shards, **others})
    if context.is_for_another_machine:
        yield Finding("skip", f"{needs}. Compare that with the other machine's disk.")
        return
    folder = existing_parent(settings.run_dir)
    free = shutil.disk_usage(folder).free
    room = free - sum(others.values())
    message = f"{needs}; {folder} has {show_bytes(free)} free."
    if shards <= room:
        yield Finding("pass", message)
        return

    status: Status = "warn"
    if not workload.assumed:
        if workload.training.guessed and settings.until != "preflight" and room > 0:
            message += " That is by the first rows; all are counted after prepare."
        elif shard_bytes(workload.with_shorter_answers(0.5)) > room:  # they seldom all reach their limit
            status = "fail"
    fix = _suggest_budget(settings, workload, room + stored)
    if not workload.trained and settings.shards.dtype != "fp8":
        fix += " shards.dtype=fp8 halves the training shards."
    yield Finding(status, message, fix)


def _other_bytes(context: PreflightContext, workload: Workload) -> dict[str, float]:
    """What the run writes besides shards, by what the message calls it."""
    settings, target = context.settings, context.target
    table = 2 * target.vocab_size * target.hidden_size  # the embedding, or the head
    sizes: dict[str, float] = {}
    if workload.needs_training:
        folder = context.prepared.training_folder
        written = size_of(folder) if folder else 0
        kept = checkpoint_bytes(context.shape, settings.train, target.hidden_size)
        sizes["checkpoints"] = max(kept - written, 0)
    if context.will("export"):
        sizes["the draft"] = 2 * context.shape.parameters(target.hidden_size) + table
    if context.will("fetch"):
        sizes["the target's files"] = 2 * table
        disks = {existing_parent(path).stat().st_dev for path in (weights_folder(target), settings.run_dir)}
        if len(disks) == 1:
            sizes["the target's files"] += download_bytes(context) or 0
    return sizes


def _describe_needs(context: PreflightContext, workload: Workload, sizes: dict[str, float]) -> str:
    listed = ", ".join(f"{show_bytes(size)} for {what}" for what, size in sizes.items() if size)
    opening = "By the rough `plan`, the" if workload.assumed else "The"
    needs = f"{opening} run needs about {listed}" if listed else "The run needs little more space"
    if context.needs_engine and weight_bytes(context.target) is None:
        needs += f", besides some {show_bytes(likely_weight_bytes(context.target))} for the weights"
    return needs


def _suggest_budget(settings: Settings, workload: Workload, available: float) -> str:
    """The fix for a small disk. It names a budget only if a run could work within it."""
    budget = rounded(0.9 * available)
    forecast = forecast_rounds(workload, with_budget(settings, budget))
    if forecast is None:
        return "Free some space, put run.dir on a larger disk, or lower evaluate.max_samples."
    rounds = counted(forecast.left, "round")
    return f"Set {show_budget(budget)} (about {rounds}), lower data.max_samples, or move run.dir."


def _budget_too_small(workload: Workload, settings: Settings, budget: int) -> Finding:
    # It is certain only if a short sample does not fit either, with every answer empty.
    short = replace(workload.training, given=workload.training.given / 2)
    smallest = replace(workload, training=short).with_shorter_answers(0)
    certain = not workload.evaluation.guessed and not forecast_rounds(smallest, settings)
    message = (
        f"{show_budget(budget)} {'leaves' if certain else 'may leave'} no room for training samples beside "
        f"the evaluation prompts, which take about {show_bytes(workload.evaluation.total_bytes)}."
    )
    return Finding("fail" if certain else "warn", message, "Raise the budget, or lower evaluate.max_samples.")
