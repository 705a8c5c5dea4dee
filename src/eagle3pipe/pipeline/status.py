from eagle3pipe.manage.status import run_status  # noqa: F401  MOVED
