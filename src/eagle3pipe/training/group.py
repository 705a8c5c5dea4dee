"""This process's place among the ranks, and how they agree."""

import os
import resource
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from eagle3pipe.system.errors import Refusal

T = TypeVar("T")

# Ranks wait this long for rank 0, which alone downloads a warm start and writes checkpoints.
_PATIENCE = timedelta(hours=1)
# Over NCCL they wait only for a step or for one file, so a longer silence is a hang.
_NCCL_PATIENCE = timedelta(minutes=15)


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    count: int = 1
    group: Any = None  # on the CPU, so that agreeing never waits for a GPU

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result: nodes may see a shared folder change late."""
        result = [work() if self.rank == 0 else None]
        if self.count > 1:
            dist.broadcast_object_list(result, 0, self.group)
        return cast(T, result[0])


def join_group(meeting_file: str | None) -> Group:
    """From torchrun's environment. Ranks of one node meet through a file, which opens no port."""
    local_rank, local_count = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if 0 < gpus < local_count:
        raise Refusal(
            f"train.nproc={local_count} needs as many GPUs, and training sees {gpus}.",
            "Lower train.nproc, or name more in train.devices.",
        )
    device = torch.device("cuda", local_rank) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if count == 1:
        return Group(device)
    dist.init_process_group(
        "nccl" if gpus else "gloo",
        f"file://{meeting_file}" if meeting_file else "env://",
        timeout=_NCCL_PATIENCE if gpus else _PATIENCE,
        world_size=count,
        rank=rank,
        device_id=device if gpus else None,
    )
    return Group(device, rank, count, dist.new_group(backend="gloo", timeout=_PATIENCE))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
