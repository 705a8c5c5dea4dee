"""From a finished training to a folder that vLLM loads, read back before it counts."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.eagle3.draft import CONFIG_FILE, WEIGHTS_FILE, Draft, DraftSpec, checkpoint_weights
from eagle3pipe.drafts.eagle3.layer_ids import read_layer_ids
from eagle3pipe.drafts.eagle3.shape import EMBEDDING
from eagle3pipe.drafts.eagle3.window import length_warning
from eagle3pipe.drafts.io.card import model_card, shape_facts, training_facts
from eagle3pipe.drafts.io.given import SEEN_FILE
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

    checkpoint = _checkpoint_to_export(training)
    spec = DraftSpec.load(checkpoint)
    frozen = TargetTensors.load(target)
    tensors = spec.as_served(checkpoint_weights(checkpoint), frozen)
    with atomic(folder) as temporary:
        temporary.mkdir()
        spec.shape.write_config(target, spec.layer_ids, frozen.dtype_name, temporary / CONFIG_FILE)
        try:
            save_file(tensors, temporary / WEIGHTS_FILE, {"format": "pt"})
        except SafetensorError as error:
            raise StageFailure(
                f"{folder} could not be written ({error}).", "Free some space there and repeat the command."
            ) from error
        facts = shape_facts(spec.shape, spec.layer_ids, target) | training_facts(training, target)
        command = serve_command(spec.shape.speculation(folder, target))
        warning = length_warning(spec.shape, trained_length(training), target.max_positions)
        card = model_card(target, spec.shape.library, command, facts, warning)
        (temporary / "README.md").write_text(card, encoding="utf-8")
        if (training / SEEN_FILE).exists():
            shutil.copyfile(training / SEEN_FILE, temporary / SEEN_FILE)
        check_export(temporary, target, spec)
        temporary.chmod(0o755)
        for path in temporary.iterdir():
            path.chmod(0o644)


def _checkpoint_to_export(training: Path) -> Path:
    last = verified_checkpoint(training)
    if last is None or not last.cursor.finished:
        raise UpstreamDamaged(
            "train",
            f"{training} has no whole checkpoint of a finished training.",
            "Repeat the command: it trains on from the last whole one.",
        )
    best = best_weights(training)
    if best and not best.is_whole():
        log.warning("%s is damaged, so the last weights are exported instead of the best.", best.path)
        discard_best_weights(training)
        best = None
    chosen = best or last
    log.info("Exporting the weights of step %d of %d.", chosen.cursor.step, last.cursor.step)
    return chosen.path


def check_export(folder: Path, target: Target, spec: DraftSpec) -> None:
    """Reload an export, and look for faults that a server would load without complaint."""
    from eagle3pipe.drafts.eagle3.model import mapped_ids

    draft = Draft.load(folder)
    tensors = draft.model.state_dict()
    problems = []
    if read_layer_ids(draft.config, target) != spec.layer_ids:
        problems.append("its layer ids are not the shards'")
    try:
        token_ids = mapped_ids(tensors, spec.shape.vocab_size, target.vocab_size)
    except ValueError:
        token_ids = []
    if token_ids != spec.token_ids:
        problems.append("its d2t is not the vocabulary that was trained")
    if not tensors[EMBEDDING].equal(TargetTensors.load(target).embedding):
        problems.append("its embedding is not the target's")
    written = asdict(draft.model.shape.read_shape(draft.config, target))
    if altered := [name for name, value in asdict(spec.shape).items() if not _covers(written[name], value)]:
        problems.append(f"its sizes, RoPE, norms or window are not as trained ({', '.join(altered)})")
    if draft.model.shape.max_positions(draft.config) < target.max_positions:
        problems.append("it has fewer positions than the target")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        problems.append("it has weights that are not finite")
    if problems:
        raise StageFailure(f"The exported draft failed its check: {'; '.join(problems)}. It was not kept.")


def _covers(written: Any, trained: Any) -> bool:
    """Whether a written value agrees. It may have more keys, as transformers adds to a scaled RoPE."""
    return bool(trained.items() <= written.items() if isinstance(trained, dict) else written == trained)
