from eagle3pipe.preflight.context import PreflightContext  # noqa: F401  MOVED
