import os
import subprocess

from eagle3pipe.children import Mark
from eagle3pipe.processes import Process, end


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
