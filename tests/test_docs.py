import re
from pathlib import Path

import pytest

from eagle3pipe.settings import Settings
from flows.config import section_of
from scripts import settings_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_true_to_the_schema():
    assert settings_page.PAGE.read_text() == settings_page.page(), "run: python -m scripts.settings_page"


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
