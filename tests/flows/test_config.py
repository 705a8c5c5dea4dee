import pytest

from eagle3pipe.system.errors import Refusal
from flows.config import load_settings
from flows.presets import presets

QUICK = "+model=smollm2_135m"


@pytest.mark.parametrize("name", presets("model"))
def test_a_preset_is_complete_with_or_without_the_plus(name):
    more = ["model.path=/models/mine"] if name == "custom" else []
    settings = load_settings([f"+model={name}", *more])
    assert settings == load_settings([f"model={name}", *more])
    assert settings.run_dir.parts[-2:] == ("runs", "mine" if more else name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], r"(?s)\+model=NAME.*kimi_k25.*smollm2_135m"),
        (["+model=kimi_k2"], r"Did you mean kimi_k25\?"),
        (["+model=shop"], r"add --config-dir DIR"),
        (["+model=custom"], r"model.path is not set"),
        ([QUICK, "train.lrr=1"], r"no setting train.lrr. Did you mean train.lr\?"),
        ([QUICK, "trian.lr=1"], r"Did you mean train.lr\?"),
        ([QUICK, "max_steps=1"], r"Did you mean train.max_steps\?"),
        ([QUICK, "retries.trian=1"], r"Did you mean train\?"),
        ([QUICK, "train.lr=-1", "until=done"], r"(?s)until=done.*'extract'.*train.lr=-1.*greater than 0"),
        ([QUICK, "preflight.waive=disk"], r"Write 'preflight.waive=\[disk\]'"),
        ([QUICK, "engine.idle_timeout=soon"], r"like 90s"),
        ([QUICK, "shards.disk_budget=lots"], r"shards.disk_budget=lots"),
        ([QUICK, "model.layer_ids=[1,2"], r"cannot be composed"),
        ([QUICK, "engine.urls=[node1:8000]"], r"like http://HOST:8000"),
        ([QUICK, "--multirun"], r"NAME=VALUE"),
        ([QUICK, "data=gsm8"], r"no data preset 'gsm8'. Did you mean gsm8k\?"),
        ([QUICK, "data=chats.jsonl"], r"write data.path=chats.jsonl"),
        ([QUICK, "evaluate=org/prompts"], r"write evaluate.path=org/prompts"),
        ([QUICK, "data=gsm8k,alpaca"], r"add --multirun"),
        ([QUICK, "train=fast"], r"holds several settings. Name one of them, such as train\."),
        ([QUICK, "data.mix=[a.jsonl]"], r"like \{path:a.jsonl\}"),
        ([QUICK, "evaluate.split=test"], r"a part of evaluate.path"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(overrides, message):
    with pytest.raises(Refusal, match=message):
        load_settings(overrides)


@pytest.mark.parametrize(
    "path", ["my data/a,b.jsonl", "data/*.{json,jsonl}", "it's=here.csv", "données.csv", "2024"]
)
def test_a_path_needs_no_second_quoting(path):
    assert load_settings([QUICK, f"data.path={path}"]).data.path == path


def test_sizes_and_durations_are_written_as_people_write_them():
    settings = load_settings(
        [QUICK, "shards.disk_budget=2TB", "engine.idle_timeout=24h", "timeouts.train=90m"]
    )
    assert settings.shards.disk_budget == 2 * 10**12
    assert (settings.engine.idle_timeout, settings.timeouts["train"]) == (86400, 5400)


def test_an_own_preset_without_hydras_first_line_is_told_so(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("data: {max_samples: 5}")
    with pytest.raises(Refusal, match=r"mine.yaml must begin with the line `# @package _global_`"):
        load_settings(["+model=mine"], tmp_path)


def test_an_own_preset_builds_on_a_bundled_one(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text(
        "# @package _global_\ndefaults: [kimi_k25, _self_]\ntrain: {lr: 0.5}\n"
    )
    settings = load_settings(["+model=mine"], tmp_path)
    assert (settings.train.lr, settings.engine.tensor_parallel_size, settings.model_name) == (0.5, 8, "mine")


def test_a_data_preset_replaces_the_dataset_and_keeps_the_models_limits():
    for name in ("data", "+data"):
        settings = load_settings([f"{name}=gsm8k", "evaluate=gsm8k", "+model=kimi_k25", "+recipe=finetune"])
        data, evaluate = settings.data, settings.evaluate
        assert (data.path, data.config, data.split, data.max_samples) == (
            "openai/gsm8k",
            "main",
            "train",
            20000,
        )
        assert (evaluate.config, evaluate.split, settings.model.temperature) == ("main", "test", 1)
    assert load_settings(["+model=kimi_k25", "data=bundled"]).data.path is None
    assert load_settings([QUICK, "data.split=test", "data=gsm8k"]).data.split == "test"
    assert load_settings([QUICK, "data={max_samples:4}"]).data.max_samples == 4


def test_ones_own_data_preset_is_found_and_a_shipped_one_replaces_a_mix(tmp_path):
    for group, text in {
        "data": "path: support.jsonl",
        "model": "# @package _global_\ndefaults: [smollm2_135m, _self_]\ndata: {mix: [{path: a.jsonl}]}",
    }.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(text)
    assert load_settings([QUICK, "data=mine"], tmp_path).data.path == "support.jsonl"
    (tmp_path / "data/gsm8k.yaml").write_text("path: own.jsonl\nmix: []")
    assert load_settings([QUICK, "data=gsm8k"], tmp_path).data.path == "own.jsonl"
    for name in presets("data"):
        assert load_settings(["+model=mine", f"data={name}"], tmp_path).data.mix == []
