"""NCCL_P2P_DISABLE=auto. The probe, its processes and the engine's keeper are real; the GPUs are not."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from eagle3pipe.engine.launch import given_environment, launch_for, replica_command
from eagle3pipe.engine.serve_commands import serve_command
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.preflight import runner
from eagle3pipe.settings import Settings
from eagle3pipe.store.peer_to_peer import OFF, ON, PeerChoice, peer_variables
from eagle3pipe.system.files import write_json
from eagle3pipe.training.launch import given_to_ranks
from flows.config import load_settings
from tests.preflight.test_runner import resident

pytestmark = pytest.mark.slow

CHECKS = ("gpus", "driver", "kernels", "environment", "all_reduce")


class Gpus:
    """Two of them, for the engine and for a training that this command does not reach."""

    def __init__(self, bench):
        self.bench, self.torch = bench.vllm(count=2), bench.site / "torch"
        shutil.copy(Path(__file__).with_name("linked_gpus.py"), self.torch / "__init__.py")
        bench.set(engine__tensor_parallel_size=2, train__nproc=2)
        bench.set(hardware__env={"NCCL_P2P_DISABLE": "auto", "PYTHONPATH": str(bench.site)})
        self.links()

    def links(self, **faults):
        (self.torch / "links").write_text(json.dumps(faults))
        return self

    def run(self):
        """The check, and the way of each all-reduce that it made."""
        (self.torch / "trials").write_text("")
        checks = self.bench.run()
        assert checks["gpus"].status == "pass", checks["gpus"]
        ranks = [line.split() for line in (self.torch / "trials").read_text().splitlines()]
        assert not [pid for pid, _, scratch in ranks if psutil.pid_exists(int(pid)) or Path(scratch).exists()]
        return checks["all_reduce"], list({scratch: way for _, way, scratch in ranks}.values())

    @property
    def job(self):
        settings = Settings(**self.bench.settings)
        return settings, Artifacts(settings).target

    @property
    def used(self):
        """By the engine, and by the training."""
        return peer_variables(launch_for(*self.job).env), peer_variables(given_to_ranks(self.job[0]))

    @property
    def file(self):
        return self.job[0].run_dir / "peer_to_peer.json"


@pytest.fixture
def gpus(bench, monkeypatch):
    """Without the checks that have no say in the choice."""
    monkeypatch.setattr(runner, "CATALOGUE", [each for each in runner.CATALOGUE if each.id in CHECKS])
    for name in ON:
        monkeypatch.delenv(name, raising=False)
    return Gpus(bench)


def test_it_is_used_where_it_works_and_kept_until_asked_again_or_the_machine_changes(gpus):
    assert gpus.used == (OFF, OFF)
    check, ways = gpus.run()  # a trial for the engine and for the training, and then the engine's check
    assert (check.status, ways, gpus.used) == ("pass", ["on", "on", "on"], (ON, ON))
    assert "Peer-to-peer is on. It worked in a trial" in check.message
    assert json.loads(gpus.file.read_text())["format"] == 1
    assert serve_command(*gpus.job, {}).startswith("NCCL_P2P_DISABLE=0 NCCL_P2P_LEVEL=SYS vllm serve")
    assert "NCCL_P2P_DISABLE=1 " in replica_command(*gpus.job)

    gpus.bench.remaining = ["train"]
    assert gpus.run()[1] == ["on"] and gpus.used == (ON, ON)  # the check itself, and no trial
    gpus.links(on="stale").bench.set(redo="preflight")
    assert "Peer-to-peer is off. With it" in gpus.run()[0].message and gpus.used == (OFF, OFF)
    gpus.links().bench.set(redo=None).gpus(3)
    assert "Peer-to-peer is on." in gpus.run()[0].message and gpus.used == (ON, ON)
    gpus.bench.set(train__nnodes=2, train__rendezvous="127.0.0.1:29500")
    assert gpus.used == (ON, OFF)


@pytest.mark.parametrize(("fault", "told"), [("hangs", "hangs (5 s)"), ("stale", "bytes came back wrong")])
def test_a_trial_that_hangs_or_sums_wrongly_falls_back_and_is_not_repeated(gpus, fault, told):
    gpus.links(on=fault).bench.set(preflight__probe_timeout=10 if fault == "hangs" else 60, train__nproc=1)
    check, ways = gpus.run()
    assert (check.status, ways, gpus.used) == ("pass", ["on", "off"], (OFF, OFF))
    assert "Peer-to-peer is off. With it, an all-reduce" in check.message and told in check.message
    assert "on" not in gpus.run()[1]


def test_if_neither_way_works_the_check_fails_and_nothing_is_chosen(gpus):
    gpus.links(on="stale").run()  # a pass from before the trial does not count
    gpus.links(on="stale", off="stale").bench.set(redo="preflight")
    check, _ = gpus.run()
    assert (check.status, "came back wrong" in check.message, gpus.file.exists()) == ("fail", True, False)


def test_a_resident_engine_is_found_again_whatever_a_new_trial_would_say(gpus):
    gpus.bench.set(train__nproc=1)
    gpus.run()
    with resident(gpus.bench):  # `run` fails if that engine is in the way
        gpus.links(on="hangs").bench.set(redo="preflight")
        assert (gpus.run()[1], gpus.used[0]) == ([], ON)
        gpus.file.write_text("")  # as after a power cut, or in another run folder
        check, ways = gpus.run()
        assert (ways, gpus.used[0], "resident engine was started so" in check.message) == ([], ON, True)


@pytest.mark.parametrize("obstacle", ["another server", "described cards"])
def test_nothing_is_chosen_while_the_trial_cannot_run(gpus, obstacle):
    if obstacle == "another server":
        gpus.bench.gpus(2, free=2000)
    else:
        gpus.bench.set(hardware__gpus=8, hardware__gpu_memory="95GiB", hardware__capability="12.0")
    assert "on" not in gpus.run()[1]
    assert (gpus.file.exists(), gpus.used) == (False, (OFF, OFF))


@pytest.mark.parametrize("place", ["hardware", "engine", "shell"])
@pytest.mark.parametrize("own", [{"NCCL_P2P_DISABLE": "1"}, {"NCCL_P2P_LEVEL": "PHB"}], ids=["off", "level"])
def test_the_users_own_variables_win(gpus, place, own):
    gpus.links().bench.set(train__nproc=1)
    for name, value in own.items():
        gpus.bench.env(name, value) if place == "shell" else gpus.bench.set(
            **{f"{place}__env__{name}": value}
        )
    check, ways = gpus.run()
    assert (check.status, len(ways) <= 1, gpus.used[0]) == ("pass", True, own)


def test_a_folder_that_began_with_peer_to_peer_off_keeps_that(tmp_path):
    command = ["+model=kimi_k25", "hardware=sm120x8", f"run.dir={tmp_path}"]
    PeerChoice(ON, "It worked.").save(tmp_path)
    assert given_environment(load_settings(command)) == ON
    for name in ("settings.json", "samples/first/summary.json"):  # as the first release left them
        write_json(tmp_path / name, {"model": {}})
    assert given_environment(load_settings(command)) == OFF
