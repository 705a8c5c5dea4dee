import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.data.prepare import preview
from eagle3pipe.data.readers.sources import estimate_rows
from eagle3pipe.data.readers.text_formats import read_csv, read_json_rows
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.system.errors import Refusal
from tests.data.examples import PAIRS, ROWS, alarm, numbered, tokens, turns

LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "response"), pairs=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows([header, *pairs])
    return text.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "lines.json": LINES,
    "no extension": LINES,
    "[1].JSONL": LINES,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "other columns.json": json.dumps([{"from": "a book"} | row for row in ROWS], indent=2),
    "spread objects.json": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "envelope.json": json.dumps({"version": 1, "data": ROWS}),
    "spread envelope.json": json.dumps({"data": ROWS}, indent=2),
    "bare lists.jsonl": "".join(json.dumps(turns(*pair)["messages"]) + "\n" for pair in PAIRS),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "rows.csv.xz": lzma.compress(table().encode()),
    "two frames.jsonl.zst": zstd(LINES[:50]) + zstd(LINES[50:]),
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "quoted.csv": table("|", quoting=csv.QUOTE_ALL),
    "spreadsheet.csv": ("Quiz, first export\n\n" + table(";", ("PROMPT ", "Response")) + ";\n").encode(
        "utf-8-sig"
    ),
    "unicode text.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "joined.csv": table(pairs=PAIRS[:1]) + table(pairs=PAIRS[1:]),
    "indexed.csv": table(
        header=("", "prompt", "response"), pairs=[(n, *pair) for n, pair in enumerate(PAIRS)]
    ),
    "messages.csv": table(header=["messages"], pairs=[[json.dumps(turns(*p)["messages"])] for p in PAIRS]),
}


@pytest.fixture(scope="module")
def clean(chatml):
    return tokens(chatml([turns(*pair) for pair in PAIRS]))


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(chatml, clean, tmp_path, name):
    assert tokens(chatml(save(tmp_path / name, SAVED[name]), max_rejected=0)) == clean


UNREADABLE = {
    "empty.jsonl": ("", "holds no rows"),
    "header.csv": ("prompt,response\n", "holds no rows"),
    "headless.csv": ("Why?,Because.\n", r"data\.columns\.prompt"),
    "one message a line.csv": ("chat_id,role,text\n1,user,Why?\n1,assistant,Because.\n", r"data\.columns"),
    "fenced.json": (f"```json\n{json.dumps(ROWS, indent=2)}\n```", "not JSON above its data: «'```json'»"),
    "twice.csv": ("prompt,Prompt\na,b\n", "two columns named «'prompt'»"),
    "cut.json": (json.dumps(ROWS, indent=2)[:-30], "not valid JSON at line 12"),
    "unclosed.json": (json.dumps(ROWS)[:-1], "not valid JSON"),
    "deep.json": ("[" * 100_000, "over 64 levels"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "is whole"),
    "cut.jsonl.zst": (zstd(LINES)[:-20], "is whole"),
    "text.parquet": (LINES, "what its name says"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "sheet.xlsx": (b"PK", "Save it as CSV"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_refused_with_its_cause(chatml, tmp_path, name):
    content, cause = UNREADABLE[name]
    with pytest.raises(Refusal, match=cause):
        chatml(save(tmp_path / name, content))


@pytest.mark.parametrize("name", ["missing.jsonl", "data/missing.jsonl", "/no/where", "*.nothing"])
def test_a_missing_path_is_not_taken_for_a_hub_dataset(chatml, name):
    with pytest.raises(Refusal, match="matches no file or folder"):
        chatml(name)


def test_csv_rows_that_could_be_misread_are_rejected_by_line(chatml, tmp_path):
    text = (
        'prompt,response\n"two\nlines",fine\none, too,many\ncafé,legacy\nshort\n"stray"quote,x\nlast,fine\n'
    )
    samples = chatml(save(tmp_path / "rows.csv", text.encode("cp1252")))
    assert [sample.row for sample in samples] == [2, 8]
    assert [(entry["line"], entry["reason"]) for entry in chatml.rejected()] == [
        *((4, "broken CSV"), (5, "not UTF-8"), (6, "broken CSV"), (7, "broken CSV"))
    ]


def test_every_line_that_a_stray_quote_swallows_counts_as_rejected(chatml, tmp_path):
    path = save(tmp_path / "rows.tsv", 'prompt\tresponse\na\tA\n"b\tB\nc\tC\nd\tD\n')
    assert [sample.row for sample in chatml(path)] == [2]
    assert [entry["line"] for entry in chatml.rejected()] == [3, 4, 5]


@pytest.mark.parametrize("first", ['{"prompt": "cut', "Export of Monday", "[info] export", '{"a": 1,}'])
def test_a_broken_first_line_costs_only_that_line(chatml, clean, tmp_path, first):
    assert tokens(chatml(save(tmp_path / "rows.jsonl", f"{first}\n\n{LINES}"))) == clean
    assert [entry["line"] for entry in chatml.rejected()] == [1]


texts = st.text(st.sampled_from('ab ,;|\t"\\[]{}\né\u2028'), min_size=1, max_size=12).filter(str.strip)
pairs = st.lists(st.tuples(texts, texts), min_size=1, max_size=5)


@given(pairs, st.sampled_from([None, 0, 2]), st.booleans(), st.sampled_from([0, 65_500, 200_000]))
def test_json_rows_survive_any_layout_and_block_boundary(pairs, indent, as_array, padding):
    rows = [{"pad": "x" * padding}] + [{"prompt": prompt, "response": answer} for prompt, answer in pairs]
    dump = json.JSONEncoder(indent=indent, ensure_ascii=False).encode
    text = dump(rows) if as_array else "\n".join(map(dump, rows))
    read = list(read_json_rows(io.StringIO(text), "file"))
    assert [(row.number, json.loads(row.content)) for row in read] == list(enumerate(rows, 1))


@given(pairs, st.sampled_from(",;\t|"), st.sampled_from(["", "A title\n", "Prompt\n\n"]))
def test_csv_cells_survive_any_separator_and_title(pairs, separator, title):
    read = read_csv(io.StringIO(title + table(separator, pairs=pairs)), "file", ",", [])
    assert [(row.content["prompt"], row.content["response"]) for row in read] == pairs


@pytest.mark.parametrize(
    ("name", "write"),
    [("t.parquet", pyarrow.parquet.write_table), ("t.arrow", pyarrow.feather.write_feather)],
)
def test_tables_do_not_show_the_null_keys_that_they_add(thinker, tmp_path, name, write):
    rows = [alarm("noon"), alarm("noon")]
    rows[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"label": "work"}
    write(pyarrow.Table.from_pylist(rows), tmp_path / name)
    assert tokens(thinker(tmp_path / name)) == tokens(thinker(rows))
    assert estimate_rows(Source(path=str(tmp_path / name)), "data.path") == 2


def test_folders_and_globs_are_read_in_natural_order(chatml, clean, tmp_path):
    folder = tmp_path / "data"
    save(folder / "part2.csv", table(pairs=PAIRS[:1]))
    save(folder / "part10.jsonl", json.dumps(ROWS[1]))
    save(folder / "rest" / "part1.json", json.dumps(ROWS[2:]))
    for name in ("README.md", ".hidden.jsonl", "dataset_info.json"):
        save(folder / name, json.dumps(turns("not", "data")))
    assert tokens(chatml(folder)) == tokens(chatml(folder / "**")) == clean
    assert tokens(chatml(folder / "part*")) == clean[:2]


@pytest.fixture
def datasets_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def test_training_on_a_folders_test_file_gets_a_warning(chatml, clean, tmp_path, caplog, datasets_offline):
    save(tmp_path / "test" / "train.jsonl", LINES)
    save(tmp_path / "test" / "latest.jsonl", LINES)
    chatml(tmp_path / "test")
    assert not caplog.text
    save(tmp_path / "test" / "test-00000.jsonl", json.dumps({"prompt": "Q", "response": "A"}))
    chatml(tmp_path / "test")
    assert "test-00000.jsonl" in caplog.text and "data.split=train" in caplog.text
    assert tokens(chatml(tmp_path / "test", split="train")) == clean


def test_a_saved_dataset_of_tokens_keeps_its_row_numbers_across_parts(chatml, tmp_path):
    import datasets

    rows = [{"input_ids": [9, 8, number, 2], "loss_mask": [0, 0, 1, 1], "seq_len": 4} for number in range(6)]
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(tmp_path / "tokens", num_shards=3)
    samples = chatml(tmp_path / "tokens")
    assert tokens(samples) == [(row["input_ids"], row["loss_mask"]) for row in rows]
    assert [sample.row for sample in samples] == [1, 2, 3, 4, 5, 6]
    assert [sample.input_ids for sample in chatml(tmp_path / "tokens", responses="generate")] == [[9, 8]]

    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk(tmp_path / "splits")
    assert (len(chatml(tmp_path / "splits")), len(chatml(tmp_path / "splits", split="test"))) == (6, 1)
    with pytest.raises(Refusal, match="no split dev, only test, train"):
        chatml(tmp_path / "splits", split="dev")


def test_fields_that_datasets_stores_as_json_are_parsed(chatml, clean, tmp_path):
    import datasets

    message = {"role": datasets.Value("string"), "content": datasets.Json()}
    rows = [turns([{"type": "text", "text": prompt}], [answer]) for prompt, answer in PAIRS]
    rows[0] = turns(*PAIRS[0])
    dataset = datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(message)))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "rows.parquet")
    assert tokens(chatml(tmp_path / "saved")) == tokens(chatml(tmp_path / "rows.parquet")) == clean


def test_a_single_row_is_not_taken_for_an_envelope(chatml, clean):
    assert tokens(chatml([ROWS[0] | {"examples": ROWS[1:]}])) == clean[:1]


CARD = """---
configs:
- config_name: quiz
  data_files:
  - {split: train, path: quiz.parquet}
  - {split: extra, path: other.parquet}
- config_name: other
  data_files: other.parquet
---
"""


def test_a_dataset_repository_is_streamed_by_configuration_and_split(
    chatml, clean, tmp_path, datasets_offline
):
    folder = save(tmp_path / "repository" / "README.md", CARD).parent
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "quiz.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:1]), folder / "other.parquet")
    assert tokens(chatml(folder, config="quiz")) == clean
    assert tokens(chatml(folder, config="quiz", split="extra")) == clean[:1]
    assert estimate_rows(Source(path=str(folder), config="quiz"), "data.path") is None
    with pytest.raises(Refusal, match=r"absent.*data\.config"):
        chatml(folder, config="absent")


def test_evaluation_prompts_need_no_train_split(chatml, tmp_path, datasets_offline):
    save(tmp_path / "quiz" / "test.jsonl", LINES)
    save(tmp_path / "quiz" / "validation.jsonl", json.dumps(ROWS[0]))
    prompts = Source(path=str(tmp_path / "quiz"), config="default")
    assert preview(DataSettings(), chatml.model, chatml.target, chatml.run_dir, 10, prompts).rows == len(ROWS)


def test_a_mix_is_in_proportion_until_a_source_runs_out(chatml):
    large = chatml.write(numbered(100))
    small = chatml.write([{"ask": f"Other {number}", "output": "A"} for number in range(15)])
    mix = [{"path": str(large), "weight": 3}, {"path": str(small), "columns": {"prompt": "ask"}}]
    sources = [sample.source for sample in chatml(None, mix=mix, max_samples=100)]
    assert (sources[:40].count(str(small)), sources.count(str(small)), len(sources)) == (10, 15, 100)
    with pytest.raises(ValueError, match="both set"):
        DataSettings(path="file", mix=mix)
    with pytest.raises(ValueError, match="in its entries"):
        DataSettings(split="test", mix=mix)


def test_the_rows_of_a_large_file_are_estimated_from_its_start(tmp_path):
    path = save(tmp_path / "large.jsonl", (json.dumps(turns("Q" * 1000, "A")) + "\n") * 10_000)
    assert estimate_rows(Source(path=str(path)), "data.path") == pytest.approx(10_000, rel=0.03)
