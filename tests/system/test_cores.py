import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from eagle3pipe.system import cores
from eagle3pipe.system.children import Child, Mark


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "77"}, "77"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")],
)
def test_openmp_spins_briefly_in_a_child_unless_the_user_has_chosen(given, spins):
    import torch

    load = f"import ctypes, eagle3pipe; ctypes.CDLL({torch.__path__[0] + '/lib/libgomp.so.1'!r})"
    env = os.environ | {"GOMP_SPINCOUNT": "3k", "OMP_DISPLAY_ENV": "VERBOSE"} | given  # as a parent of ours
    child = Child([sys.executable, "-c", load], Mark("test"), env, None, "dies", stderr=subprocess.PIPE)
    assert f"GOMP_SPINCOUNT = '{spins}'" in child.communicate()[1].decode()


def test_only_a_child_whose_threads_are_left_to_us_spins_longer():
    assert cores.spin_on_free_cores({"GOMP_SPINCOUNT": "3k"}) == {"GOMP_SPINCOUNT": "30k"}
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OMP_NUM_THREADS"):
        assert cores.spin_on_free_cores({name: "2"}) == {}


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "1600000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_a_containers_quota_limits_the_cores(files, usable, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.usable_cores(tmp_path) == usable


def test_threads_follow_the_cores_that_others_leave_free(monkeypatch):
    clock = SimpleNamespace(now=0, own=0, monotonic=lambda: clock.now, process_time=lambda: clock.own)
    times = [SimpleNamespace(user=0, nice=0, system=0, steal=0) for _ in range(5)]
    monkeypatch.setattr(cores, "time", clock)
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3})
    monkeypatch.setattr("psutil.cpu_times", lambda percpu: times)
    free = cores.FreeCores(most=8)

    def after_a_second(own, others):
        clock.now, clock.own = clock.now + 1, clock.own + own
        for each in times:  # the fifth core is not ours
            each.user += (own + others) / 4
        return free.count()

    loads = [(4, 0), (3.8, 0.2), (3, 1), (0.2, 3.8), (1, 0)]
    assert [after_a_second(*each) for each in loads] == [4, 4, 3, 1, 4]
