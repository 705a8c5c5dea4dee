# ruff: noqa: I001
from eagle3pipe.store.training import Ending  # noqa: F401  MOVED
from eagle3pipe.store.training import Job  # noqa: F401  MOVED
from eagle3pipe.store.training import load_job  # noqa: F401  MOVED
from eagle3pipe.store.training import save_job  # noqa: F401  MOVED
