import httpx
import pytest

from scripts.tools.recorder_process import recording
from tests.recorder.servers import standing_in


@pytest.fixture
def server():
    with standing_in() as server:
        yield server


@pytest.fixture
def recorder(server, tmp_path):
    with recording(server.url, tmp_path / "logs") as recorder:
        yield recorder


@pytest.fixture
def client(recorder):
    with httpx.Client(base_url=recorder.url, trust_env=False, timeout=60) as client:
        yield client
