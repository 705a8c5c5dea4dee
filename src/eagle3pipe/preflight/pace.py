from eagle3pipe.preflight.checks.plan import answers_first  # noqa: F401  MOVED
