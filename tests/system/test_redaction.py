import pytest

from eagle3pipe.system.errors import one_line
from eagle3pipe.system.redaction import as_quote, hide, printable, storable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://host:8000/hunter2/v1 refuses", "http://host:8000/*** refuses"),
        ("at https://host?key=hunter2.", "at https://host/***."),
        ("for url 'http://host/api?key=hunter2/flows/'", "for url 'http://host/***'"),
        ("https://me:hunter2@host", "https://***@host"),
        ("https://me:hunter2/x@host", "https://***"),
        ("[http://[::1]:1/a@hunter2,http://b:2]", "[http://[::1]:1/***,http://b:2]"),
        ("tgram://hunter2/1", "tgram://***"),
        ("https://huggingface.co/a/b?token=hunter2", "https://huggingface.co/***"),
    ],
)
def test_an_address_keeps_only_its_host_and_port(text, shown):
    assert hide(text) == hide(shown) == shown


def test_ordinary_text_is_left_alone(monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "production")
    text = "the last token: /production/run, http://127.0.0.1:4200/v2/runs/flow-run/1-a, http://host/v1."
    assert hide(text) == text


def test_a_quote_is_not_stored_even_if_it_has_our_marks_or_is_cut_short():
    message = f"Found {as_quote('« a » secret')} in line 3."
    assert storable(message) == "Found «…» in line 3."
    assert storable(one_line(message, 20)) == "Found «…»"


def test_text_cannot_steer_a_terminal():
    assert printable("a\x1b[2J\x07\u202eb\tc\n") == "a\\x1b[2J\\x07\\u202eb\tc\n"
