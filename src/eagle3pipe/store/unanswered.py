# ruff: noqa: I001
from eagle3pipe.store.split import answer_files  # noqa: F401  MOVED
from eagle3pipe.store.split import lack_answers  # noqa: F401  MOVED
from eagle3pipe.store.split import unanswered  # noqa: F401  MOVED
from eagle3pipe.store.split import with_own_answers  # noqa: F401  MOVED
