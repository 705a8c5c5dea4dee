"""Runs at the start of the tests' vLLM: it forks its processes instead of spawning them.

Spawning gives each its own OpenMP threads. With one thread, it only repeats the slow imports.
"""

import multiprocessing
import os
import sys

_FORK = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _FORK
# A CPU worker searches every imported module for kernels, and trips over this one of the parent's.
os.register_at_fork(after_in_child=lambda: sys.modules.pop("llvmlite.binding.ffi", None))
