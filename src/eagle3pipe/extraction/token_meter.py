from eagle3pipe.extraction.request_loop import TokenMeter  # noqa: F401  MOVED
