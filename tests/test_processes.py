import os
import secrets
import subprocess

from eagle3pipe.processes import Process, carrying, end


def test_a_stranger_with_a_recycled_pid_is_never_signalled():
    with subprocess.Popen(["sleep", "60"]) as stranger:
        earlier_owner = Process(stranger.pid, Process.of(os.getpid()).birth)
        end([earlier_owner], grace=0)
        assert not earlier_owner.alive and stranger.poll() is None
        end([Process.of(stranger.pid)], grace=5)
        assert stranger.poll() is not None


def test_an_orphan_that_ignores_sigterm_is_found_and_ended():
    mark = secrets.token_hex(8)
    subprocess.run(["sh", "-c", "trap '' TERM; sleep 60 &"], env={**os.environ, "MARK": mark}, check=True)
    while not (orphans := carrying("MARK", mark)):  # an environment cannot be read during an exec
        pass
    end(orphans, grace=0.1)
    assert not carrying("MARK", mark)
