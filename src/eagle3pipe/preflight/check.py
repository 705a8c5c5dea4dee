# isort: skip_file
from eagle3pipe.preflight.findings import Check  # noqa: F401  MOVED
from eagle3pipe.preflight.findings import by_importance  # noqa: F401  MOVED
from eagle3pipe.preflight.findings import worth_reading  # noqa: F401  MOVED
