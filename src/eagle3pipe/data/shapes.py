from eagle3pipe.data.parsing.shapes import Content  # noqa: F401  MOVED
from eagle3pipe.data.parsing.shapes import ParseOptions as Reading  # noqa: F401  MOVED
from eagle3pipe.data.parsing.shapes import parse_row as read_row  # noqa: F401  MOVED
