"""A release may change a default or add a setting, and a run folder is none the wiser."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from eagle3pipe.settings import Settings
from eagle3pipe.settings.effects import FIELDS, NEUTRAL, settings_affecting
from eagle3pipe.settings.fields import RESOLVED, Affects
from eagle3pipe.system.files import read_json, write_json
from flows import defaults
from flows.config import load_settings, newer_defaults
from flows.defaults import keep_defaults
from tests.pipeline.runs import Job

ROOT = Path(__file__).parents[2]
REMAINING = """
import json, sys
from pathlib import Path
from tests.pipeline.runs import Job
job = Job(Path(sys.argv[1]), *sys.argv[2:])
with job.opened() as run:
    chosen = [run.settings.train.warmup, run.settings.data.seed, run.settings.draft.layers]
    print(json.dumps([run.remaining_stages(run.done_by_stage()), *chosen]))
"""


@pytest.fixture
def later_release(tmp_path):
    """This code with a default of the schema changed, one of a preset, and a new setting that is on."""
    root = tmp_path / "release"
    for part in ("src", "flows", "conf"):
        shutil.copytree(ROOT / part, root / part, ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in [
        ("src/eagle3pipe/settings/train.py", "Field(0.02, ge=0", "Field(0.5, ge=0"),
        (
            "src/eagle3pipe/settings/train.py",
            "    norm_output:",
            "    layers: Annotated[int | None, Affects.WEIGHTS, Neutral(None)] = 8\n    norm_output:",
        ),
        ("conf/model/custom.yaml", "model:", "data: {seed: 7, temperature: 1}\nmodel:"),
    ]:
        assert old in (root / name).read_text()
        (root / name).write_text((root / name).read_text().replace(old, new))

    def ask(job):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [root / "src", root, ROOT]))}
        command = [sys.executable, "-c", REMAINING, job.folder, *job.overrides]
        return json.loads(subprocess.check_output(command, env=env))

    return ask


def test_only_a_new_folder_gets_a_later_releases_defaults(later_release, stored, tmp_path):
    """The stored folder is first as its own release left it, and then as this one does."""
    ours = Job(shutil.copytree(stored.folder, tmp_path / "ours", symlinks=True), *stored.overrides)
    ours = ours.but("draft.norm_before_residual=true", "draft.window=null")  # as its draft was trained
    (ours.folder / "settings.json").unlink()
    assert ours.run() == []
    assert later_release(stored) == later_release(ours) == [[], 0.02, 0, None]
    assert later_release(ours.but("draft.layers=8")) == [["train", "export", "evaluate"], 0.02, 0, 8]
    assert later_release(Job(tmp_path / "new", *stored.overrides))[1:] == [0.5, 7, 8]


def test_ones_own_preset_may_change_while_the_bundled_one_beneath_it_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "CONF", shutil.copytree(ROOT / "conf", tmp_path / "conf"))
    bundled, own = tmp_path / "conf/model/smollm2_135m.yaml", tmp_path / "own/model/mine.yaml"
    own.parent.mkdir(parents=True)
    own.write_text("# @package _global_\ndefaults: [smollm2_135m, _self_]\ntrain: {lr: 0.5}\n")
    command = ["+model=mine", f"run.dir={tmp_path / 'run'}"], tmp_path / "own"
    keep_defaults(load_settings(*command).run_dir)
    bundled.write_text(bundled.read_text().replace("mlp_size: 512", "mlp_size: 64"))
    assert load_settings(*command).draft.mlp_size == 64  # nothing was made yet
    keep_defaults(tmp_path / "run")
    write_json(tmp_path / "run/samples/first/summary.json", {})
    own.write_text(own.read_text().replace("0.5", "0.25"))
    bundled.write_text(bundled.read_text().replace("epochs: 3", "epochs: 9"))
    settings = load_settings(*command)
    assert (settings.train.lr, settings.train.epochs) == (0.25, 3)
    assert newer_defaults(*command, settings) == ["train.epochs=9"]


def test_every_setting_that_may_decide_a_result_says_so_or_is_known_not_to():
    harmless = {
        "data": ["max_rejected"],
        "draft": [],
        "evaluate": [],
        "model": ["name"],
        "train": ["micro_batch_tokens", "max_skipped_steps", "checkpoint_every", "keep_checkpoints"],
    }
    harmless["train"] += ["nproc", "devices", "nnodes", "rendezvous"]
    for section, names in harmless.items():
        fields = Settings.model_fields[section].annotation.model_fields
        assert {name for name in fields if f"{section}.{name}" not in settings_affecting(Affects)} == set(
            names
        )


def test_an_input_that_came_after_format_1_has_a_neutral_value():
    released = read_json(ROOT / "src/eagle3pipe/store/defaults_of_format_1.json")["settings"]
    in_ids = set(Affects) - {Affects.EVALUATION_ANSWERS, Affects.SCORES}
    by_value = {name for name in settings_affecting(in_ids) if RESOLVED not in FIELDS[name].metadata}
    assert by_value - released.keys() <= NEUTRAL.keys()


def test_a_secret_in_a_preset_stays_out_of_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "CONF", shutil.copytree(ROOT / "conf", tmp_path / "conf"))
    (tmp_path / "conf/model/private.yaml").write_text("engine: {env: {HF_TOKEN: hunter2-and-more}}")
    keep_defaults(tmp_path)
    kept = read_json(tmp_path / "defaults.json")["conf"]
    assert kept.keys() == {str(path.relative_to(ROOT / "conf")) for path in ROOT.glob("conf/**/*.yaml")}
