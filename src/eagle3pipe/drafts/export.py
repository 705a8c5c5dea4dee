"""From a finished training to a folder that vLLM loads, read back before it counts."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.blueprint import DraftSpec, checkpoint_weights
from eagle3pipe.drafts.card import model_card, shape_facts, training_facts
from eagle3pipe.drafts.layer_ids import read_layer_ids
from eagle3pipe.drafts.stored import CONFIG_FILE, WEIGHTS_FILE, Draft
from eagle3pipe.drafts.tensor_names import EMBEDDING
from eagle3pipe.drafts.window import overreach
from eagle3pipe.store.checkpoints import best_weights, discard_best_weights, verified_checkpoint
from eagle3pipe.store.training import trained_length
from eagle3pipe.system.errors import StageFailure, UpstreamDamaged
from eagle3pipe.system.files import atomic
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors

log = logging.getLogger(__name__)


def export_draft(
    training: Path, target: Target, folder: Path, serve_command: Callable[[dict[str, Any]], str]
) -> None:
    """Write the best weights to `folder`. `serve_command` gives the command for the model card."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    checkpoint = verified_checkpoint(training)
    if checkpoint is None or not checkpoint.cursor.finished:
        raise UpstreamDamaged(
            "train",
            f"{training} has no whole checkpoint of a finished training.",
            "Repeat the command: it trains on from the last whole one.",
        )
    if (best := best_weights(training)) and not best.is_whole():
        log.warning("%s is damaged, so the last weights are exported instead of the best.", best.path)
        discard_best_weights(training)
    chosen = best_weights(training) or checkpoint
    log.info("Exporting the weights of step %d of %d.", chosen.cursor.step, checkpoint.cursor.step)
    blueprint, frozen = DraftSpec.load(chosen.path), TargetTensors.load(target)
    tensors = blueprint.as_served(checkpoint_weights(chosen.path), frozen)
    with atomic(folder) as temporary:
        temporary.mkdir()
        dtype_name = str(frozen.embedding.dtype).removeprefix("torch.")
        blueprint.kind.write_config(
            blueprint.shape, target, blueprint.layer_ids, dtype_name, temporary / CONFIG_FILE
        )
        try:
            save_file(tensors, temporary / WEIGHTS_FILE, {"format": "pt"})
        except SafetensorError as error:
            raise StageFailure(
                f"{folder} could not be written ({error}).", "Free some space there and repeat the command."
            ) from error
        facts = shape_facts(blueprint.shape, blueprint.layer_ids, target) | training_facts(training, target)
        command = serve_command(blueprint.kind.speculation(blueprint.shape, folder, target))
        warning = overreach(blueprint.shape, trained_length(training), target.max_positions)
        card = model_card(target, blueprint.kind.library, command, facts, warning)
        (temporary / "README.md").write_text(card, encoding="utf-8")
        check_export(temporary, target, blueprint)
        temporary.chmod(0o755)
        for path in temporary.iterdir():
            path.chmod(0o644)


def check_export(folder: Path, target: Target, blueprint: DraftSpec) -> None:
    """Reload an export, and look for faults that a server would load without complaint."""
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
        f"its sizes, RoPE, norms or window are not as trained ({altered})": not altered,
        "it has fewer positions than the target": draft.kind.max_positions(draft.config)
        >= target.max_positions,
        "it has weights that are not finite": all(tensor.isfinite().all() for tensor in tensors.values()),
    }
    if problems := [problem for problem, fine in holds.items() if not fine]:
        raise StageFailure(f"The exported draft failed its check: {'; '.join(problems)}. It was not kept.")


def _covers(written: Any, trained: Any) -> bool:
    """Whether a written value agrees. It may have more keys, as transformers adds to a scaled RoPE."""
    return bool(trained.items() <= written.items() if isinstance(trained, dict) else written == trained)
