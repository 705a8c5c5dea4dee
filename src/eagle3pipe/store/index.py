from eagle3pipe.store.ledger import Index  # noqa: F401  MOVED
