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
    shown, examples = (
        subprocess.run(
            ["chromium", *flags, "--dump-dom", (job.folder / name).as_uri()], capture_output=True, text=True
        )
        for name in ("report.html", "examples.html")
    )
    page, figures = Page(shown.stdout), json.loads((job.folder / "evaluation.json").read_text())
    quoting = Page(examples.stdout)
    assert MARKUP in quoting.text and not {"script", "img", "link"} & {*page.tags, *quoting.tags}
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
    html = (job.folder / "examples.html").read_text()
    assert r"<b>\x1b[2J\x07\u202e" in Page(html).text and not set("\x1b\x07\u202e") & set(html)
    assert "<tr" not in Page(html).text


def test_only_the_page_of_examples_holds_text_of_the_data(job, tmp_path):
    rows = [{"prompt": f"{n} my secret", "category": "secret label", "context": "more"} for n in range(40)]
    rows += [{"messages": [{"role": "user", "content": "hello", "secret_field": "a long text " * 9}]}]
    rows = [{"messages": [{"role": "secret role", "content": "hello"}]}] * 9 + rows
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = job.but(f"data.path={tmp_path / 'logs.jsonl'}", "data.max_samples=null", "train.max_steps=1")
    with job.opened() as run:
        run.run_stage("preflight")
    job.run("data.max_rejected=0.5")
    with job.but("data.max_rejected=0.5").opened() as run:
        write_report(run)
    assert "secret role" in (job.folder / "rejected.jsonl").read_text()
    assert "secret_field" in job.but("data.max_rejected=0.5").summary()["Data"]
    examples = Page((job.folder / "examples.html").read_text())
    assert "my secret" in examples.text and "secret label" in examples.text
    stored = [
        job.folder / "report.html",
        *job.folder.glob("evaluations/*/*"),
        *job.folder.glob("*/*/metrics.jsonl"),
    ]
    assert [
        path for path in stored if re.search("(my secret|secret[ _](label|field|role))", path.read_text())
    ] == []
    assert Page(stored[0].read_text()).tags.count("svg") == 4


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
