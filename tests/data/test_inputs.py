import subprocess
import sys
from types import SimpleNamespace

import pytest

from eagle3pipe.data.inputs import evaluation_inputs, sample_inputs
from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.system.errors import Refusal


@pytest.fixture
def inputs(chatml, tmp_path):
    def of(path, **settings):
        data = DataSettings(path=str(path), **settings)
        Snapshot(tmp_path / "run").release()
        return sample_inputs(data, chatml.model, chatml.target, tmp_path / "run")

    return of


def test_inputs_cover_contents_and_not_paths(inputs, tmp_path):
    one, two = tmp_path / "one.jsonl", tmp_path / "two.jsonl"
    one.write_text("same")
    two.write_text("same")
    assert inputs(one) == inputs(two)
    two.write_text("other")
    assert [key for key, value in inputs(one).items() if value != inputs(two)[key]] == ["data.path contents"]
    first, second = (
        evaluation_inputs(EvaluateSettings(path=str(path)), tmp_path / "run") for path in (one, two)
    )
    assert first != second


def test_only_settings_that_decide_the_samples_are_inputs(inputs, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.touch()
    assert inputs(path) == inputs(path, max_rejected=1, temperature=1, top_p=0.5, seed=3, max_new_tokens=9)
    deciding = {"max_samples": 5, "max_length": 99, "responses": "keep", "held_out": 0.5, "max_held_out": 1}
    for key, value in (deciding | {"columns": {"prompt": "ask"}, "roles": {"me": "user"}}).items():
        assert inputs(path, **{key: value}) != inputs(path)


def test_data_that_stayed_on_another_machine_is_remembered(inputs, tmp_path, caplog):
    path = tmp_path / "rows.jsonl"
    with pytest.raises(Refusal, match="matches no file"):
        inputs(path)
    path.write_text("rows")
    before = inputs(path)
    path.unlink()
    assert inputs(path) == before and "not on this machine" in caplog.text


def test_a_hub_datasets_commit_is_asked_for_once(inputs, monkeypatch):
    commits = iter(["first", "second"])
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: SimpleNamespace(sha=next(commits)))
    assert [inputs("owner/chats")["data.path contents"] for _ in range(2)] == ["owner/chats@first"] * 2


def test_cheap_questions_import_no_heavy_library():
    code = "import sys, eagle3pipe.data.inputs, eagle3pipe.data.prepare; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "datasets", "pyarrow"} & set(loaded.split())
