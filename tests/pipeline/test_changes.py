"""A message about changed settings names what the user changed, and nothing that followed from it."""

import re
import shutil

import pytest

from eagle3pipe.pipeline.run import STAGE_TYPES
from tests import tiny
from tests.training.runs import edit_json

RECIPE = "+recipe=finetune"


@pytest.fixture
def reasons(caplog, monkeypatch):
    """What the log gives for running a stage again, without the stage's work."""

    def logged(job, stage, *overrides):
        record = (job.folder / "run.json").read_bytes()
        if stage == "train":  # the evaluation prompts depend on the start
            job.run(*overrides, "until=prepare")
            (job.folder / "run.json").write_bytes(record)
        caplog.clear()
        with (
            monkeypatch.context() as patch,
            job.but(*overrides).opened() as run,
            pytest.raises(pytest.skip.Exception),
        ):
            patch.setattr(STAGE_TYPES[stage], "work", lambda _: pytest.skip("far enough"))
            run.run_stage(stage)
        (job.folder / "run.json").write_bytes(record)
        return re.search(f"{stage} runs again, since (.*)[.]", caplog.text)[1].split(" and ")

    return logged


@pytest.mark.parametrize(
    ("stage", "change", "said"),
    [
        ("train", "train.epochs=3", "train.epochs changed from 2 to 3"),
        ("train", "train.optimizer=adamw", "train.optimizer changed from muon to adamw"),
        ("prepare", "data.max_length=100", "data.max_length changed from 128 to 100"),
        ("extract", "evaluate.temperature=0.7", "evaluate.temperature changed from null to 0.7"),
        ("extract", "model.layer_ids=[1,4,5]", "model.layer_ids changed from null to [1,4,5]"),
    ],
)
def test_one_changed_setting_is_the_only_one_named(copy, reasons, stage, change, said):
    assert reasons(copy, stage, change) == [said]


def test_a_later_stage_names_the_earlier_result(copy, reasons):
    assert reasons(copy, "train", "data.temperature=0.5") == ["the extracted states changed"]


def test_the_recipe_stands_for_all_that_it_sets_and_a_start_for_its_shape(copy, reasons):
    start = (copy.folder / "draft").resolve()
    chosen, said = f"train.init_from={start}", f"train.init_from changed from null to {start}"
    assert reasons(copy, "train", chosen) == [said]
    assert reasons(copy, "prepare", RECIPE, chosen)[0] == f"{RECIPE} was added"
    job = copy.but(RECIPE, "data.general_share=0")
    assert reasons(job, "train", chosen) == [f"{RECIPE} was added", said]
    assert reasons(job, "train", f"model.public_draft={start}") == [f"{RECIPE} was added"]


def test_a_start_that_the_recipe_filled_in_is_not_the_users_change(copy, reasons, tmp_path):
    first = (copy.folder / "draft").resolve()
    second = shutil.copytree(first, tmp_path / "second")
    edit_json(second / "config.json", lambda config: config.update(note="so that it is another draft"))
    job = copy.but(RECIPE, "data.general_share=0", "train.max_steps=1")
    job.run(f"model.public_draft={first}", "until=train")
    assert reasons(job, "train", f"model.public_draft={second}") == [
        f"model.public_draft changed from {first} to {second}"
    ]


def test_a_setting_that_an_edited_preset_changed_is_named(copy, reasons, tmp_path):
    edit_json(copy.folder / "defaults.json", lambda kept: kept["settings"].update({"train.seed": 7}))
    assert reasons(copy, "train") == ["train.seed changed from 0 to 7"]


def test_a_changed_file_is_named_by_its_path_and_an_entry_of_a_mix_by_its_field(job, reasons, tmp_path):
    first, second = (tiny.save_conversations(tmp_path / f"{n}.jsonl", 30, seed=n) for n in (1, 2))
    job = job.but("data.path=null", f"data.mix=[{{path:'{first}'}},{{path:'{second}'}}]")
    job.run("until=prepare")
    assert reasons(job, "prepare", "data.mix.1.weight=3") == ["data.mix.1.weight changed from 1.0 to 3.0"]
    tiny.save_conversations(second, 31)
    assert reasons(job, "prepare") == [f"the contents of {second} changed"]


def test_a_folder_of_the_first_release_names_no_setting_that_is_newer(stored, reasons):
    assert reasons(stored, "train", "train.epochs=3") == ["train.epochs changed from 2 to 3"]
    assert reasons(stored, "prepare", "data.max_samples=5") == ["data.max_samples changed from null to 5"]
