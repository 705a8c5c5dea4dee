# ruff: noqa: I001
from eagle3pipe.system.interrupts import Stopped  # noqa: F401  MOVED
from eagle3pipe.system.interrupts import stop_on_signals  # noqa: F401  MOVED
