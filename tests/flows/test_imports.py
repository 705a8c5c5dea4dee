"""Heavy imports wait until they are needed."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("arguments", [["--help"], ["status", "."], ["train", "+model=custom", "trian.lr=1"]])
def test_small_commands_import_nothing_heavy(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "flows.cli", *arguments]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "flows.presets" in modules
    assert not modules & {"torch", "transformers", "speculators", "prefect", "datasets", "wandb"}
    assert arguments[0] == "train" or "pydantic" not in modules
