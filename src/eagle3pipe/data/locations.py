from eagle3pipe.data.readers.locations import locate  # noqa: F401  MOVED
