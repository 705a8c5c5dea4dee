import re
import shlex
import subprocess

import pytest

from eagle3pipe.system.processes import free_port
from tests import tiny
from tests.flows.commands import Command
from tests.pipeline.runs import Job

pytestmark = pytest.mark.slow


def test_two_nodes_finish_a_run_that_the_flow_started(llama, tmp_path, prefect):
    data = tiny.save_conversations(tmp_path / "chats.jsonl", 20)
    nodes = ["train.nnodes=2", f"train.rendezvous=127.0.0.1:{free_port()}", "until=train"]
    job = Job(tmp_path / "run", f"model.path={llama}", f"data.path={data}", *nodes)
    with Command(job) as first:
        line = first.until(lambda: re.search("run this on node 1: (.*)\n", first.output))[1]
        with subprocess.Popen(shlex.split(line)) as second:
            try:
                first.ends_with(0)
                assert second.wait(60) == 0
            finally:
                second.terminate()
    job.assert_each_sample_was_trained_on_once_an_epoch()
