# ruff: noqa: I001
from eagle3pipe.extraction.packer import Work  # noqa: F401  MOVED
from eagle3pipe.extraction.packer import disk_bytes  # noqa: F401  MOVED
from eagle3pipe.extraction.packer import room_for  # noqa: F401  MOVED
