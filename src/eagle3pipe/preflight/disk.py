"""Whether the disk holds what the plan comes to, and the budget to suggest if it does not."""

import shutil
from dataclasses import replace

from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding, Status, worst
from eagle3pipe.preflight.model import download_bytes, existing_parent
from eagle3pipe.preflight.model_size import likely_weight_bytes, weight_bytes
from eagle3pipe.preflight.pace import Outlook
from eagle3pipe.preflight.plan import show_budget, show_loads
from eagle3pipe.preflight.speeds import rounded
from eagle3pipe.preflight.volume import Volume, foresee_rounds, measure_volume
from eagle3pipe.system.files import size_of
from eagle3pipe.system.units import counted, show_bytes
from eagle3pipe.target.weights import weights_folder
from eagle3pipe.training.sizes import checkpoint_bytes


def check_disk(case: PreflightContext) -> Finding:
    volume, settings = measure_volume(case), case.settings
    budget, folder = settings.shards.disk_budget, existing_parent(settings.run_dir)
    held = size_of(settings.run_dir / "shards")
    others = _other_bytes(case, volume)

    def shards(answered: float, volume: Volume = volume) -> float:
        size = sum(part.size(part.pending, answered) for part in volume.parts if case.will("extract"))
        return size if budget is None else min(size, max(budget - held, 0))

    problems = _small_budget(case, volume, budget) if budget is not None and case.will("extract") else []
    needs = ", ".join(
        f"{show_bytes(size)} for {what}" for what, size in {"shards": shards(1), **others}.items() if size
    )
    roughly = "By the rough `plan`, the" if volume.assumed else "The"
    needs = f"{roughly} run needs about {needs}" if needs else "The run needs little more space"
    if case.needs_engine and weight_bytes(case.target) is None:
        needs += f", besides some {show_bytes(likely_weight_bytes(case.target))} for the weights"
    if case.elsewhere:
        return worst([*problems, Finding("skip", f"{needs}. Compare that with the other machine's disk.")])
    free = shutil.disk_usage(folder).free
    message, room = f"{needs}; {folder} has {show_bytes(free)} free.", free - sum(others.values())
    if shards(1) > room:
        # Answers seldom all reach their limit, so only half of it is held against the run.
        status: Status = "fail" if shards(0.5) > room and not volume.assumed else "warn"
        if volume.training.guessed and not volume.assumed and settings.until != "preflight" and room > 0:
            status, message = "warn", f"{message} That is by the first rows; all are counted after prepare."
        fix = _make_room(case, volume, room + held)
        narrow = replace(volume.training, token_bytes=case.target.bytes_per_token("fp8"))
        if (less := shards(1, replace(volume, training=narrow))) < shards(1):
            enough = "which fits" if less <= room else "and halves the rounds under a budget"
            fix += f" shards.dtype=fp8 brings the shards down to {show_bytes(less)}, {enough}."
        problems.append(Finding(status, message, fix))
    return worst(problems, message)


def _make_room(case: PreflightContext, volume: Volume, available: float) -> str:
    """Suggests a budget only if a run could work within it."""
    budget = rounded(0.9 * available)
    if (ahead := foresee_rounds(case, volume, budget)) is None:
        return "Free some space, put run.dir on a larger disk, or lower evaluate.max_samples."
    outlook = Outlook(case)
    loads = outlook.loads(outlook.way, ahead)
    cost = f"about {counted(ahead.left, 'round')}" + (f", {show_loads(case, loads)}" if loads else "")
    return f"Set {show_budget(budget)} ({cost}), lower data.max_samples, or move run.dir."


def _other_bytes(case: PreflightContext, volume: Volume) -> dict[str, float]:
    """What the run writes besides shards, by what the message calls it."""
    settings, target, sizes = case.settings, case.target, dict[str, float]()
    table = 2 * target.vocab_size * target.hidden_size  # the embedding, or the head
    if case.will("train") and not volume.trained:
        kept = checkpoint_bytes(case.shape, settings.train, target.hidden_size)
        written = size_of(folder) if case.prepared and (folder := case.prepared.training_folder) else 0
        sizes["checkpoints"] = max(kept - written, 0)
    if case.will("export"):
        sizes["the draft"] = 2 * case.shape.parameters(target.hidden_size) + table
    if case.will("fetch"):
        places = (weights_folder(target), settings.run_dir)
        same_disk = len({existing_parent(place).stat().st_dev for place in places}) == 1
        sizes["the target's files"] = 2 * table + ((download_bytes(case) or 0) if same_disk else 0)
    return sizes


def _small_budget(case: PreflightContext, volume: Volume, budget: int) -> list[Finding]:
    if foresee_rounds(case, volume, budget):
        return []
    # It is certain only if a short sample does not fit either, with every answer empty.
    prompts, short = volume.evaluation, replace(volume.training, given=volume.training.given / 2)
    certain = not prompts.guessed and not foresee_rounds(case, replace(volume, training=short), budget, 0)
    kept = show_bytes(prompts.size(prompts.samples * prompts.copies))
    message = (
        f"{show_budget(budget)} {'leaves' if certain else 'may leave'} no room for "
        f"training samples beside the evaluation prompts, which take about {kept}."
    )
    fix = "Raise the budget, or lower evaluate.max_samples."
    return [Finding("fail" if certain else "warn", message, fix)]
