"""Logs that grow and rotate: which side a session is on, which rows are read, and how they were sampled."""

import gzip
import json
import random
import shutil
import threading

import pytest

from eagle3pipe.data.prompts import prepare_evaluation
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.evaluate import EvaluateSettings
from tests.data.examples import numbered, turns


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "at") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def sides(prepare, samples):
    """By the number in each sample's question."""
    found = {}
    for sample in samples:
        number = int(prepare.text(sample).casefold().partition("question ")[2].partition("<")[0])
        assert found.setdefault(number, sample.held_out) == sample.held_out
    return found


def prompts_of(prepare, samples, **settings):
    arguments = prepare.model, prepare.target, samples, prepare.folder()
    return prepare_evaluation(EvaluateSettings(**settings), DataSettings(), *arguments)


def is_about_a_tenth(samples):
    return 0.05 < samples.summary["held_out"] / len(samples) < 0.16


def test_no_session_changes_sides_when_a_log_goes_and_both_weeks_are_measured(chatml, tmp_path):
    write(tmp_path / "week1.jsonl", numbered(6000))
    write(tmp_path / "week2.jsonl", numbered(6000, start=6000))
    first = chatml(tmp_path)
    prompts = prompts_of(chatml, first)
    verdict = [prompt for prompt in prompts if prompt.id not in prompts.choosing()]
    assert (len(verdict), len(prompts.choosing())) == (256, 128)
    assert 100 < sum(prompt.source.endswith("week1.jsonl") for prompt in verdict) < 156

    (tmp_path / "week1.jsonl").unlink()
    write(tmp_path / "week3.jsonl", numbered(600, start=12000))
    second = chatml(tmp_path)
    assert set(first.ids(True)).isdisjoint(second.ids(False))
    assert set(first.ids(False)).isdisjoint(second.ids(True))
    later = prompts_of(chatml, second)
    assert (set(later.ids(True)) - later.choosing()).isdisjoint(prompts.choosing())


def test_sessions_that_go_on_stay_on_their_side(chatml):
    continued = [turns(f"Question {number}", f"Answer {number}", "Why?", "So.") for number in range(100)]
    assert sides(chatml, chatml(numbered(400) + continued)) == sides(chatml, chatml(numbered(400)))


def test_a_question_is_on_one_side_under_any_system_text_and_in_any_case(chatml):
    dated = [row | {"system": f"It is January {day}."} for day in (1, 2, 3) for row in numbered(100)]
    lower = [turns(f"question  {number}", "Other") for number in range(100)]
    assert sides(chatml, chatml(dated + lower)) == sides(chatml, chatml(numbered(100)))


def few_shot(number):
    return turns("Translate: one", "eins", "Translate: two", "zwei", f"Question {number}", "A")


@pytest.mark.parametrize(
    "row",
    [
        lambda number: turns("Hi!", "Hello.", f"Question {number}", "A"),
        lambda number: turns("hi", f"Hello, {number}.") | {"session_id": f"s{number}"},
        lambda number: turns("Servus", "Hello.", f"Question {number}", "A"),
        few_shot,
        lambda number: turns("Sum it up.", "A") | {"system": f"Document {number}"},
        lambda number: turns(f"Question {number}", "A") | {"session_id": f"project {number % 2}"},
        lambda number: turns(f"Question {number}", "A") | {"run_type": "llm", "session_id": number % 9},
    ],
    ids=["hi", "only hi", "another greeting", "few-shot", "in the system text", "projects", "LangSmith"],
)
def test_what_very_many_sessions_share_does_not_decide_their_side(chatml, row):
    assert is_about_a_tenth(chatml([row(number) for number in range(500)]))


def test_an_id_that_every_row_has_names_no_session(chatml):
    rows = [row | {"session_id": "default"} for row in numbered(100)]
    assert sides(chatml, chatml(rows)) == sides(chatml, chatml(numbered(100)))


def test_a_session_of_many_samples_gives_one_prompt(thinker):
    rows = [turns(f"Question {number}", "Hmm.</think>A", "Sure?", "Yes.") for number in range(40)]
    samples = thinker(rows, held_out=0.5)
    assert 2 * len(prompts_of(thinker, samples)) == samples.summary["held_out"]


def test_a_draw_reaches_new_logs_and_keeps_the_samples_that_survive(chatml):
    before = set(chatml(numbered(2000), max_samples=200).all_ids())
    after = chatml(numbered(1960, start=40), max_samples=200)
    assert len(before & set(after.all_ids())) > 190
    assert 70 < sum(sample.row > 2000 for sample in chatml(numbered(4000), max_samples=200)) < 130


def test_rotated_logs_are_read_oldest_first_and_other_files_are_named(chatml, tmp_path, caplog):
    names = ["log.jsonl-20270101.gz", "log.jsonl.2027-01-02", "log.jsonl.10.gz", "log.jsonl.2.gz"]
    names += ["log.jsonl.1", "log.jsonl"]
    for number, name in enumerate([*names, "log.jsonl.bak"]):
        write(tmp_path / name, numbered(2, start=2 * number))
    for path in (tmp_path, tmp_path / "log*"):
        caplog.clear()
        assert [sample.source for sample in chatml(path)][::2] == [str(tmp_path / name) for name in names]
        assert f"passes over 1 file: {tmp_path}/log.jsonl.bak" in caplog.text
    assert len(chatml(tmp_path / "log.jsonl")) == 2 and "passes over 5 files" in caplog.text


def test_a_log_is_read_while_it_is_written(chatml, tmp_path):
    path, done = tmp_path / "log.jsonl", threading.Event()
    write(path, numbered(500))

    def append():
        with path.open("a") as file:  # it is buffered, so the file mostly ends within a row
            for row in numbered(10**5, start=500):
                file.write(json.dumps(row) + "\n")
                if done.wait(0.0005):
                    return

    writer = threading.Thread(target=append)
    writer.start()
    try:
        samples = chatml(path, max_rejected=0.01)
    finally:
        done.set()
        writer.join()
    assert list(sides(chatml, samples)) == list(range(len(samples))) and len(samples) >= 500


@pytest.mark.parametrize(
    ("fields", "sampling", "days"),
    [
        ({}, [None, None], None),
        ({"temperature": 0.7, "ts": 1798761600}, [0.7, None], ["2027-01-01"] * 2),
        ({"sampling": {"temperature": 0, "top_p": 0.9}, "began": 1798761600.5}, [0, 0.9], ["2027-01-01"] * 2),
        ({"temperature": "0.6", "createdAt": "2027-01-02T10:00:00Z"}, [0.6, None], ["2027-01-02"] * 2),
        ({"generationConfig": {"topP": 0.5}, "timestamp": 1798761600000}, [None, 0.5], ["2027-01-01"] * 2),
        ({"temperature": "hot", "top_p": 7, "time": 0.3}, [None, None], None),
    ],
)
def test_the_prompts_know_how_and_when_most_rows_were_sampled(chatml, fields, sampling, days):
    path = chatml.write(
        [turns("Odd one", "A") | {"temperature": 1.5}] + [row | fields for row in numbered(40)]
    )
    samples = chatml(path)
    assert samples.summary["days"] == days
    for prompts in (prompts_of(chatml, samples), prompts_of(chatml, None, path=str(path))):
        assert prompts.summary["sampling"] == sampling


class Logs:
    """A folder of logs, and what a server and its administrator do to it."""

    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.histories = []
        self.names = 0

    def append(self):
        rows = []
        for _ in range(self.random.randrange(20, 60)):
            if self.random.random() < 0.6 or not self.histories:
                self.histories.append(["hi", "Hello."] if self.random.random() < 0.3 else [])
                number = len(self.histories) - 1
            else:
                number = self.random.randrange(len(self.histories))
            history = self.histories[number]
            history += [f"Question {number}", f"Answer {len(history)}"]
            if number % 3:
                rows.append(turns(*history))
            else:  # its client sums up the history
                shortened = [f"In short, {len(history)} turns. {history[-2]}", history[-1]]
                rows.append(turns(*shortened) | {"session_id": f"s{number}"})
        write(self.folder / "log.jsonl", rows)

    def rotate(self):
        for number in range(9, 0, -1):
            for path in self.folder.glob(f"log.jsonl.{number}*"):
                write(self.folder / f"log.jsonl.{number + 1}.gz", map(json.loads, self.lines(path)))
                path.unlink()
        for path in self.folder.glob("log.jsonl"):
            path.rename(self.folder / "log.jsonl.1")
        self.append()

    def lines(self, path):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            return list(file)

    def rename(self):
        path = self.random.choice(sorted(self.folder.iterdir()))
        self.names += 1
        suffix = ".jsonl.gz" if path.suffix == ".gz" else ".jsonl"
        shutil.move(path, self.folder / f"{self.random.choice('az')}{self.names}{suffix}")

    def delete(self):
        self.random.choice(sorted(self.folder.iterdir())).unlink()
        self.append()


@pytest.mark.parametrize("seed", range(6))
def test_under_any_appends_rotations_renames_and_deletions_sides_and_samples_stay(chatml, tmp_path, seed):
    """Shards hold samples by their ids, so a sample that keeps its id is not extracted again."""
    logs = Logs(tmp_path, seed)
    logs.append()
    known_sides, known_ids = {}, {}
    for _ in range(10):
        samples = chatml(tmp_path, held_out=0.3, max_samples=60 if seed % 2 else None)
        for number, side in sides(chatml, samples).items():
            assert known_sides.setdefault(number, side) == side
        for sample in samples:
            assert known_ids.setdefault(tuple(sample.input_ids), sample.id) == sample.id
        logs.random.choice([logs.append, logs.rotate, logs.rename, logs.delete])()
    assert set(known_sides.values()) == {True, False}
