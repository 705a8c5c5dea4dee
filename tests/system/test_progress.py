import pytest

from eagle3pipe.extraction.request_loop import TokenMeter
from eagle3pipe.system.progress import Progress


def after(seconds, done, total, **more):
    return Progress("work", total, "samples", done, started=1, ended=1 + seconds, **more)


@pytest.mark.parametrize(
    ("work", "left"),
    [
        (after(60, 100, 1000), 540),
        (after(60, 1000, 1100, done_at_start=980), 300),
        (after(600, 60, 100_060), 1e6),
        (after(60, 200, 1000, in_flight=100, partly_done=50), 180),
        (after(5, 500, 1000), None),
        (after(60, 60, 100_000), None),
        (after(600, 10, 100_000), None),
        (after(60, 100, 1000, in_flight=64), None),
        (after(60, 999, 1000), None),
        (after(60, 1, 1), None),
        (after(60, 9, 9, done_at_start=9), None),
        (after(60, 500, None), None),
    ],
)
def test_an_estimate_rests_on_enough_work_and_is_never_zero(work, left):
    assert work.seconds_left == (left and pytest.approx(left))


def test_tokens_move_the_bar_and_the_watch_before_any_sample_is_finished():
    moves, work = [], after(10, 0, 8)
    meter = TokenMeter(100, lambda: moves.append(True))
    meter.show(work, generating=4)
    meter.count_generated(200)
    meter.show(work, generating=4)
    assert (work.done, work.position, work.note) == (0, 2, "200 tokens, 20 tokens/s") and moves
    meter.count_finished(50)
    meter.show(work, generating=4, finished=1)
    assert work.done == 1 and 2 < work.position < 3 and work.note.startswith("200 tokens")


@pytest.mark.parametrize(("generating", "moves"), [(0, 0), (1, 2), (3, 6)])
def test_the_tokens_of_another_run_cannot_keep_the_watch_from_firing(generating, moves):
    seen = []
    meter = TokenMeter(100, lambda: seen.append(True))
    meter.show(after(10, 0, 8), generating)
    for _ in range(20):
        meter.count_generated(50)
    assert len(seen) == moves


def test_the_tokens_of_another_run_finish_none_of_our_samples():
    meter, work = TokenMeter(100), after(10, 0, 8)
    meter.count_generated(10**6)
    meter.show(work, generating=1)
    assert work.position == 1
    meter.count_finished(30)
    meter.show(work, generating=0, finished=1)
    assert (work.position, work.note) == (1, "30 tokens, 3 tokens/s")
