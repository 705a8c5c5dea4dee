"""Follow the guide and the README in a fresh clone: python -m scripts.tools.guide WORK_DIR

Each `sh` block is run. It must print each line of the `text` block below it, in that order and apart from
figures and ids. `--renew` writes this run's figures into the guide. It needs the model hub.

The README's `scripts/test` is left to .ci/run, and its steps for Kimi to tests/gpu/test_readme.py.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDE, README = ROOT / "docs/guide.md", ROOT / "README.md"

_BLOCK = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
_VARYING = re.compile(r"\b(?=[a-f-]*\d)[\da-f-]{8,}\b|\d[\d,.]*( (s|min|h)\b)?")  # ids, figures and times
_CLOCK = re.compile(r"^\d\d:\d\d:\d\d ", re.MULTILINE)
_ENDED = "the-command-ended-with"


@dataclass(frozen=True)
class Step:
    commands: list[str]
    shown: list[str]  # lines of their output


def steps_of(page: Path) -> Iterator[Step]:
    for block in _BLOCK.finditer(page.read_text()):
        lines = re.sub(r"(^| +)# .*", "", block[1].replace("\\\n", ""), flags=re.MULTILINE).splitlines()
        yield Step(list(filter(None, lines)), (block[2] or "").splitlines())


def as_printed(shown: list[str], output: str) -> list[str]:
    """The lines of `output` that `shown` stands for."""
    lines, found = iter(output.splitlines()), []
    for wanted in shown:
        shape = _VARYING.sub("#", wanted).split()
        alike = (line.rstrip() for line in lines if _VARYING.sub("#", line).split() == shape)
        if (line := next(alike, None) if shape else "") is None:
            raise LookupError(f"The page shows a line that was not printed: {wanted}")
        found.append(line)
    return found


class Shell:
    """One bash for all commands, so that an activated environment and background jobs last."""

    def __init__(self, work: Path) -> None:
        self.clone = work / "eagle3pipe"
        subprocess.run(["git", "clone", "--quiet", ROOT, self.clone], check=True)
        self._bash = subprocess.Popen(
            ["bash"],
            cwd=self.clone,
            env=os.environ | {"EAGLE3PIPE_HOME": str(work / "home")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, command: str) -> str:
        """Returns its output, without clock times and with the clone in the reader's home."""
        print(f"$ {command}", flush=True)
        started, output = time.monotonic(), ""
        print(f"{{ {command}\n}} </dev/null; echo {_ENDED} $?", file=self._bash.stdin, flush=True)
        while _ENDED not in output:
            output += next(self._bash.stdout)
        output, _, status = output.partition(_ENDED)
        print(f"{output}[{time.monotonic() - started:.0f} s]\n", flush=True)
        if int(status):
            raise subprocess.CalledProcessError(int(status), command)
        return _CLOCK.sub("", output).replace(str(self.clone), "/home/you/eagle3pipe")


def follow(page: Path, shell: Shell, renew: bool) -> list[str]:
    """Returns what the page shows wrongly."""
    faults = []
    for step in steps_of(page):
        if any("kimi" in each for each in step.commands):
            continue
        output = "".join(shell.run(each) for each in step.commands if each != "scripts/test")
        try:
            printed = as_printed(step.shown, output)
        except LookupError as fault:
            faults.append(str(fault))
            continue
        if renew and step.shown:
            old, new = ("\n".join(["```text", *lines, "```"]) for lines in (step.shown, printed))
            page.write_text(page.read_text().replace(old, new))
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="a new folder; it takes about 16 GB")
    parser.add_argument("--renew", action="store_true")
    options = parser.parse_args()
    shell = Shell(options.work.absolute())
    shell.run("scripts/setup")  # apart, so that the first run's time is its own
    try:
        faults = [fault for page in (GUIDE, README) for fault in follow(page, shell, options.renew)]
    finally:
        shell.run("jobs -p | xargs --no-run-if-empty kill; wait")
        shell.run(".venv/bin/eagle3pipe engine stop && .venv/bin/eagle3pipe ui --stop")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
