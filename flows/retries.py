from eagle3pipe.system.retry import Retries  # noqa: F401  MOVED
