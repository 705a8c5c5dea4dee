import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from eagle3pipe.evaluation.figures import Replayed, readable_example
from eagle3pipe.report.charts import line_chart
from eagle3pipe.report.page import write_report

MARKUP = "<script>document.title='x'</script><img src=x><b>&amp;</pre>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_a_browser_shows_the_figures_and_markup_in_a_prompt_as_text(copy, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": MARKUP}))
    job = copy.but(f"evaluate.path={tmp_path / 'prompts.jsonl'}")
    job.run()
    with job.opened() as run:
        write_report(run)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    report = job.folder / "report.html"
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", report.as_uri()], capture_output=True, text=True
    )
    page, figures = Page(shown.stdout), json.loads((job.folder / "evaluation.json").read_text())
    assert MARKUP in page.text and not {"script", "img", "link"} & set(page.tags)
    assert re.search(f'id="acceptance">{figures["acceptance_length"]:.2f}<', shown.stdout)
    assert (
        page.text.index("the only ranked draft") < page.text.index("vllm serve")
        and "prompts.jsonl" in page.text
    )
    assert page.tags.count("svg") == 4 and "vllm serve" in page.text


def test_control_characters_of_a_prompt_are_spelled_out(copy, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "<b>\x1b[2J\x07\u202e"}))
    job = copy.but(f"evaluate.path={tmp_path / 'prompts.jsonl'}")
    job.run()
    with job.opened() as run:
        write_report(run)
    html = (job.folder / "report.html").read_text()
    assert r"<b>\x1b[2J\x07\u202e" in Page(html).text and not set("\x1b\x07\u202e") & set(html)
    assert Page(html).tags.count("svg") == 4 and "<tr" not in Page(html).text


def test_the_labels_of_a_nearly_flat_curve_differ():
    chart = line_chart("", {"": [(1, 1.001), (2, 1.007)]}, lowest=1)
    assert [label for _, label in chart.y_ticks] == ["1", "1.002", "1.004", "1.006", "1.008"]


def test_a_character_that_spans_tokens_stays_whole_in_an_example():
    def decode(ids):
        return bytes(ids).decode(errors="replace")

    turn = list(b"Hi"), list("a€b".encode())
    replayed = Replayed("a", 2, depths=[0, 0, 1, 0], before_loop=5)  # only the last byte of € is accepted
    assert readable_example(turn, replayed, 3, decode) == {
        "prompt": "Hi",
        "answer": [("a", False), ("€", True), ("b", False)],
    }
