# ruff: noqa: I001
from eagle3pipe.data.prepare import Preview  # noqa: F401  MOVED
from eagle3pipe.data.prepare import preview  # noqa: F401  MOVED
