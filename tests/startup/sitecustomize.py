"""Runs at the start of the interpreters that the tests start, which are many and short-lived.

Each would spend much of its life searching torch's and Prefect's modules for garbage: as it imports them,
and again as it exits.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
