# ruff: noqa: I001
from eagle3pipe.drafts.io.export import check_export  # noqa: F401  MOVED
from eagle3pipe.drafts.io.export import export_draft  # noqa: F401  MOVED
