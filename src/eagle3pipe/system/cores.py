"""Computing on a CPU whose cores other processes use too.

torch's threads wait for each other after every operation, and by default they spin for milliseconds while
they wait. If one of them has lost its core, the others spin through their own time, and two threads are many
times slower than one. `scripts/benchmarks/busy.py` measures that.
"""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# Spins before a waiting thread sleeps; OpenMP's default is 300k. Fewer cost more wake-ups on an idle machine.
_SHORT_SPIN, _LONGER_SPIN = ("GOMP_SPINCOUNT", "3k"), ("GOMP_SPINCOUNT", "30k")
_LOOK_SECONDS = 0.5
_NEARLY_FREE = 0.3  # a core that others use for up to this share of the time is still worth a thread


def spin_briefly() -> None:
    """Must come before torch is imported. The user's own choice stands."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault(*_SHORT_SPIN)


def without_our_spin(env: Mapping[str, str]) -> dict[str, str]:
    """For a child. One of ours decides anew, with what the settings give it; vLLM keeps its own defaults."""
    return {name: value for name, value in env.items() if (name, value) != _SHORT_SPIN}


def threads_are_given(env: Mapping[str, str]) -> bool:
    return "OMP_NUM_THREADS" in env or "MKL_NUM_THREADS" in env


def spin_on_free_cores(env: Mapping[str, str]) -> dict[str, str]:
    """What to add to `env` for a child that keeps to `FreeCores`. Its threads seldom lose their core."""
    chosen = without_our_spin(env).keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    return {} if chosen or threads_are_given(env) else dict([_LONGER_SPIN])


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Those that this process may run on, or fewer under a container's quota, as from `docker run --cpus`."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        with suppress(OSError, ValueError):  # without a quota, v2 says `max` and v1 says -1
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                return min(math.ceil(quota / period), cores)
    return cores


class FreeCores:
    """How many threads are worth running: one for each core that other processes have lately left alone.

    The number of threads changes how sums are rounded, so this is not for work that must repeat exactly.
    """

    def __init__(self, most: int) -> None:
        self._most = self._count = min(most, usable_cores())
        self._cores = os.sched_getaffinity(0)
        self._looked, self._taken = time.monotonic(), self._taken_by_others()

    def count(self) -> int:
        if (seconds := time.monotonic() - self._looked) >= _LOOK_SECONDS:
            taken = self._taken_by_others()
            free = len(self._cores) - (taken - self._taken) / seconds
            self._count = max(min(int(free + _NEARLY_FREE), self._most), 1)
            self._looked, self._taken = self._looked + seconds, taken
        return self._count

    def _taken_by_others(self) -> float:
        """Seconds on our cores, since some fixed time."""
        import psutil  # every command imports this module, and few need more than `spin_briefly`

        times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        return sum(each.user + each.nice + each.system + each.steal for each in times) - time.process_time()
