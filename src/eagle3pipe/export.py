"""From a finished training to a folder that vLLM and speculators load, read back before it counts."""

from __future__ import annotations

import json
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from eagle3pipe.errors import StageFailure
from eagle3pipe.files import atomic
from eagle3pipe.target.facts import Target
from eagle3pipe.training.checkpoints import Cursor, verified_checkpoint
from eagle3pipe.training.job import load_job, read_metrics

if TYPE_CHECKING:
    from eagle3pipe.training.model import Blueprint


def export_draft(training: Path, target: Target, folder: Path, serve_command: str) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from eagle3pipe.training.model import (
        EMBEDDING,
        HEAD,
        Blueprint,
        TargetTensors,
        checkpoint_weights,
        config_of,
    )
    from eagle3pipe.training.vocabulary import vocabulary_maps

    checkpoint = verified_checkpoint(training)
    if checkpoint is None or not checkpoint.cursor.finished:
        raise StageFailure(
            f"{training} has no whole checkpoint of a finished training. "
            "Repeat the command: it trains on from the last whole one."
        )
    blueprint, frozen = Blueprint.load(checkpoint.path), TargetTensors.load(target)
    dtype = frozen.embedding.dtype  # in which vLLM will run the draft
    weights = {HEAD: frozen.head_rows(blueprint.token_ids)} | checkpoint_weights(checkpoint.path)
    tensors = {name: tensor.to(dtype) for name, tensor in weights.items()} | {EMBEDDING: frozen.embedding}
    tensors |= vocabulary_maps(blueprint.token_ids, target.vocab_size)
    config = config_of(blueprint.shape, target, blueprint.layer_ids)
    config.dtype = config.transformer_layer_config.dtype = dtype
    with atomic(folder) as temporary:
        temporary.mkdir()
        config.to_json_file(temporary / "config.json")  # `save_pretrained` would add Python code to trust
        try:
            save_file(tensors, temporary / "model.safetensors", {"format": "pt"})
        except SafetensorError as error:
            raise StageFailure(
                f"{folder} could not be written ({error}). Free some space there and repeat the command."
            ) from error
        card = _model_card(training, target, blueprint, checkpoint.cursor, serve_command)
        (temporary / "README.md").write_text(card, encoding="utf-8")
        check_export(temporary, target, blueprint)
        temporary.chmod(0o755)
        for path in temporary.iterdir():
            path.chmod(0o644)


def check_export(folder: Path, target: Target, blueprint: Blueprint) -> None:
    """Each of these faults gives a draft that loads without complaint and is never accepted."""
    import torch

    from eagle3pipe.training.model import EMBEDDING, TargetTensors, load_draft
    from eagle3pipe.training.vocabulary import mapped_ids

    model = load_draft(folder)
    tensors, config = model.state_dict(), json.loads((folder / "config.json").read_text())
    layer = config["transformer_layer_config"]
    try:
        token_ids = mapped_ids(tensors, blueprint.shape.vocab_size, target.vocab_size)
    except ValueError:
        token_ids = []
    holds = {
        "its layer ids are not the shards'": config["eagle_aux_hidden_state_layer_ids"]
        == blueprint.layer_ids,
        "its d2t is not the vocabulary that was trained": token_ids == blueprint.token_ids,
        "its embedding is not the target's": torch.equal(
            tensors[EMBEDDING], TargetTensors.load(target).embedding
        ),
        "its RoPE is not as trained": blueprint.shape.rope.items() <= layer["rope_parameters"].items(),
        "it has fewer positions than the target": layer["max_position_embeddings"] >= target.max_positions,
        "it has weights that are not finite": all(tensor.isfinite().all() for tensor in tensors.values()),
    }
    if problems := [problem for problem, fine in holds.items() if not fine]:
        raise StageFailure(f"The exported draft failed its check: {'; '.join(problems)}. It was not kept.")


def _model_card(
    training: Path, target: Target, blueprint: Blueprint, cursor: Cursor, serve_command: str
) -> str:
    train, shape = load_job(training).train, blueprint.shape
    name = Path(target.path).name if target.local else target.path
    facts = {
        "target": f"`{name}`, revision `{target.revision}`",
        "layers": f"{blueprint.layer_ids}, where id i is the input of layer i, as vLLM counts",
        "shape": f"one Llama layer, {shape.heads} heads ({shape.kv_heads} for keys and values) "
        f"of {shape.head_dim}, MLP of {shape.mlp_size:,}",
        "vocabulary": f"{shape.vocab_size:,} of the target's {target.vocab_size:,} tokens",
        "started from": f"`{train.init_from}`" if train.init_from else "scratch",
        "training": f"{cursor.step:,} steps over {cursor.tokens:,} tokens",
        "recipe": f"{train.optimizer} at {train.peak_lr(target.hidden_size):.3g}, "
        f"{train.loss} loss on {train.ttt_steps} positions, seed {train.seed}",
        "fingerprint": f"`{training.name}`",
        "made with": ", ".join(f"{package} {version(package)}" for package in ("speculators", "torch")),
    }
    validations = [record for record in read_metrics(training) if record["kind"] == "validation"]
    if validations:
        facts["held-out loss"] = f"{validations[-1]['loss']:.3f}"
    base_model = "" if target.local else f"base_model: {target.path}\n"
    table = "".join(f"| {key} | {value} |\n" for key, value in facts.items())
    return (
        f"---\nlibrary_name: speculators\n{base_model}tags: [eagle3, speculative-decoding]\n---\n\n"
        f"# EAGLE-3 draft for {name}\n\nTrained with eagle3pipe. Serve it with vLLM:\n\n"
        f"```sh\n{serve_command}\n```\n\n| | |\n| --- | --- |\n{table}"
    )
