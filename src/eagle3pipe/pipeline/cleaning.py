from typing import Any

from eagle3pipe.pipeline import retention
from eagle3pipe.pipeline.run_folder import RunFolder


def superseded(record: Any) -> Any:
    return retention.superseded(RunFolder(record))
