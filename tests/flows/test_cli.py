"""What the command line prints without running anything."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from eagle3pipe.preflight.findings import CheckResult
from flows import usage
from flows.cli import main
from flows.config import load_settings, public_argument, sweep
from flows.console import show_checks
from flows.presets import GROUPS, presets

KIMI = ["+model=kimi_k25", "+recipe=finetune", "data=gsm8k"]


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        shown = capsys.readouterr()
        assert ended.value.code == status, shown.err
        return shown.err if status else shown.out

    return command


@pytest.mark.parametrize("command", [[], ["train"], ["evaluate"]])
def test_the_version_is_the_packages(printed, command):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert printed(*command, "--version") == f"eagle3pipe {project['version']}\n"


def test_cfg_prints_settings_that_work_as_a_preset_and_creates_nothing(printed, tmp_path):
    text = printed("train", *KIMI, "--cfg", "job", "train.lr=1e-5", "--resolve")
    assert not list(tmp_path.iterdir())
    assert yaml.safe_load(text)["train"]["lr"] == 1e-5
    (tmp_path / "model").mkdir()
    (tmp_path / "model/kimi_k25_saved.yaml").write_text(text)
    again = printed("train", "--config-dir", ".", "+model=kimi_k25_saved", "-c", "job")
    assert again == text.replace("name: kimi_k25", "name: kimi_k25_saved")


def test_cfg_prints_a_part_for_each_run_of_a_sweep(printed):
    text = printed("train", "-m", *KIMI, "data=alpaca,ultrachat", "-c", "job", "-p", "data")
    assert [each["split"] for each in yaml.safe_load_all(text)] == [None, "train_sft"]
    assert yaml.safe_load(printed("evaluate", "a/b", *KIMI, "-c", "job", "-p", "train.nproc")) == 8
    assert "Did you mean train?" in printed("train", *KIMI, "-c", "job", "-p", "trian", status=2)
    assert "Add --cfg job" in printed("train", *KIMI, "-p", "train", status=2)


def test_cfg_shows_no_secret(printed):
    secrets = "engine.env.HF_TOKEN=hunter2hunter2", "notify.urls=[json://host/hunter2hunter2]"
    text = printed("train", *KIMI, *secrets, "--cfg", "job")
    assert "HF_TOKEN" in text and "hunter2" not in text


@pytest.mark.parametrize(
    "override",
    [
        "engine.env.OPENAI_APIKEY=hunter2",
        "++hardware.env.pw=hunter2",
        "engine={env:{A:hunter2}}",
        "engine.env={A:1},{A:hunter2}",
        "engine.flags.api_key=[a,hunter2]",
        "engine.args=[--api-key,a,hunter2]",
        "engine.args=[--dtype,auto,'--hf-tok=hunter2']",
        "engine.args=[--dtype,auto,'--api-key hunter2']",
        "engine.args=[--api-key,-hunter2]",
        "engine.args=[--seed,1],[--api-key,hunter2]",
        "engine.env.RESULT_BACKEND=redis://:hunter2@host",
        "engine.urls=[http://host:1/hunter2/v1]",
        "engine.answer_urls=['http://host/?key=hunter2']",
        "notify.urls=[tgram://hunter2/1?a=b]",
    ],
)
def test_an_override_that_may_hold_a_secret_is_hidden_however_it_is_spelled(override):
    assert public_argument(override) == f"{override.partition('=')[0]}=***"
    for each in sweep(["+model=smollm2_135m", override]):
        assert "hunter2" not in str(load_settings(each).public())


def test_a_deployment_takes_a_secret_only_from_the_environment(printed):
    said = printed("deploy", *KIMI, "engine.env.APIKEY=hunter2", status=2)
    assert "engine.env.APIKEY=***" in said and "hunter2" not in said
    safe = ["engine.env.APIKEY=${oc.env:APIKEY}", "engine.urls=[http://a:1/v1]", "hardware=sm120x8", "-m"]
    assert list(map(public_argument, safe)) == safe


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_the_help_lists_presets_and_settings_and_examples_that_work(printed, command):
    text = printed(command, "--help")
    assert all(f"\n  {name} " in text for group in GROUPS for name in presets(group))
    assert all(setting in text for setting in usage.COMMON[command])
    assert load_settings(["+model=custom", *usage.COMMON[command]]).data.max_samples == 20000
    examples = re.findall(r"^  eagle3pipe (.*)", text, re.MULTILINE)
    assert examples and all("model:" in printed(*shlex.split(each), "--cfg", "job") for each in examples)


def test_preflight_leads_with_warnings_and_the_plan_and_only_names_the_rest(capsys):
    passed = [CheckResult(f"check{number}", "pass", "All is well.") for number in range(30)]
    plan, warning = (
        CheckResult("plan", "pass", "Two loads.\nFive hours."),
        CheckResult("window", "warn", "Wide.", "Set it."),
    )
    show_checks(
        [
            *passed,
            CheckResult("gpus", "skip", "No card."),
            plan,
            warning,
            CheckResult("disk", "fail", "Full."),
        ]
    )
    lines = [line.strip() for line in capsys.readouterr().out.splitlines() if line]
    assert lines[:6] == ["Warning (window):", "Wide.", "Fix: Set it.", "Plan:", "Two loads.", "Five hours."]
    assert lines[6] == "Checks that failed: disk." and lines[7].endswith("check28, check29.")
    assert lines[8] == "Checks that were skipped: gpus." and len(lines) == 10


def test_without_a_plan_the_sizes_are_only_named(capsys):
    show_checks([CheckResult(name, "skip", "It needs `model`.") for name in ("plan", "disk")])
    assert capsys.readouterr().out.strip().startswith("Checks that were skipped: plan, disk.")
