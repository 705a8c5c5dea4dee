import pytest

from eagle3pipe.preflight.findings import CheckResult, require_passed
from eagle3pipe.system.errors import Refusal


def test_a_plan_is_worth_repeating_only_if_it_has_changed_much():
    def plan(message, status="pass"):
        return CheckResult("plan", status, message)

    first = plan("37,100 tokens in 2.5 h.")
    assert plan("36,900 tokens in 2.4 h.").is_about(first)
    others = plan("371,000 tokens in 2.5 h."), plan("37,100 tokens in 2.5 min."), plan(first.message, "warn")
    assert not any(other.is_about(first) for other in others)


def test_the_refusal_alone_tells_each_failed_check_and_its_fix():
    passed = [CheckResult("model", "pass", "Fine."), CheckResult("plan", "warn", "Long.", "Wait.")]
    require_passed(passed)
    failed = [
        CheckResult("disk", "fail", "Full.", "Free some."),
        CheckResult("gpus", "fail", "None.", "Add one."),
    ]
    with pytest.raises(Refusal) as refusal:
        require_passed(passed + failed)
    heading, *paragraphs = str(refusal.value).split("\n\n")
    assert heading == "Preflight failed: disk, gpus. Nothing was loaded."
    assert paragraphs[0] == "disk: Full.\nFix: Free some."
    assert paragraphs[1].startswith("gpus: None.\nFix: Add one. ") and "preflight.waive" in paragraphs[1]
