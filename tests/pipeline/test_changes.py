"""A message about changed settings names what the user changed, and nothing that followed from it."""

import pytest
import yaml

from eagle3pipe.pipeline.changes import SET_BY_RECIPE, changed_by_user
from eagle3pipe.pipeline.reruns import SETTINGS, reasons_to_rerun, settings_to_note
from eagle3pipe.pipeline.stages import STAGE_TYPES
from flows.presets import CONF
from tests import tiny

RECIPE = "+recipe=finetune"


def reasons(job, stage, *overrides):
    """Without the stage's work."""
    with job.but(*overrides).opened() as run:
        at = run.artifacts
        now = STAGE_TYPES[stage](at).inputs() | {SETTINGS: settings_to_note(stage, at)}
        return reasons_to_rerun(stage, run.entries[stage].inputs, now)


@pytest.mark.parametrize(
    ("stage", "change", "said"),
    [
        ("train", "train.epochs=3", "train.epochs changed from 2 to 3"),
        ("train", "train.optimizer=adamw", "train.optimizer changed from muon to adamw"),
        ("prepare", "data.max_length=100", "data.max_length changed from 128 to 100"),
        ("extract", "evaluate.temperature=0.7", "evaluate.temperature changed from 0.0 to 0.7"),
        ("extract", "model.layer_ids=[1,4,5]", "model.layer_ids changed from null to [1,4,5]"),
    ],
)
def test_one_changed_setting_is_the_only_one_named(copy, stage, change, said):
    assert reasons(copy, stage, change) == [said]


def test_a_later_stage_names_the_earlier_result(copy):
    assert reasons(copy, "train", "data.temperature=0.5") == ["the extracted training samples changed"]


def test_the_recipe_stands_for_all_that_it_sets_and_a_start_for_its_shape(copy):
    start = (copy.folder / "draft").resolve()
    chosen, said = f"train.init_from={start}", f"train.init_from changed from null to {start}"
    assert reasons(copy, "train", chosen) == [said]
    assert reasons(copy, "prepare", RECIPE, chosen) == [f"{RECIPE} was added"]
    job = copy.but(RECIPE, "data.general_share=0")
    assert reasons(job, "train", chosen) == [f"{RECIPE} was added", said]
    assert reasons(job, "train", f"model.public_draft={start}") == [f"{RECIPE} was added"]
    assert reasons(job, "extract", chosen) == [f"{RECIPE} was added"]


def test_a_start_that_the_recipe_filled_in_is_not_the_users_change():
    def tuning(start):
        names = "model.public_draft", "train.init_from", "evaluate.baseline"
        return {"train.finetune": True} | dict.fromkeys(names, start)

    measuring = {"train.finetune": True, "model.public_draft": "a/b", "evaluate.baseline": None}
    assert changed_by_user(measuring, tuning("a/b"), ["evaluate.baseline"]) == {}
    assert changed_by_user(tuning("a/b"), measuring, ["evaluate.baseline"]) == {}
    assert changed_by_user(tuning("a/b"), tuning("c/d"), tuning("")) == {"model.public_draft": ("a/b", "c/d")}


def test_the_list_of_what_the_recipe_sets_is_complete():
    contents = [yaml.safe_load(path.read_text()) for path in (CONF / "recipe").rglob("finetune*/*.yaml")]
    contents.append(yaml.safe_load((CONF / "recipe/finetune.yaml").read_text()))
    sections = [(name, keys) for each in contents for name, keys in each.items() if name != "defaults"]
    assert {f"{name}.{key}" for name, keys in sections for key in keys} == SET_BY_RECIPE


def test_a_changed_file_is_named_by_its_path_and_an_entry_of_a_mix_by_its_field(job, tmp_path):
    first, second = (tiny.save_conversations(tmp_path / f"{n}.jsonl", 30, seed=n) for n in (1, 2))
    job = job.but("data.path=null", f"data.mix=[{{path:'{first}'}},{{path:'{second}'}}]")
    job.run("until=prepare")
    assert reasons(job, "prepare", "data.mix.1.weight=3") == ["data.mix.1.weight changed from 1.0 to 3.0"]
    tiny.save_conversations(second, 31)
    assert reasons(job, "prepare") == [f"the contents of {second} changed"]


def test_a_folder_of_the_first_release_names_no_setting_that_is_newer(stored):
    assert reasons(stored, "train", "train.epochs=3") == ["train.epochs changed from 2 to 3"]
    assert reasons(stored, "prepare", "data.max_samples=5") == ["data.max_samples changed from null to 5"]
