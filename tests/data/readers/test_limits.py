"""Small files that unpack to more than there is time or memory for, and rows that lack room."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from eagle3pipe.data import tally
from eagle3pipe.data.readers import text_formats
from eagle3pipe.system.errors import Refusal
from tests.data.examples import numbered, turns

GOOD = "".join(json.dumps(row) + "\n" for row in numbered(20))


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(text_formats, "_MAX_BLANKS", 1000)
    monkeypatch.setattr(tally, "_HOPELESS_ROWS", 3000)
    monkeypatch.setattr(text_formats, "_MAX_SKIPPED_CHARACTERS", 2**18)


def archive(path, text):
    """Cut off at its end, so a reader that gets there gives another refusal."""
    path.write_bytes(gzip.compress((text + "\n" * 2**18).encode(), 1)[:-20])
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.jsonl.gz", ""),
        ("lines.jsonl.gz", GOOD),
        ("spread.jsonl.gz", GOOD.replace("\n", "\n" * 900)),
        ("array.json.gz", json.dumps(numbered(20), indent=1)[:-1]),
        ("table.csv.gz", ""),
        ("table.csv.gz", "prompt,response\nQ,A\n" + ",\n" * 2000),
    ],
    ids=lambda value: value[:14],
)
def test_endless_padding_is_refused(chatml, tmp_path, name, text):
    with pytest.raises(Refusal, match="over 1,000 blank lines or separators"):
        chatml(archive(tmp_path / name, text))


def test_a_table_may_begin_after_many_blank_lines(chatml, tmp_path):
    (tmp_path / "table.csv").write_text("\n" * 30 + "prompt,response\nQ,A\n")
    assert [sample.row for sample in chatml(tmp_path / "table.csv")] == [32]


def test_an_endless_line_is_refused(chatml, tmp_path):
    with pytest.raises(Refusal, match="too large even to be skipped"):
        chatml(archive(tmp_path / "line.jsonl.gz", GOOD + "x" * 5_000_000))


def test_reading_ends_when_nearly_all_rows_are_rejected(chatml, tmp_path):
    path = archive(tmp_path / "rows.jsonl.gz", GOOD + "{}\n" * 50_000)
    with pytest.raises(Refusal, match=r"(?s)3000 of the first 3020 rows.*unknown columns.*max_rejected=1"):
        chatml(path, max_rejected=0.2)
    (tmp_path / "rows.jsonl").write_text(GOOD + "{}\n" * 3500 + json.dumps(turns("Last", "A")))
    assert len(chatml(tmp_path / "rows.jsonl", max_rejected=1)) == 21


def test_a_table_of_huge_rows_is_read_a_row_at_a_time(chatml, tmp_path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 300, ["x" * 5_000_000])
    table = pyarrow.table({"prompt": column, "response": ["A"] * 300})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", compression="zstd", store_schema=False)
    pool = pyarrow.default_memory_pool()
    before = pool.total_bytes_allocated()
    with pytest.raises(Refusal, match=r"(?s)no more were read.*row too large"):
        chatml(tmp_path / "rows.parquet", max_rejected=0.2)
    assert pool.total_bytes_allocated() - before < 200_000_000


@pytest.mark.parametrize(("responses", "value"), [("keep", 11_264), ("generate", 12_288)])
def test_rows_that_are_too_long_name_the_length_that_fits(chatml, responses, value):
    path = chatml.write([turns(f"{number}" + "Q" * 10_000, "A" * 500) for number in range(3)])
    settings = {"responses": responses, "max_new_tokens": 2048}
    with pytest.raises(Refusal) as refusal:
        chatml(path, max_length=4096, **settings)
    assert refusal.value.fix == f"Set data.max_length={value} to fit the 3 rows that are too long."
    summary = chatml(path, max_length=value, **settings).summary
    assert (summary["samples"], summary["truncated"]) == (3, 0)


def test_rows_that_are_cut_name_it_too_and_one_outlier_does_not_decide(chatml, caplog):
    chatml([turns(f"{number}", "A" * 1500) for number in range(9)] + [turns("Q", "A" * 9000)], max_length=512)
    assert "data.max_length=9216 to fit the 10 rows" in caplog.text and "=2048 for nine in ten" in caplog.text


def test_no_length_is_suggested_beyond_the_models_context(chatml):
    with pytest.raises(Refusal, match="the model's context is too short") as refusal:
        chatml([turns("Q" * 70_000, "A")])
    assert "Set data.max_length" not in str(refusal.value)
