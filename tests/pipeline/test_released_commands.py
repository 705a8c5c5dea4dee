"""Every command, flag and setting that a release documented is accepted by every later one."""

import shlex
from pathlib import Path

import pytest

from flows.cli import build_parser

LINES = Path(__file__).with_name("released_commands.txt").read_text().splitlines()


@pytest.mark.parametrize("line", [line for line in LINES if line and not line.startswith("#")])
def test_a_documented_command_is_accepted(line, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY", "json://127.0.0.1")
    (tmp_path / "examples").symlink_to(Path(__file__).parents[2] / "examples")
    words = shlex.split(line)
    if words[0] in ("train", "evaluate", "--version"):
        status, output = command(*words, "--cfg", "job")
        assert status == 0, output
    else:
        build_parser().parse_args(words)
