"""What a training will take of the disk, known before it starts."""

import math
from pathlib import Path

from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.target.facts import Target
from eagle3pipe.training.shape import Shape, shape_of, tensor_shapes
from eagle3pipe.training.warm_start import find_warm_start


def planned_shape(draft: DraftSettings, train: TrainSettings, target: Target, run_dir: Path | None) -> Shape:
    """The shape that will be trained. Without `run_dir`, a warm start's own shape is not looked up."""
    if train.init_from is not None and run_dir is not None:
        return find_warm_start(train.init_from, run_dir).shape(target)
    return shape_of(draft, target)


def checkpoint_bytes(
    draft: DraftSettings, train: TrainSettings, target: Target, run_dir: Path | None = None
) -> int:
    """Of all the checkpoints that are kept, and of the one being written."""
    floats = 0
    for name, size in tensor_shapes(planned_shape(draft, train, target, run_dir), target.hidden_size).items():
        head = name == "lm_head.weight"
        if head and not train.train_head:
            copies = int(train.init_from is not None)
        else:  # the weights, then Muon's one moment or AdamW's two
            copies = 2 if train.optimizer == "muon" and len(size) == 2 and not head else 3
        floats += copies * math.prod(size)
    return 4 * floats * (train.keep_checkpoints + 1)
