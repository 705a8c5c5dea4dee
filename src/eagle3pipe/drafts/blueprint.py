# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.draft import DraftSpec  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.draft import FROZEN_HEAD_FILE  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.draft import checkpoint_weights  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.draft import first_weights  # noqa: F401  MOVED
