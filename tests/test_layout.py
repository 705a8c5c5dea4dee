"""Names mean one thing, and heavy imports wait until they are needed. `lint-imports` holds the layers."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_no_two_classes_or_types_share_a_name():
    names = Counter()
    for path in [*ROOT.glob("src/**/*.py"), *ROOT.glob("flows/*.py")]:
        for node in ast.parse(path.read_text()).body:
            match node:
                case ast.ClassDef(name) | ast.Assign([ast.Name(name)]) if re.match("[A-Z][a-z]", name):
                    names[name] += 1
    assert len(names) > 100 and not [name for name, count in names.items() if count > 1]


@pytest.mark.parametrize("arguments", [["--help"], ["status", "."], ["train", "+model=custom", "trian.lr=1"]])
def test_small_commands_import_nothing_heavy(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "flows.cli", *arguments]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "flows.presets" in modules
    assert not modules & {"torch", "transformers", "speculators", "prefect", "datasets", "wandb"}
