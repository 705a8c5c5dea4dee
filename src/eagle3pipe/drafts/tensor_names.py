# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.shape import CHOSEN  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.shape import EMBEDDING  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.shape import FINAL_NORM  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.shape import HEAD  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.shape import OFFSETS  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.shape import our_name  # noqa: F401  MOVED
