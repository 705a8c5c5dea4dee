# ruff: noqa: I001
from eagle3pipe.drafts.io.sglang import SGLANG_VERSION  # noqa: F401  MOVED
from eagle3pipe.drafts.io.sglang import for_sglang  # noqa: F401  MOVED
