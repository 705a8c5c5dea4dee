import pytest

from eagle3pipe.errors import Refusal
from eagle3pipe.pipeline.preflighting import require_passed
from eagle3pipe.preflight.check import Check


def test_the_refusal_alone_tells_each_failed_check_and_its_fix():
    passed = [Check("model", "pass", "Fine."), Check("plan", "warn", "Long.", "Wait.")]
    require_passed(passed)
    failed = [Check("disk", "fail", "Full.", "Free some."), Check("gpus", "fail", "None.", "Add one.")]
    with pytest.raises(Refusal) as refusal:
        require_passed(passed + failed)
    heading, *paragraphs = str(refusal.value).split("\n\n")
    assert heading == "Preflight failed: disk, gpus. Nothing was loaded."
    assert paragraphs[0] == "disk: Full.\nFix: Free some."
    assert paragraphs[1].startswith("gpus: None.\nFix: Add one. ") and "preflight.waive" in paragraphs[1]
