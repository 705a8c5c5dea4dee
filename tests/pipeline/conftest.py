import logging
import shutil

import pytest

from flows.cli import main
from tests import tiny
from tests.pipeline.runs import RELEASED, Job, unpack


@pytest.fixture(autouse=True)
def _own_home(caplog):
    """Instead, these tests share the session's home and so its engine, whose start takes seconds."""
    caplog.set_level(logging.INFO, "eagle3pipe")


@pytest.fixture(scope="session")
def inputs(llama, tmp_path_factory):
    data = tiny.save_conversations(tmp_path_factory.mktemp("data") / "chats.jsonl", 120)
    first_rows = ["data.max_samples=40", "data.shuffle=false"]
    return [f"model.path={llama}", f"data.path={data}", *first_rows, "engine.keep=true"]


@pytest.fixture
def job(inputs, tmp_path):
    return Job(tmp_path / "run", *inputs)


@pytest.fixture(scope="session")
def finished(inputs, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("finished") / "run", *inputs)
    assert job.run() == ["prepare", "fetch", "extract", "train", "export", "evaluate"]
    return job


@pytest.fixture
def copy(finished, tmp_path):
    """A finished run in a folder of its own."""
    shutil.copytree(finished.folder, tmp_path / "copy", symlinks=True)
    return Job(tmp_path / "copy", *finished.overrides)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A finished run of the first release, without its model and data."""
    unpack("format1.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return Job(tmp_path / "run", *RELEASED, "train.checkpoint_every=2")


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        return ended.value.code, "".join(capsys.readouterr())

    return run
