import pytest

from eagle3pipe.system.errors import Refusal
from flows.cli import build_parser
from flows.config import load_settings
from tests.pipeline.runs import unpack

KIMI, PUBLIC = "+model=kimi_k25_nvfp4", "lightseekorg/kimi-k2.5-eagle3-mla"


def test_the_user_beats_the_recipe_and_the_recipe_beats_the_preset():
    tuned = load_settings(["recipe=finetune", KIMI])
    assert tuned == load_settings([KIMI, "+recipe=finetune"])
    assert (tuned.model.layer_ids, tuned.evaluate.baseline, tuned.train.nproc) == (None, None, 8)
    assert [tuned.train.peak_lr(width) for width in (576, 7168)] == pytest.approx([2.5e-3, 2e-5])
    assert load_settings(["train.lr=1e-4", KIMI, "+recipe=finetune"]).train.peak_lr(7168) == 1e-4
    assert load_settings(["train.ttt_steps=2", KIMI, "+recipe=finetune"]).train.ttt_steps == 2


@pytest.mark.parametrize(
    ("overrides", "length", "batch"),
    [
        (["+model=kimi_k25"], 32768, 262144),
        ([KIMI], 32768, 262144),
        ([KIMI, "data.max_length=4096", "train.batch_tokens=65536"], 4096, 65536),
        (["+model=custom", "model.path=any"], 32768, 8192),
        (["+model=smollm2_135m"], 512, 1024),
    ],
)
def test_the_recipe_takes_long_samples_in_a_batch_that_suits_the_model(overrides, length, batch):
    tuned = load_settings([*overrides, "+recipe=finetune"])
    assert (tuned.data.max_length, tuned.train.batch_tokens) == (length, batch)


def test_recipes_are_listed_and_ones_own_may_build_on_them(tmp_path):
    assert "\n  finetune  " in build_parser().format_help()
    with pytest.raises(Refusal, match=r"no recipe preset 'fine-tune'. Did you mean finetune\?"):
        load_settings([KIMI, "+recipe=fine-tune"])
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(own := "defaults: [finetune, _self_]\ntrain: {epochs: 7}")
    with pytest.raises(Refusal, match=r"recipe/mine.yaml must begin with"):
        load_settings([KIMI, "+recipe=mine"], tmp_path)
    (tmp_path / "recipe/mine.yaml").write_text(f"# @package _global_\n{own}")
    train = load_settings([KIMI, "+recipe=mine"], tmp_path).train
    assert (train.epochs, train.finetune, train.batch_tokens) == (7, True, 262144)


def test_only_a_baseline_that_the_user_did_not_name_is_optional():
    preset, named = (load_settings([KIMI, *more]).evaluate for more in ([], [f"evaluate.baseline={PUBLIC}"]))
    assert preset.baseline == named.baseline == PUBLIC
    assert preset.baseline_is_optional and not named.baseline_is_optional


def test_a_folder_of_the_first_release_gets_no_baseline_but_can_be_fine_tuned_in(tmp_path):
    unpack("format1.tar.xz", tmp_path)
    old = [KIMI, f"run.dir={tmp_path / 'run'}"]
    assert load_settings(old).evaluate.baseline is None
    tuned = load_settings([*old, "+recipe=finetune", "data.path=mine.jsonl"])
    assert (tuned.model.public_draft, tuned.data.general.path) == (PUBLIC, "mlabonne/open-perfectblend")
    assert load_settings([*old, "+recipe=finetune"]).data.general is None  # they are the data already


def test_a_folder_of_the_first_release_keeps_its_batch_unless_it_is_fine_tuned_in(tmp_path):
    unpack("format1.tar.xz", tmp_path)
    old = [KIMI, f"run.dir={tmp_path / 'run'}"]
    batches = [load_settings(each).train.batch_tokens for each in (old, [*old, "+recipe=finetune"], [KIMI])]
    assert batches == [65536, 262144, 262144]
