import os
import subprocess
import sys

import pytest

from eagle3pipe.system.processes import Mark, Process, end


def test_a_stranger_with_a_recycled_pid_is_never_signalled():
    with subprocess.Popen(["sleep", "60"]) as stranger:
        earlier_owner = Process(stranger.pid, Process.of(os.getpid()).birth)
        end([earlier_owner], grace=0)
        assert not earlier_owner.alive and stranger.poll() is None
        end([Process.of(stranger.pid)], grace=5)
        assert stranger.poll() is not None


def test_an_orphan_that_ignores_sigterm_is_found_and_ended():
    mark = Mark("test")
    subprocess.run(["sh", "-c", "trap '' TERM; sleep 60 &"], env=os.environ | mark.env, check=True)
    while not (orphans := mark.processes()):  # an environment cannot be read during an exec
        pass
    end(orphans, grace=0.1)
    assert not mark.processes()


OWNER = """
import os, sys, time
from eagle3pipe.system.processes import Child, Mark
inner = "from eagle3pipe.system.processes import released; "
inner += "print('up', flush=True); released(None); print('told')"
sleeper = "import time; print('up', flush=True); time.sleep(600)"
program = inner if sys.argv[1] == "is told" else sleeper
child = Child([sys.executable, "-c", program], Mark("test", sys.argv[2]), os.environ, None, sys.argv[1])
time.sleep(600)
"""


@pytest.mark.parametrize(("orphaned", "last_words"), [("dies", ""), ("is told", "told\n"), ("stays", "")])
def test_what_becomes_of_a_child_whose_starter_is_killed(orphaned, last_words):
    mark = Mark("test")
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, orphaned, mark.value], stdout=subprocess.PIPE, text=True
    ) as owner:
        assert owner.stdout.readline() == "up\n"
        owner.kill()
        owner.wait()
        if orphaned == "stays":
            assert len(mark.processes()) == 1 and mark.end(grace=5)
        assert owner.stdout.read() == last_words  # which returns once the child is gone
