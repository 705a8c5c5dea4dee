from eagle3pipe.engine.tolerance import StateTolerance  # noqa: F401  MOVED
