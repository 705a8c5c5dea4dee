# ruff: noqa: I001
from eagle3pipe.engine.launch import launch_for  # noqa: F401  MOVED
from eagle3pipe.engine.launch import replica_command  # noqa: F401  MOVED
