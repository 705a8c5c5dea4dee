from eagle3pipe.preflight.checks.plan import check_plan  # noqa: F401  MOVED
