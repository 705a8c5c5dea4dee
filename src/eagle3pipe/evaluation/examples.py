# ruff: noqa: I001
from eagle3pipe.evaluation.figures import EXAMPLES  # noqa: F401  MOVED
from eagle3pipe.evaluation.figures import example_of  # noqa: F401  MOVED
from eagle3pipe.evaluation.figures import readable_example  # noqa: F401  MOVED
