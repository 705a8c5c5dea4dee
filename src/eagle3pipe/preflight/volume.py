from eagle3pipe.plan.estimate import forecast_rounds as foresee_rounds  # noqa: F401  MOVED
from eagle3pipe.preflight.checks.plan import workload_of as measure_volume  # noqa: F401  MOVED
