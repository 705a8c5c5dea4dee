"""What a training will take of the disk, known before it starts."""

import math

from eagle3pipe.drafts.shape import Shape
from eagle3pipe.drafts.tensor_names import HEAD
from eagle3pipe.settings.train import TrainSettings


def checkpoint_bytes(shape: Shape, train: TrainSettings, width: int) -> int:
    """Of all the checkpoints that are kept, of the one being written, and of the best weights."""
    floats = weights = 0
    for name, size in shape.tensors(width).items():
        head = name == HEAD
        if head and not train.train_head:
            copies = int(train.init_from is not None)
        else:  # the weights, then Muon's one moment or AdamW's two
            copies = 2 if train.optimizer == "muon" and len(size) == 2 and not head else 3
        floats += copies * math.prod(size)
        weights += min(copies, 1) * math.prod(size)
    return 4 * (floats * (train.keep_checkpoints + 1) + weights)
