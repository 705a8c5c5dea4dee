# ruff: noqa: I001
from eagle3pipe.store.answers import TurnJournal  # noqa: F401  MOVED
from eagle3pipe.store.answers import WrittenTurn  # noqa: F401  MOVED
from eagle3pipe.store.answers import turns_path  # noqa: F401  MOVED
