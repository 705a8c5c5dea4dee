"""In place of torch on several GPUs, which no test machine has: as much of it as the all-reduce probe uses.

Ranks really sum each other's arrays, through files. The file `links` beside this one says what goes wrong
with peer-to-peer `on` and `off`, and `trials` lists every rank's pid and way.
"""

import json
import os
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HERE = Path(__file__).parent
WAY = "off" if os.environ.get("NCCL_P2P_DISABLE") == "1" else "on"
_turns, _group = count(), SimpleNamespace(last=None)

float32, device = np.float32, str
cuda = SimpleNamespace(device_count=lambda: 8, set_device=lambda _: None)


def arange(size, dtype, device):
    return np.arange(min(size, 4096), dtype=dtype)


def _init_process_group(backend, store, rank, world_size):
    assert backend == "nccl"
    _group.rank, _group.ranks, _group.folder = rank, world_size, store.folder
    with (HERE / "trials").open("a") as trials:
        trials.write(f"{os.getpid()} {WAY} {store.folder}\n")


def _all_reduce(values):
    fault, turn = json.loads((HERE / "links").read_text()).get(WAY), next(_turns)
    if fault == "hangs":
        time.sleep(600)
    paths = [_group.folder / f"{turn}-{rank}.npy" for rank in range(_group.ranks)]
    np.save(mine := _group.folder / f"next-{_group.rank}.npy", values)
    mine.rename(paths[_group.rank])
    while not all(path.exists() for path in paths):
        time.sleep(0.0002)
    values[:] = sum(map(np.load, paths))
    if fault == "stale" and turn:  # a block of the sum before, as when a write never arrives
        values[100:200] = _group.last[100:200]
    _group.last = values.copy()


sys.modules["torch.distributed"] = distributed = SimpleNamespace(
    FileStore=lambda path, _: SimpleNamespace(folder=Path(path).parent, set=lambda *_: 0, wait=lambda _: 0),
    init_process_group=_init_process_group,
    all_reduce=_all_reduce,
    destroy_process_group=lambda: None,
)
