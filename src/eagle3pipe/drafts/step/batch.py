# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.batch import Batch  # noqa: F401  MOVED
from eagle3pipe.drafts.ops.plain import Rows  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.batch import Upload  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.batch import find_rows  # noqa: F401  MOVED
