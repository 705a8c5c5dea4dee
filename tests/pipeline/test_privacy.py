"""What other users of the machine can read."""

import os
import stat

import pytest

from eagle3pipe.store.record import hold
from eagle3pipe.system.processes import home


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    """A function that sets it for this test."""
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.mark.parametrize(
    ("before", "after"),
    [(None, 0o700), (0o755, 0o700), (0o777, 0o700), (0o750, 0o750), (0o1777, 0o1777)],
    ids=["new", "of an earlier release", "open to all", "shared with a group", "like /tmp"],
)
def test_a_run_folder_and_the_home_folder_are_their_owners_alone(
    before, after, umask, tmp_path, monkeypatch, caplog
):
    folders = tmp_path / "runs/run", tmp_path / "state/home"
    monkeypatch.setenv("EAGLE3PIPE_HOME", str(folders[1]))
    for folder in folders if before else []:
        folder.mkdir(parents=True)
        folder.chmod(before)
    with hold(folders[0]):
        assert [mode(folders[0]), mode(home())] == [after, after]
    assert ("Other users can read" in caplog.text) == (after == 0o1777)


def test_another_users_folder_is_left_as_it_is(tmp_path, monkeypatch, caplog):
    tmp_path.chmod(0o777)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with hold(tmp_path):
        assert mode(tmp_path) == 0o777 and "Other users can read" in caplog.text


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_an_export_is_readable_by_all_and_has_no_local_path(server, copy, command, umask, tmp_path, llama):
    umask(0o077)
    (tmp_path / "mine").mkdir()
    folder = tmp_path / "mine/new/out"
    assert command("export", copy.folder, folder, "--format", server)[0] == 0
    assert [mode(each) for each in (folder, *folder.parents[:2])] == [0o755, 0o755, 0o700]
    assert {mode(path) for path in folder.iterdir()} == {0o644}
    assert str(llama) in (copy.folder / "draft/config.json").read_text()
    assert "/" not in (folder / "config.json").read_text()
