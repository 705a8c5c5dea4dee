from eagle3pipe.engine.resident import use_own_server as taking_turns  # noqa: F401  MOVED
