"""The presets that come with the package, and the user's own. Hydra calls a folder of them a config group."""

from pathlib import Path

# A wheel carries conf/ inside this package; a checkout has it beside.
CONF = next(folder / "conf" for folder in Path(__file__).parents if (folder / "conf").is_dir())

# How each is chosen, and what it is for. Of the first four, the later wins; `hardware` yields to them.
GROUPS = {
    "model": "+model=NAME, the target",
    "recipe": "+recipe=NAME, a way to train",
    "data": "data=NAME, prompts to train on",
    "evaluate": "evaluate=NAME, prompts to measure on",
    "hardware": "hardware=NAME, the machine to plan for",
}
WHOLE_RUN = ("model", "recipe")  # these may set anything; a preset of another group sets its own section


def presets(group: str, config_dir: Path | None = None) -> dict[str, Path]:
    folders = [CONF / group, *([config_dir / group] if config_dir else [])]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def describe_presets(group: str, config_dir: Path | None = None) -> str:
    """Each with the first line of its comment."""
    lines = []
    for name, path in presets(group, config_dir).items():
        comments = [
            line[2:]
            for line in path.read_text().splitlines()
            if line.startswith("# ") and "@package" not in line
        ]
        lines.append(f"  {name:<15} {comments[0] if comments else ''}")
    return "\n".join(lines)
