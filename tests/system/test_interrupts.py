import asyncio
import importlib
import sys
import time

import anyio
import pytest

from eagle3pipe.system.interrupts import Stopped, left_when, raise_from_handler, run_async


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


def test_only_the_block_whose_condition_holds_is_left_and_ctrl_c_passes_through():
    reached = []
    with left_when(lambda: "inner" in reached):
        with left_when(lambda: not reached):
            time.sleep(600)
        reached.append("inner")
        with left_when(lambda: False):
            time.sleep(600)
        reached.append("outer")
    assert reached == ["inner"]
    with pytest.raises(KeyboardInterrupt), left_when(lambda: False):
        raise KeyboardInterrupt


def test_a_ctrl_c_whose_clean_up_is_interrupted_is_not_lost():
    pressed = []
    with pytest.raises(KeyboardInterrupt, match="SIGINT"), left_when(lambda: pressed):
        try:
            raise KeyboardInterrupt("SIGINT")
        finally:
            pressed.append(True)
            time.sleep(600)


def test_an_import_is_finished_before_its_block_is_left(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time; time.sleep(1); WHOLE = True")
    monkeypatch.syspath_prepend(tmp_path)
    with left_when(lambda: "slow_to_import" in sys.modules):
        importlib.import_module("slow_to_import")
        time.sleep(600)
    assert sys.modules.pop("slow_to_import").WHOLE


def test_a_task_group_does_not_get_to_wrap_the_interrupt():
    busy = []

    async def request():
        async with anyio.create_task_group():  # as httpx connects
            busy.append(True)
            time.sleep(1)
            await asyncio.sleep(600)

    with left_when(lambda: busy):
        asyncio.run(request())
        busy.append("to the end")
    assert busy == [True]
