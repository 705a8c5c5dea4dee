"""Imports point one way, and the heavy ones wait until they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src/eagle3pipe"


def imported_by(*parts):
    """Every module that these files or packages name in an import, at any depth of their code."""
    files = [path for part in parts for path in SOURCE.glob(part)]
    assert files
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    return {node.module for node in nodes if isinstance(node, ast.ImportFrom)} | {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }


def among(modules, *packages):
    return {name for name in modules for package in packages if f"{name}.".startswith(f"{package}.")}


def test_the_library_knows_neither_prefect_nor_hydra_nor_the_flows():
    assert not among(imported_by("**/*.py"), "prefect", "hydra", "omegaconf", "flows")


def test_the_shared_base_knows_no_stage():
    base = [
        "errors.py",
        "files.py",
        "processes.py",
        "progress.py",
        "settings/*.py",
        "target/*.py",
        "shards/*.py",
    ]
    stages = [
        "data",
        "engine",
        "evaluation",
        "export",
        "extraction",
        "pipeline",
        "preflight",
        "report",
        "training",
    ]
    assert not among(imported_by(*base), *(f"eagle3pipe.{name}" for name in stages))


def test_training_needs_neither_data_nor_engine():
    others = (f"eagle3pipe.{name}" for name in ("data", "engine", "extraction", "pipeline", "preflight"))
    assert not among(imported_by("training/**/*.py"), *others, "datasets", "vllm")


@pytest.mark.parametrize("arguments", [["--help"], ["status", "."], ["train", "+model=custom", "trian.lr=1"]])
def test_small_commands_import_nothing_heavy(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "flows.cli", *arguments]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "flows.presets" in modules
    assert not modules & {"torch", "transformers", "speculators", "prefect", "datasets", "wandb"}
