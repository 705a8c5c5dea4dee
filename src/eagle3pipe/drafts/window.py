# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.window import length_warning as overreach  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.window import share_beyond  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.window import window_for  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.window import with_window  # noqa: F401  MOVED
