# ruff: noqa: I001
from eagle3pipe.store.training import length_of  # noqa: F401  MOVED
from eagle3pipe.store.training import save_trained_length  # noqa: F401  MOVED
from eagle3pipe.store.training import trained_length  # noqa: F401  MOVED
