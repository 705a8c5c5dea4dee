from eagle3pipe.extraction.extractor import Extractor as Feed  # noqa: F401  MOVED
