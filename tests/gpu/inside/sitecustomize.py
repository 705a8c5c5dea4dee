"""Runs at the start of a training rank where there is only one card: all ranks then use that one.

NCCL allows this only for ranks on different hosts, so each is given a host id of its own.
"""

import os

if (rank := os.environ.get("RANK")) is not None:
    os.environ.update(
        NCCL_HOSTID=f"host-of-{rank}", NCCL_IB_DISABLE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"
    )
