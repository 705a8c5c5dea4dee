from eagle3pipe.pipeline.preflight_context import context_of as case_of  # noqa: F401  MOVED
from eagle3pipe.pipeline.preflight_context import repair_for_the_plan as mend_for_the_plan  # noqa: F401  MOVED
from eagle3pipe.preflight.findings import require_passed  # noqa: F401  MOVED
