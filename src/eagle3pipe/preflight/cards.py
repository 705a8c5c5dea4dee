from eagle3pipe.preflight.hardware import read_machine  # noqa: F401  MOVED
