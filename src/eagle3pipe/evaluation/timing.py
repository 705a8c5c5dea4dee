# ruff: noqa: I001
from eagle3pipe.evaluation.served import Trial  # noqa: F401  MOVED
from eagle3pipe.evaluation.served import rate_of_a_stream  # noqa: F401  MOVED
from eagle3pipe.evaluation.served import run_trial  # noqa: F401  MOVED
