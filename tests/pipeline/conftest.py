import logging

import pytest

from tests import tiny
from tests.pipeline.runs import Job


@pytest.fixture(autouse=True)
def _own_home(caplog):
    """Instead, these tests share the session's home and so its engine, whose start takes seconds."""
    caplog.set_level(logging.INFO, "eagle3pipe")


@pytest.fixture(scope="session")
def inputs(llama, tmp_path_factory):
    data = tiny.save_conversations(tmp_path_factory.mktemp("data") / "chats.jsonl", 120)
    return [f"model.path={llama}", f"data.path={data}", "data.max_samples=40", "engine.keep=true"]


@pytest.fixture
def job(inputs, tmp_path):
    return Job(tmp_path / "run", *inputs)
