from eagle3pipe.data.readers.locations import latest_commit  # noqa: F401  MOVED
