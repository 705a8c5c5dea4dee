"""From a finished training to a folder that vLLM and speculators load, read back before it counts."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.blueprint import Blueprint, checkpoint_weights
from eagle3pipe.drafts.stored import CONFIG_FILE, WEIGHTS_FILE, Draft, read_layer_ids
from eagle3pipe.drafts.tensor_names import EMBEDDING
from eagle3pipe.errors import Lacking, StageFailure
from eagle3pipe.files import atomic
from eagle3pipe.store.checkpoints import Cursor, verified_checkpoint
from eagle3pipe.store.job import load_job
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors


def export_draft(
    training: Path, target: Target, folder: Path, serve_command: Callable[[dict[str, Any]], str]
) -> None:
    """`serve_command` words the model card's command, from what the draft asks of the server."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    checkpoint = verified_checkpoint(training)
    if checkpoint is None or not checkpoint.cursor.finished:
        raise Lacking(
            "train",
            f"{training} has no whole checkpoint of a finished training.",
            "Repeat the command: it trains on from the last whole one.",
        )
    blueprint, frozen = Blueprint.load(checkpoint.path), TargetTensors.load(target)
    dtype = frozen.embedding.dtype  # in which vLLM will run the draft
    tensors = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in blueprint.tensors(checkpoint_weights(checkpoint.path), frozen).items()
    }
    with atomic(folder) as temporary:
        temporary.mkdir()
        dtype_name = str(dtype).removeprefix("torch.")
        blueprint.kind.write_config(
            blueprint.shape, target, blueprint.layer_ids, dtype_name, temporary / CONFIG_FILE
        )
        try:
            save_file(tensors, temporary / WEIGHTS_FILE, {"format": "pt"})
        except SafetensorError as error:
            raise StageFailure(
                f"{folder} could not be written ({error}).", "Free some space there and repeat the command."
            ) from error
        card = _model_card(
            training,
            target,
            blueprint,
            checkpoint.cursor,
            serve_command(blueprint.kind.speculation(folder, target)),
        )
        (temporary / "README.md").write_text(card, encoding="utf-8")
        check_export(temporary, target, blueprint)
        temporary.chmod(0o755)
        for path in temporary.iterdir():
            path.chmod(0o644)


def check_export(folder: Path, target: Target, blueprint: Blueprint) -> None:
    """Each of these faults gives a draft that loads without complaint and is never accepted."""
    import torch

    from eagle3pipe.drafts.vocabulary import mapped_ids

    draft = Draft.load(folder)
    tensors = draft.model.state_dict()
    written, trained = asdict(draft.kind.read_shape(draft.config, target)), asdict(blueprint.shape)
    altered = ", ".join(name for name in trained if not _covers(written[name], trained[name]))
    try:
        token_ids = mapped_ids(tensors, blueprint.shape.vocab_size, target.vocab_size)
    except ValueError:
        token_ids = []
    holds = {
        "its layer ids are not the shards'": read_layer_ids(draft.config, target) == blueprint.layer_ids,
        "its d2t is not the vocabulary that was trained": token_ids == blueprint.token_ids,
        "its embedding is not the target's": torch.equal(
            tensors[EMBEDDING], TargetTensors.load(target).embedding
        ),
        f"its sizes, RoPE or norms are not as trained ({altered})": not altered,
        "it has fewer positions than the target": draft.kind.max_positions(draft.config)
        >= target.max_positions,
        "it has weights that are not finite": all(tensor.isfinite().all() for tensor in tensors.values()),
    }
    if problems := [problem for problem, fine in holds.items() if not fine]:
        raise StageFailure(f"The exported draft failed its check: {'; '.join(problems)}. It was not kept.")


def _covers(written: Any, trained: Any) -> bool:
    """A library may spell out defaults, as transformers does for a scaled RoPE."""
    return bool(trained.items() <= written.items() if isinstance(trained, dict) else written == trained)


def _model_card(
    training: Path, target: Target, blueprint: Blueprint, cursor: Cursor, serve_command: str
) -> str:
    train, shape = load_job(training).train, blueprint.shape
    name = Path(target.path).name if target.local else target.path
    facts = {
        "target": f"`{name}`, revision `{target.revision}`",
        "layers": f"{blueprint.layer_ids}, where id i is the input of layer i, as vLLM counts",
        "shape": shape.describe(),
        "vocabulary": f"{shape.vocab_size:,} of the target's {target.vocab_size:,} tokens",
        "started from": f"`{train.init_from}`" if train.init_from else "scratch",
        "training": f"{cursor.step:,} steps over {cursor.tokens:,} tokens",
        "recipe": f"{train.optimizer} at {train.peak_lr(target.hidden_size):.3g}, "
        f"{train.loss} loss on {train.ttt_steps} positions, seed {train.seed}",
        "fingerprint": f"`{training.name}`",
        "made with": ", ".join(f"{package} {version(package)}" for package in ("speculators", "torch")),
    }
    validations = [
        record for record in read_metrics(training, sample_ids=False) if record["kind"] == "validation"
    ]
    if validations:
        facts["held-out loss"] = f"{validations[-1]['loss']:.3f}"
    base_model = "" if target.local else f"base_model: {target.path}\n"
    table = "".join(f"| {key} | {value} |\n" for key, value in facts.items())
    return (
        f"---\nlibrary_name: {blueprint.kind.library}\n"
        f"{base_model}tags: [eagle3, speculative-decoding]\n---\n\n"
        f"# EAGLE-3 draft for {name}\n\nTrained with eagle3pipe. Serve it with vLLM:\n\n"
        f"```sh\n{serve_command}\n```\n\n| | |\n| --- | --- |\n{table}"
    )
