from eagle3pipe.preflight.checks.drafts import check_window  # noqa: F401  MOVED
