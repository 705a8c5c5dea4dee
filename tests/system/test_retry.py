from eagle3pipe.system.errors import Damaged, Refusal, StageFailure
from eagle3pipe.system.retry import Retries


def test_work_that_is_lost_and_done_again_earns_no_retry():
    retries = Retries(2, first_delay=10)

    def after(*saved, error=None):
        retries.note(saved)
        return retries.grant(error or StageFailure("")) and retries.delay

    assert [after(5, 1), after(5, 1), after(5, 2), after(4, 9), after(5, 2)] == [10, 20, 10, 20, False]
    assert [after(6, 0, error=Refusal("")), after(6, 0, error=Damaged(""))] == [False, 10]


def test_the_delay_stops_doubling_at_ten_minutes():
    retries = Retries(2000, first_delay=10)
    delays = [retries.delay for _ in range(2000) if retries.grant(StageFailure(""))]
    assert delays[:7] == [10, 20, 40, 80, 160, 320, 600] and delays[-1] == 600
