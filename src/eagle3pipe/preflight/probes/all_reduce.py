"""One rank of timed all-reduces, whose every value is checked. SIGALRM ends it if the exchange hangs.

Usage: RANK=R all_reduce.py nccl|gloo WORLD_SIZE MEETING_FILE SECONDS
"""

import json
import os
import signal
import sys
import time

# NCCL has a protocol for each. About what one token of Kimi sends, a batch of 128, and a gradient.
FLOATS = {"token": 2**12, "batch": 2**19, "gradient": 2**24}
REPEATS = {"token": 50, "batch": 20, "gradient": 4}


def main() -> None:
    import torch
    import torch.distributed as dist

    backend = sys.argv[1]
    world, rank = int(sys.argv[2]), int(os.environ["RANK"])
    device = torch.device(f"cuda:{rank % torch.cuda.device_count()}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    store = dist.FileStore(sys.argv[3], world)
    store.set(str(rank), "here")
    store.wait([str(other) for other in range(world)])  # a slow import is not a hang
    signal.alarm(int(sys.argv[4]))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)

    def seconds_for(floats: int, turn: int) -> float:
        # Whole numbers sum exactly. They differ by place and turn, so a stale or misplaced block shows.
        pattern = torch.arange(floats, dtype=torch.float32, device=device) % 1021 + turn + 1
        values = pattern * (rank + 1)
        expected = pattern * (world * (world + 1) // 2)
        float(expected[-1])  # waits for the device
        started = time.perf_counter()
        dist.all_reduce(values)
        float(values[-1])
        seconds = time.perf_counter() - started
        if not bool((values == expected).all()):
            raise RuntimeError(f"the sum of {4 * floats:,} bytes came back wrong")
        return seconds

    answer = {}
    for name, floats in FLOATS.items():
        size = floats if backend == "nccl" else floats // 64
        seconds = min(seconds_for(size, turn) for turn in range(REPEATS[name]))
        answer[name] = {"bytes": 4 * size, "seconds": seconds}
    print(json.dumps(answer), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
