# ruff: noqa: I001
from eagle3pipe.system.processes import LOOPBACK  # noqa: F401  MOVED
from eagle3pipe.system.processes import Child  # noqa: F401  MOVED
from eagle3pipe.system.processes import Mark  # noqa: F401  MOVED
from eagle3pipe.system.processes import on_devices  # noqa: F401  MOVED
from eagle3pipe.system.processes import released  # noqa: F401  MOVED
