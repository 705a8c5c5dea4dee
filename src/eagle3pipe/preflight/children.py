# isort: skip_file
from eagle3pipe.preflight.probing import PROBES  # noqa: F401  MOVED
from eagle3pipe.preflight.probing import Reply  # noqa: F401  MOVED
