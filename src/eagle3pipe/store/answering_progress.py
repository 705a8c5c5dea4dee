# ruff: noqa: I001
from eagle3pipe.store.answers import answering_progress  # noqa: F401  MOVED
from eagle3pipe.store.answers import noting_answers  # noqa: F401  MOVED
