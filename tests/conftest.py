import os

import pytest
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")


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


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    """No test sees the user's engines."""
    monkeypatch.setenv("EAGLE3PIPE_HOME", str(tmp_path / "home"))
