from eagle3pipe.drafts.eagle3.draft import checkpoint_bytes  # noqa: F401  MOVED
