from eagle3pipe.pipeline.named_drafts import with_drafts  # noqa: F401  MOVED
