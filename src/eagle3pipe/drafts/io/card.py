"""A draft's README.md. Its facts hold no local path and nothing of the data, so that it can be published."""

from datetime import date
from importlib.metadata import distributions
from pathlib import Path

from eagle3pipe.drafts.eagle3.shape import Shape
from eagle3pipe.store.checkpoints import best_weights, read_position
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.training import load_job
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target

Facts = dict[str, str]


def public_name(target: Target) -> str:
    return Path(target.path).name if target.local else target.path


def versions() -> str:
    """The installed versions. eagle3pipe's is left out if it runs from a checkout without being installed."""
    names = "eagle3pipe", "speculators", "torch"
    return ", ".join(f"{name} {found.version}" for name in names for found in distributions(name=name))


def shape_facts(shape: Shape, layer_ids: list[int], target: Target) -> Facts:
    return {
        "base model": f"`{public_name(target)}`, revision `{target.revision}`",
        "layers": f"{layer_ids}, where id i is the input of layer i, as vLLM counts",
        "shape": shape.describe(),
        "vocabulary": f"{shape.vocab_size:,} of the target's {target.vocab_size:,} tokens",
    }


def training_facts(training: Path, target: Target) -> Facts:
    """The model card's rows about a finished training."""
    job = load_job(training)
    steps = read_position(training).step
    best = best_weights(training)
    train = job.train
    chosen = best.cursor.step if best else steps
    metrics = read_metrics(training, sample_ids=False)
    tokens = max((line["tokens"] for line in metrics if line["kind"] == "train"), default=0)
    facts = {
        "date": date.fromtimestamp((training / "job.json").stat().st_mtime).isoformat(),
        "started from": "an earlier draft" if train.init_from else "scratch",
        "training": f"{counted(steps, 'step')} over {tokens:,} tokens; "
        f"these are the weights of step {chosen:,}",
        "recipe": f"{train.optimizer} at {train.peak_lr(target.hidden_size):.3g}, "
        f"{train.loss} loss on {counted(train.ttt_steps, 'position')}, seed {train.seed}",
        "made with": versions(),
    }
    for line in metrics:
        if (line["kind"], line["step"]) == ("validation", chosen):
            facts["held-out loss"] = f"{line['loss']:.3f}"
    return facts


def model_card(
    target: Target,
    library: str | None,
    serve_command: str,
    facts: Facts,
    warning: tuple[str, str] | None,
    scores: str = "",
    server: str = "vLLM",
) -> str:
    header = {"library_name": library, "base_model": None if target.local else target.path}
    keys = "".join(f"{key}: {value}\n" for key, value in header.items() if value)
    table = "".join(f"| {key} | {value} |\n" for key, value in facts.items())
    caution = f"**Warning.** {warning[0]}\n\n" if warning else ""
    return (
        f"---\n{keys}tags: [eagle3, speculative-decoding]\n---\n\n"
        f"# EAGLE-3 draft for {public_name(target)}\n\nThe command for {server}:\n\n"
        f"```sh\n{serve_command}\n```\n\n{caution}| | |\n| --- | --- |\n{table}{scores}"
    )
