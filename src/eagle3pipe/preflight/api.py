from eagle3pipe.apicheck.mismatches import check_api  # noqa: F401  MOVED
