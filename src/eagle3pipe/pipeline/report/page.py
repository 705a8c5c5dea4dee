from eagle3pipe.report.page import write_report  # noqa: F401  MOVED
