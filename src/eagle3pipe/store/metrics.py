# ruff: noqa: I001
from eagle3pipe.store.training import append_metrics  # noqa: F401  MOVED
from eagle3pipe.store.training import latest_rate  # noqa: F401  MOVED
from eagle3pipe.store.training import latest_step  # noqa: F401  MOVED
from eagle3pipe.store.training import mark_start  # noqa: F401  MOVED
from eagle3pipe.store.training import metrics_path  # noqa: F401  MOVED
from eagle3pipe.store.training import parse_line  # noqa: F401  MOVED
from eagle3pipe.store.training import read_metrics  # noqa: F401  MOVED
