from eagle3pipe.manage.import_states import import_hidden_states  # noqa: F401  MOVED
