import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

from eagle3pipe.engine.registry import registered
from flows.server import find_or_start, stop_local
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PREFECT_API_URL", None)  # the user's own server gets no test runs

SLOW_TIERS = ("slow", "gpu", "sglang", "vllm")


@contextmanager
def at_home(folder):
    """Engines and servers register there. The engines end with the block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EAGLE3PIPE_HOME", str(folder))
        try:
            yield
        finally:
            patch.setenv("EAGLE3PIPE_HOME", str(folder))
            for engine in registered():
                engine.stop()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tiers")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        os.environ["TEST_PREFECT_HOME"] = tempfile.mkdtemp(prefix="eagle3pipe-tests-")
        paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_modifyitems(config, items):
    """The slow tiers run with --slow, and when files or markers are named."""
    names_files = config.args_source == pytest.Config.ArgsSource.ARGS
    if not (config.option.slow or config.option.markexpr or names_files):
        slow = {item for item in items if any(map(item.get_closest_marker, SLOW_TIERS))}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
    # The longest files start first, so that no worker is left alone with one at the end.
    longest = (
        "vllm/test_kimi_flow",
        "flows/test_train",
        "flows/test_unattended",
        "flows/test_sweep",
        "pipeline/",
        "preflight/test_rehearsal",
        "training/test_launch",
        "sglang/test_classes",
    )
    items.sort(
        key=lambda item: next((n for n, name in enumerate(longest) if name in item.nodeid), len(longest))
    )


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        with at_home(os.environ["TEST_PREFECT_HOME"]):
            stop_local()
        shutil.rmtree(os.environ["TEST_PREFECT_HOME"])


@pytest.fixture(scope="session")
def prefect():
    """The API address of one real server for all workers; PREFECT_API_URL names it from here on.

    TEST_PREFECT_API_URL may name one that is up already, which saves its start. Its password is then taken
    from PREFECT_API_AUTH_STRING.
    """
    api = os.environ.get("TEST_PREFECT_API_URL")
    with pytest.MonkeyPatch.context() as patch:
        if api is None:
            with at_home(os.environ["TEST_PREFECT_HOME"]):
                server = find_or_start()
                server.wait()
            api = server.api
            patch.setenv("PREFECT_API_AUTH_STRING", server.password)
        patch.setenv("PREFECT_API_URL", api)
        yield api


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny random Llama. Copy it before changing it."""
    return tiny.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def target(llama, tmp_path_factory):
    """That model as a run folder keeps it after the fetch stage."""
    from eagle3pipe.settings.model import ModelSettings
    from eagle3pipe.target.resolve import resolve_target
    from eagle3pipe.target.weights import copy_tensors

    resolved = resolve_target(ModelSettings(path=str(llama)), tmp_path_factory.mktemp("run"))
    copy_tensors(resolved)
    return resolved


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """For fixtures that outlive a test."""
    with at_home(tmp_path_factory.mktemp("home")):
        yield


@pytest.fixture(autouse=True)
def _own_home(tmp_path):
    """No test sees the user's engines, or leaves one behind."""
    with at_home(tmp_path / "home"):
        yield
