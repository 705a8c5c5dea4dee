# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.kinds import kind_reading  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.kinds import shape_of  # noqa: F401  MOVED
