"""Computing on a CPU whose cores other processes use too.

torch's threads wait for each other after every operation, and by default they spin for milliseconds while
they wait. If one of them has lost its core, the others spin through their own time, and two threads are many
times slower than one. `scripts/benchmarks/busy.py` measures that.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# Spins before a waiting thread sleeps; OpenMP's default is 300k. Fewer cost more wake-ups on an idle machine.
_SHORT_SPIN = ("GOMP_SPINCOUNT", "3k")


def spin_briefly() -> None:
    """Shorten the spin, unless the user has chosen one. Call this before torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault(*_SHORT_SPIN)


def without_our_spin(env: Mapping[str, str]) -> dict[str, str]:
    """Return a child's environment. One of ours decides anew by it, and vLLM keeps its own defaults."""
    return {name: value for name, value in env.items() if (name, value) != _SHORT_SPIN}


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how many cores this process may use, within a container's quota as from `docker run --cpus`."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        with suppress(OSError, ValueError):  # without a quota, v2 says `max` and v1 says -1
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                return min(math.ceil(quota / period), cores)
    return cores
