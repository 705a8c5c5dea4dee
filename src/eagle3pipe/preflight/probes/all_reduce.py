"""One rank of a timed all-reduce. SIGALRM ends it if the exchange hangs.

Usage: RANK=R all_reduce.py nccl|gloo WORLD_SIZE MEETING_FILE SECONDS
"""

import json
import os
import signal
import sys
import time

REPEATS = 5


def main() -> None:
    import torch
    import torch.distributed as dist

    backend, world, rank = sys.argv[1], int(sys.argv[2]), int(os.environ["RANK"])
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    values = torch.empty(2**24 if backend == "nccl" else 2**18, device=device)
    store = dist.FileStore(sys.argv[3], world)
    store.set(str(rank), "here")
    store.wait([str(other) for other in range(world)])  # a slow import is not a hang
    signal.alarm(int(sys.argv[4]))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    seconds = []
    for _ in range(REPEATS):
        values.fill_(rank + 1)
        started = time.perf_counter()
        dist.all_reduce(values)
        if not bool((values == world * (world + 1) // 2).all()):
            raise RuntimeError("the sum came back wrong")
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"bytes": values.nbytes, "seconds": min(seconds)}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
