"""Every table of docs/benchmarks.md can be made again by a command of this repository."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/benchmarks.md").read_text()
_, *_PARTS = re.split(r"^##+ (.*)", PAGE, flags=re.MULTILINE)
SECTIONS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))
WITH_A_TABLE = [heading for heading, text in SECTIONS.items() if "\n| --- " in text]


def commands_in(text):
    """The words of each command, with the variables that the page sets filled in."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    for name, value in re.findall(r'^(\w+)="(.*)"$', PAGE, re.MULTILINE):
        lines = lines.replace(f"${name}", value)
    return [shlex.split(line) for line in lines.splitlines()]


def files_of(command):
    """The script, and then the test files that it is given."""
    if command[:2] == ["python", "-m"]:
        return [ROOT / f"{command[2].replace('.', '/')}.py"]
    return [ROOT / word for word in command if word.startswith(("scripts/", "tests/"))]


def with_its_imports(script):
    source = script.read_text()
    imported = re.findall(r"^from scripts\.(\w+)(?:\.| import )(\w+)", source, re.MULTILINE)
    return source + "".join(with_its_imports(ROOT / f"scripts/{part}/{name}.py") for part, name in imported)


@pytest.mark.parametrize("heading", WITH_A_TABLE)
def test_a_table_has_a_command_whose_files_exist(heading):
    named = [files_of(command) for command in commands_in(SECTIONS[heading])]
    assert named and all(named)
    assert [path for files in named for path in files if not path.is_file()] == []


@pytest.mark.parametrize("heading", WITH_A_TABLE)
def test_the_script_has_each_flag_that_the_page_gives_it(heading):
    """A flag in the text varies the section's first command."""
    commands = commands_in(SECTIONS[heading])
    text = re.sub(r"^\|.*", "", SECTIONS[heading], flags=re.MULTILINE)  # without the tables
    commands[0] += " ".join(re.findall(r"`(--[^`]*)`", text)).split()
    for command in commands:
        source = with_its_imports(files_of(command)[0])
        known = re.findall(r'(?:add_argument\(\s*"|^)(--[\w-]+)', source, re.MULTILINE)  # or a shell's case
        assert {word for word in command if word.startswith("--")} <= set(known)


def test_every_benchmark_is_on_the_page():
    named = {path for command in commands_in(PAGE) for path in files_of(command)}
    programs = {path for path in ROOT.glob("scripts/benchmarks/*.py") if '"__main__"' in path.read_text()}
    assert programs and programs <= named
