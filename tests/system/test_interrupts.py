import asyncio

import pytest

from eagle3pipe.system.interrupts import Stopped, raise_from_handler, run_async


@pytest.mark.parametrize("turns_left", [0, 1, 2])
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt(), Stopped(15)])
def test_an_interrupt_is_not_hidden_however_near_the_end_of_the_work_it_comes(interrupt, turns_left):
    unfinished = []

    async def work():
        unfinished.append(asyncio.create_task(asyncio.sleep(60)))
        raise_from_handler(interrupt)
        for _ in range(turns_left):
            await asyncio.sleep(0)

    with pytest.raises(KeyboardInterrupt) as raised:
        run_async(work())
    assert raised.value is interrupt


def test_the_works_own_error_is_left_as_it_is():
    async def work():
        raise RuntimeError("its own")

    with pytest.raises(RuntimeError, match="its own"):
        run_async(work())
