import pytest

from eagle3pipe.system.redaction import hide, hide_in, printable


@pytest.mark.parametrize(
    "text",
    [
        "engine.env.HF_TOKEN=hunter2hunter2",
        "{'WANDB_API_KEY': 'hunter2hunter2'}",
        "https://me:hunter2hunter2@example.org/model",
        "engine.args=[--hf-token=hunter2hunter2]",
        "engine.args=[--hf-token,hunter2hunter2]",
        "vllm serve --api-key hunter2hunter2 --port 1",
        "notify.urls=[json://example.org/a, tgram://hunter2hunter2/1]",
        "+notify.url=tgram://hunter2hunter2/1",
        "notify.urls=[json://example.org/a,\n tgram://hunter2hunter2/1]",
    ],
)
def test_a_secret_is_hidden_however_it_is_spelled(text):
    assert "hunter2" not in hide(text)


def test_the_value_of_a_secret_variable_is_hidden_anywhere(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2hunter2")
    assert hide("401 for hunter2hunter2.") == "401 for ***."


def test_settings_lose_their_secrets_and_nothing_else():
    settings = {"env": {"HF_TOKEN": "x", "NCCL_DEBUG": "INFO"}, "args": ["--api-key", "y", "--seed", "1"]}
    assert hide_in(settings) == {
        "env": {"HF_TOKEN": "***", "NCCL_DEBUG": "INFO"},
        "args": ["--api-key", "***", "--seed", "1"],
    }


def test_ordinary_text_is_left_alone():
    text = "the last token: <|im_end|> at data.max_new_tokens=100000000, in http://127.0.0.1:4200/runs"
    assert hide(text) == text


def test_text_cannot_steer_a_terminal():
    assert printable("a\x1b[2J\x07\u202eb\tc\n") == "a\\x1b[2J\\x07\\u202eb\tc\n"
