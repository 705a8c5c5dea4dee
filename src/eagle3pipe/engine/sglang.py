from eagle3pipe.engine.serve_commands import sglang_command  # noqa: F401  MOVED
