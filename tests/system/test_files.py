import json

import pytest

from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import FORMAT, atomic, fingerprint, link, read_json, write_json


def test_a_write_that_fails_leaves_the_old_content_and_nothing_else(tmp_path):
    write_json(tmp_path / "a.json", {"value": 1})
    with pytest.raises(RuntimeError), atomic(tmp_path / "a.json") as temporary:
        temporary.write_text("{half")
        raise RuntimeError
    assert read_json(tmp_path / "a.json") == {"value": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_a_folder_is_replaced_whole_even_over_what_a_crash_left(tmp_path):
    for folder in ("result", "result.partial"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "old").touch()
    with atomic(tmp_path / "result") as temporary:
        temporary.mkdir()
        (temporary / "new").touch()
    assert [str(path.relative_to(tmp_path)) for path in sorted(tmp_path.rglob("*"))] == [
        "result",
        "result/new",
    ]


def test_a_link_survives_moving_its_folder(tmp_path):
    write_json(tmp_path / "run/drafts/1/config.json", {})
    link(tmp_path / "run/draft", tmp_path / "run/drafts/1")
    (tmp_path / "run").rename(tmp_path / "moved")
    assert (tmp_path / "moved/draft/config.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "damaged"), ("[]", "damaged"), ("{}", "damaged"), (json.dumps({"format": FORMAT + 1}), "Upgrade")],
)
def test_a_file_that_cannot_be_trusted_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(Refusal, match=f"a.json.*{message}"):
        read_json(tmp_path / "a.json")


def test_a_fingerprint_ignores_the_order_of_keys_but_not_of_items():
    assert fingerprint({"a": 1, "b": [1, 2]}) == fingerprint({"b": [1, 2], "a": 1})
    assert fingerprint({"a": 1, "b": [1, 2]}) != fingerprint({"a": 1, "b": [2, 1]})
