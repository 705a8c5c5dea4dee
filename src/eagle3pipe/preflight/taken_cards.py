from eagle3pipe.preflight.checks.gpus import PUT_OFF  # noqa: F401  MOVED
from eagle3pipe.preflight.checks.gpus import require_free_gpus as require_free_cards  # noqa: F401  MOVED
from eagle3pipe.preflight.checks.gpus import waits_for_gpus as waits_for_cards  # noqa: F401  MOVED
