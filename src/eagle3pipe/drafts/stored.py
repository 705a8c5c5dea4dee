# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.draft import CONFIG_FILE  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.draft import DRAFT_FILES  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.draft import Draft  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.draft import WEIGHTS_FILE  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.draft import speculation_of  # noqa: F401  MOVED
