import os
import subprocess
import sys

import pytest

from eagle3pipe.system import cores
from eagle3pipe.system.processes import Child, Mark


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
