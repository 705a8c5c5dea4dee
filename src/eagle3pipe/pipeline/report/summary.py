from eagle3pipe.report.summary import describe_extraction  # noqa: F401  MOVED
