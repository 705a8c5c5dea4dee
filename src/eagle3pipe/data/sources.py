# ruff: noqa: I001
from eagle3pipe.data.readers.sources import estimate_rows  # noqa: F401  MOVED
from eagle3pipe.data.readers.sources import interleave  # noqa: F401  MOVED
from eagle3pipe.data.readers.sources import read_source  # noqa: F401  MOVED
