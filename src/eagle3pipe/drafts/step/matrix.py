# ruff: noqa: I001
from eagle3pipe.drafts.ops.weights import Matrix  # noqa: F401  MOVED
from eagle3pipe.drafts.ops.weights import linear  # noqa: F401  MOVED
from eagle3pipe.drafts.ops.weights import normed_linear  # noqa: F401  MOVED
