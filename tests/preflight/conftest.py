import pytest

from tests.preflight.bench import Bench


@pytest.fixture
def bench(tmp_path, tmp_path_factory, llama, monkeypatch, _own_home):
    """Passed probes are remembered from test to test, as they are from run to run."""
    memory = tmp_path_factory.getbasetemp() / "preflight-memory"
    memory.mkdir(exist_ok=True)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/preflight").symlink_to(memory)
    return Bench(tmp_path, llama, monkeypatch)
