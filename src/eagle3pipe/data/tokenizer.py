from eagle3pipe.data.chat.encoding import forgo_torch  # noqa: F401  MOVED
