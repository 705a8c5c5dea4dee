"""One training step at the real shape on random states, to meet a fault before extraction, not after.

`python -m eagle3pipe.training.probe TARGET_FOLDER SETTINGS_JSON`, where the second is the settings as
JSON, or a file that holds them. It needs none of the target's weights. It prints one JSON object;
or else the cause on standard error, and exits with 1.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from eagle3pipe.errors import StageFailure
from eagle3pipe.settings import Settings
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import stored_target
from eagle3pipe.training.learner import Batch, Learner
from eagle3pipe.training.model import Blueprint, TargetTensors, build_model, first_weights
from eagle3pipe.training.rank import explain
from eagle3pipe.training.ranks import peak_memory
from eagle3pipe.training.sizes import planned_shape


def probe(target: Target, settings: Settings, device: torch.device) -> dict[str, Any]:
    """The step is the worst case for memory: the longest row, every token of it supervised."""
    train, width = settings.train, target.hidden_size
    shape = planned_shape(settings.draft, train, target, settings.run_dir)
    blueprint = Blueprint(shape, [0, 1, 2], list(range(shape.vocab_size)))
    table = torch.randn(64, width).mul(width**-0.5).bfloat16()[torch.arange(target.vocab_size) % 64]
    tensors = TargetTensors(table, table, torch.ones(width))
    model = build_model(
        blueprint, target, tensors, first_weights(shape, tensors, train.seed), train.train_head
    )
    learner = Learner(model, train, device)
    tokens = max(min(train.batch_tokens, train.micro_batch_tokens), settings.data.max_length)
    batch = Batch(
        states=torch.randn(tokens, 3 * width, dtype=torch.bfloat16),
        last_states=torch.randn(tokens, width, dtype=torch.bfloat16),
        input_ids=torch.randint(target.vocab_size, (tokens,)),
        loss_mask=torch.ones(tokens, dtype=torch.bool),
        lengths=[tokens],
    )
    began = time.monotonic()
    result = learner.step([batch], train.peak_lr(width))
    if result.skipped:
        raise StageFailure(
            f"A step on random states gave loss {result.loss}, gradient norm {result.grad_norm}."
        )
    return {
        "device": device.type,
        "tokens": tokens,
        "loss": result.loss,
        "seconds": time.monotonic() - began,
        "memory_bytes": peak_memory(device),
    }


def main(target_folder: str, settings_json: str) -> int:
    text = settings_json if settings_json.lstrip().startswith("{") else Path(settings_json).read_text()
    content = json.loads(text)
    content.pop("format", None)
    settings = Settings(**content)
    on_gpu = settings.train.devices != [] and torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    try:
        print(json.dumps(probe(stored_target(Path(target_folder)), settings, device)))
    except Exception as error:
        print(explain(error), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
