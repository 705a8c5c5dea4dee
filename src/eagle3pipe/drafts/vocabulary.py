# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.model import mapped_ids  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.model import vocabulary_maps  # noqa: F401  MOVED
