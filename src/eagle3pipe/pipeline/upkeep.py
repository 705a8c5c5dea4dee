from eagle3pipe.manage.verify import verify_shards  # noqa: F401  MOVED
