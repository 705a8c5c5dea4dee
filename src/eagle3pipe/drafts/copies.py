# ruff: noqa: I001
from eagle3pipe.drafts.io.copies import Contents  # noqa: F401  MOVED
from eagle3pipe.drafts.io.copies import config_bytes  # noqa: F401  MOVED
from eagle3pipe.drafts.io.copies import for_vllm  # noqa: F401  MOVED
from eagle3pipe.drafts.io.copies import write_copy  # noqa: F401  MOVED
from eagle3pipe.drafts.io.copies import write_links  # noqa: F401  MOVED
