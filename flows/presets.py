"""The presets that come with the package, and the user's own."""

from pathlib import Path

# A wheel carries conf/ inside this package; a checkout has it beside.
CONF = next(
    path for path in (Path(__file__).parent / "conf", Path(__file__).parents[1] / "conf") if path.is_dir()
)


def presets(group: str, config_dir: Path | None = None) -> dict[str, Path]:
    folders = [CONF / group, *([config_dir / group] if config_dir else [])]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def describe_presets(config_dir: Path | None = None, group: str = "model") -> str:
    """Each with the first line of its comment."""
    lines = []
    for name, path in presets(group, config_dir).items():
        comments = [
            line[2:]
            for line in path.read_text().splitlines()
            if line.startswith("# ") and "@package" not in line
        ]
        lines.append(f"  {name:<16}{comments[0] if comments else ''}")
    return "\n".join(lines)
