# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.shape import Shape  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.shape import Sizes  # noqa: F401  MOVED
