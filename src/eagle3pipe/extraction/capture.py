from eagle3pipe.extraction.extractor import generate  # noqa: F401  MOVED
from eagle3pipe.extraction.packer import as_sequence  # noqa: F401  MOVED
