# ruff: noqa: I001
from eagle3pipe.store.training import Counts  # noqa: F401  MOVED
from eagle3pipe.store.training import count_into  # noqa: F401  MOVED
from eagle3pipe.store.training import load_counts  # noqa: F401  MOVED
from eagle3pipe.store.training import save_counts  # noqa: F401  MOVED
