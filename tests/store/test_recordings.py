import json
import random
from array import array
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.store.recordings import RecordingFile
from eagle3pipe.system.errors import Refusal
from scripts.tools.recorder_process import recorded_rows


def write(path, rows):
    """Returns the file's size after each row."""
    file, sizes = RecordingFile(path), []
    for row in rows:
        file.append(row)
        sizes.append(path.stat().st_size)
    file.close(finish=True)
    return sizes


def tree_of_rows(seed, count):
    """Each row goes on from some part of an earlier one. Every third is text."""
    rng, sequences, rows = random.Random(seed), [[]], []
    for number in range(count):
        earlier = rng.choice(sequences)
        shared = rng.choice([len(earlier), rng.randint(0, len(earlier)), len(earlier) // 1024 * 1024])
        tokens = earlier[:shared] + rng.choices(range(160_000), k=rng.choice([2, 1024, 2500]))
        sequences.append(tokens)
        if number % 3 == 2:
            rows.append({"request": {"messages": [f"{id} é\ud83d" for id in tokens]}, "response": {}})
        else:
            start = rng.randint(1, len(tokens) - 1)
            rows.append(
                {"prompt_token_ids": array("I", tokens[:start]), "token_ids": array("I", tokens[start:])}
            )
    return rows


@given(st.integers(0, 1000), st.floats(0, 1))
def test_a_file_cut_anywhere_gives_exactly_the_rows_that_were_whole(tmp_path_factory, seed, share):
    path, rows = tmp_path_factory.mktemp("logs") / "a.recording.zst", tree_of_rows(seed, 12)
    sizes = write(path, rows)
    assert recorded_rows(path) == rows
    cut = int(share * path.stat().st_size)
    path.write_bytes(path.read_bytes()[:cut])
    assert recorded_rows(path) == rows[: sum(size <= cut for size in sizes)]


def test_a_file_grows_with_the_new_tokens_and_text_and_not_with_the_repeats(tmp_path):
    rng = random.Random(0)
    tokens = array("I", rng.choices(range(160_000), k=200_000))
    rows = [
        {"prompt_token_ids": tokens[: end - 9], "token_ids": tokens[end - 9 : end]}
        for end in range(2000, 200_001, 2000)
    ]
    assert write(tmp_path / "ids.recording.zst", rows)[-1] < 4 * len(tokens)
    system, *messages = (rng.randbytes(5000).hex() for _ in range(101))
    rows = [{"request": {"messages": messages[:end], "system": f"{end} {system}"}} for end in range(100)]
    assert write(tmp_path / "text.recording.zst", rows)[-1] < 1.3 * 5000 * 101


def test_the_first_format_stays_readable_also_when_unpacked(tmp_path):
    """The recorder wrote this file in front of vLLM and SmolLM2. It is never written anew."""
    packed = Path(__file__).with_name("format1.recording.zst")
    rows = recorded_rows(packed)
    first, second, first_text, second_text = rows
    history = first["prompt_token_ids"] + first["token_ids"]
    assert len(history) > 1024 and second["prompt_token_ids"][: len(history)] == history
    assert second_text["request"]["messages"][0] == first_text["request"]["messages"][0]
    with zstandard.open(packed) as content:
        (tmp_path / "a.recording").write_bytes(content.read())
    assert recorded_rows(tmp_path) == rows


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "a.recording").write_text('{"format": 2}\n')
    with pytest.raises(Refusal, match="Upgrade eagle3pipe"):
        recorded_rows(tmp_path)


@pytest.mark.parametrize(
    "line", [{"prefix": [2, 1], "new_ids": [1], "prompt_length": 1}, {"prefix": 0}, "text"]
)
def test_a_damaged_line_is_a_rejected_row(tmp_path, line):
    (tmp_path / "a.recording").write_text(f'{{"format": 1}}\n{json.dumps(line)}\n')
    assert [row.reason for row in recorded_rows(tmp_path)] == ["damaged recording"]


def test_a_damaged_end_costs_only_the_last_rows_and_a_wrong_checksum_stops_the_run(tmp_path):
    path, rows = tmp_path / "a.recording.zst", tree_of_rows(0, 60)
    sizes, whole = write(path, rows), path.read_bytes()
    path.write_bytes(whole[: sizes[-2] + 20] + bytes(len(whole)))
    *read, last = recorded_rows(path)
    assert last.reason == "damaged recording" and len(read) > 45 and read == rows[: len(read)]
    path.write_bytes(whole[:-4] + bytes(4))
    with pytest.raises(Refusal, match="checksum"):
        recorded_rows(path)
