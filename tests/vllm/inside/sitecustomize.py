"""Runs at the start of the tests' vLLM: it forks its processes instead of spawning them.

Spawning gives each its own OpenMP threads. With one thread, it only repeats the slow imports.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[2] / "startup/sitecustomize.py"))  # which this file hides

_FORK = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _FORK
# A CPU worker searches every imported module for kernels, and trips over this one of the parent's.
os.register_at_fork(after_in_child=lambda: sys.modules.pop("llvmlite.binding.ffi", None))
