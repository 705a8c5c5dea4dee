import re
import shlex
from pathlib import Path

import pytest

from eagle3pipe.settings import Settings
from eagle3pipe.settings.effects import section_of
from flows.cli import build_parser
from flows.config import load_settings
from scripts.tools import guide, settings_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands_of(page):
    return [command for step in guide.steps_of(page) for command in step.commands]


KIMI_STEPS = [command for command in commands_of(guide.README) if "kimi" in command]


def test_the_settings_page_is_true_to_the_schema():
    assert settings_page.PAGE.read_text() == settings_page.page(), (
        "run: python -m scripts.tools.settings_page"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_settings_files_and_headings_that_exist(page):
    text = page.read_text()
    for name, field in Settings.model_fields.items():
        if section := section_of(field.annotation):
            named = set(re.findall(rf"(?:`|(?<=[ '])(?=[\w.]+=)){name}\.(\w+)", text))
            assert named - {"json", "log", "lock", "py", "safetensors"} <= section.model_fields.keys()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def settings_of(command):
    """None for a command that takes none."""
    words = shlex.split(
        command.replace("scripts/run", "eagle3pipe train").partition(" | ")[0].removesuffix("&")
    )
    options, more = build_parser().parse_known_args(words[1:])
    if hasattr(options, "overrides"):
        return load_settings(options.overrides + more, options.config_dir)
    assert not more


@pytest.mark.parametrize("page", [guide.README, guide.GUIDE], ids=lambda page: page.name)
def test_the_commands_for_newcomers_are_accepted(page, tmp_path, monkeypatch):
    """scripts/tools/guide.py runs them, which needs the model hub."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    composed = []
    for command in commands_of(page):
        if command.startswith(("eagle3pipe", "scripts/run")) and "--help" not in command:
            composed.append(settings_of(command))
        elif command.startswith("scripts/"):
            assert (ROOT / command.split()[0]).exists()
    assert len(list(filter(None, composed))) >= 4


def test_measuring_kimis_public_draft_leaves_the_engine_that_the_finetune_needs(tmp_path, monkeypatch):
    """Any other difference, such as in data.max_length, could cost a load or other held-out prompts."""
    monkeypatch.chdir(tmp_path)
    measure, finetune, _ = KIMI_STEPS
    assert settings_of(measure) == settings_of(f"{finetune} engine.keep=true")
    assert f"evaluate {settings_of(finetune).model.public_draft} " in measure


def test_the_guide_shows_its_preset_as_it_is():
    assert (ROOT / "examples/model/shop.yaml").read_text() in guide.GUIDE.read_text()


def test_the_guides_output_is_matched_in_order_and_apart_from_figures():
    shown = ["Draft 0123456789abcdef: 1.467", "", "done in 3 min"]
    output = "done in 1 s\nDraft 9f8e7d6c5b4a3210:   1.52\nmore\ndone in 50 s\n"
    assert guide.as_printed(shown, output) == ["Draft 9f8e7d6c5b4a3210:   1.52", "", "done in 50 s"]
    with pytest.raises(LookupError, match="done in 3 min"):
        guide.as_printed(shown, output.replace("done in 50", "failed in 50"))
