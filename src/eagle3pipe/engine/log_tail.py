from eagle3pipe.engine.server_log import why_it_died  # noqa: F401  MOVED
