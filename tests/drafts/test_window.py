"""`draft.window`. `tests/evaluation` holds the replay against decoding, and `test_forward` the step."""

import json
from dataclasses import replace

import pytest
import torch

from eagle3pipe.drafts.eagle3.batch import find_rows
from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.drafts.eagle3.window import length_warning, window_for
from eagle3pipe.drafts.io.given import find_draft, planned_shape
from eagle3pipe.engine.serve_commands import serve_command
from eagle3pipe.pipeline.artifacts import Artifacts, training_inputs
from eagle3pipe.pipeline.preflight import context_of
from eagle3pipe.preflight.checks.drafts import check_window
from eagle3pipe.settings import Settings
from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.system.errors import Refusal
from tests.drafts.models import WIDTH, make_batch, make_llama, sliding
from tests.sglang.stored import as_published, save_draft
from tests.training.runs import Run, edit_json


@pytest.mark.parametrize("window", [1, 2, 5])
def test_each_draft_position_sees_the_states_of_its_own_window_and_no_others(window):
    model, after, count = make_llama(layer=sliding(window)), 12, 4
    states, ids = torch.randn(19, 3 * WIDTH, requires_grad=True), torch.arange(20)
    outputs = model(states, ids, torch.tensor([after]), count)[0]
    (gradient,) = torch.autograd.grad(outputs[0].sum(), states)
    assert gradient.any(1).nonzero().flatten().tolist() == list(range(after - window, after))
    in_company = model(states, ids, torch.tensor([1, after, 16]), count)[1]
    torch.testing.assert_close(in_company, outputs)


@pytest.mark.parametrize(("window", "position"), [(1, 0), (4, 0), (4, 3), (30, 1)])
def test_the_rows_that_read_a_token_are_those_whose_window_holds_it(window, position):
    rows = find_rows(make_batch([[0] * 9 + [1] * 4 + [0] * 7 + [1], [0, 1, 1, 1]]), 4).within(
        window, position
    )
    tokens, numbers = torch.arange(25), torch.arange(len(rows.at))[:, None]
    behind = rows.at[:, None] - tokens
    seen = (behind >= 0) & (behind + position < window) & ((rows.at[:, None] < 21) == (tokens < 21))
    assert torch.equal(seen, (tokens >= rows.start[:, None]) & (behind >= 0))
    assert torch.equal(seen, (numbers >= rows.first_reader) & (numbers < rows.end_reader))


@pytest.mark.parametrize(
    ("lengths", "window"), [([5, 9], 32), ([1000] * 9, 864), ([100] * 60 + [20_000] * 40, 16_992)]
)
def test_auto_leaves_some_of_the_training_tokens_beyond_the_window(lengths, window):
    assert window_for(lengths) == window


@pytest.fixture
def published(target, tmp_path):
    ours = save_draft(tmp_path / "ours", target, window=6)
    return as_published(ours, tmp_path / "published", target, [1, 3, 4]).path("config.json")


@pytest.mark.parametrize(
    ("change", "window"),
    [
        ({}, 6),
        ({"layer_types": None}, None),
        ({"layer_types": ["full_attention"]}, None),
        ({"model_type": "qwen2", "use_sliding_window": True}, 6),
        ({"model_type": "qwen2", "use_sliding_window": False}, None),
    ],
)
def test_a_window_is_read_where_vllm_reads_it(published, target, tmp_path, change, window):
    edit_json(published, lambda config: config.update(change))
    draft = find_draft(str(published.parent), tmp_path)
    assert draft.shape(target).window == draft.load(target).model.shape.window == window


def test_a_qwen3_layer_keeps_its_window_in_both_formats(target, tmp_path):
    shape = replace(shape_of(DraftSettings(), target), qk_norm=True, window=6)
    shape.write_config(target, [2, 4, 5], "float32", tmp_path / "config.json")
    configs = json.loads((tmp_path / "config.json").read_text()), shape.flat_config(target, "float32")
    assert [shape.read_shape(each, target).window for each in configs] == [6, 6]


@pytest.mark.parametrize(("asked", "window"), [("auto", 6), (9, 9), (None, None)])
def test_a_warm_start_keeps_its_window_unless_it_is_given_another(
    published, target, tmp_path, caplog, asked, window
):
    run = Run(tmp_path / "run", target, draft={"window": asked}, init_from=str(published.parent), max_steps=1)
    run.train()
    assert find_draft(str(run.export()), tmp_path).shape(target).window == window
    assert ("replaces its window of 6" in caplog.text) == (window != 6)
    assert training_inputs(run.job.train, run.job.draft, run.dir).get("draft.window") == asked


def test_a_window_that_cannot_be_is_refused_and_auto_never_is(published, target, tmp_path):
    def planned(start=None, **draft):
        return planned_shape(DraftSettings(**draft), TrainSettings(init_from=start), target, tmp_path, [90])

    mla = save_draft(tmp_path / "mla", target, kind="mla").source
    assert [each.window for each in (planned(), planned(kind="mla"), planned(mla))] == [96, None, None]
    for arguments, words in [
        ({"kind": "mla", "window": 64}, "draft.kind=mla asks for an MLA draft"),
        ({"start": mla, "window": 64}, "mla is an MLA draft"),
        ({"window": 2}, "Set draft.window to 3 or more"),
    ]:
        with pytest.raises(Refusal, match=words):
            planned(**arguments)
    edit_json(published, lambda config: config.update(sliding_window=0))
    with pytest.raises(Refusal, match="sliding_window=0"):
        planned(str(published.parent))


@pytest.mark.parametrize(
    ("window", "keys", "one_cache"),
    [
        (64, {}, True),
        (64, {"sliding_window": 4096, "use_sliding_window": False}, True),
        (None, {}, False),
        (64, {"layer_types": ["sliding_attention", "full_attention"]}, False),
        (64, {"linear_attn_config": {}}, False),
    ],
)
def test_only_a_target_of_one_kind_of_cache_is_served_without_the_hybrid_manager(
    target, tmp_path, window, keys, one_cache
):
    (tmp_path / "config.json").write_text(json.dumps(target.config | keys))
    shape, changed = (
        replace(shape_of(DraftSettings(), target), window=window),
        replace(target, folder=tmp_path),
    )
    speculation = shape.speculation(tmp_path, changed)
    command = serve_command(Settings(model={"path": target.path}), changed, speculation)
    assert command.count("--disable-hybrid-kv-cache-manager") == one_cache


@pytest.mark.parametrize(
    ("window", "trained", "served", "warns"),
    [
        (None, 500, 8192, True),
        (4096, 500, 8192, True),
        (512, 500, 8192, False),
        (None, 500, 1024, False),
        (None, None, 8192, False),
    ],
)
def test_only_attending_far_beyond_the_samples_is_warned_of(target, window, trained, served, warns):
    shape = replace(shape_of(DraftSettings(), target), window=window)
    assert bool(length_warning(shape, trained, served)) == warns


@pytest.mark.parametrize(
    ("draft", "flags", "fix"),
    [
        ({}, {}, None),
        ({"window": None}, {}, "draft.window=auto"),
        ({"kind": "mla"}, {}, "draft.kind=llama"),
        ({"window": None}, {"max_model_len": 64}, None),
    ],
)
def test_preflight_warns_with_the_fix_that_suits_the_draft(llama, tmp_path, draft, flags, fix):
    places = {"model": {"path": str(llama)}, "run": {"dir": str(tmp_path)}}
    settings = Settings(**places, draft=draft, engine={"flags": flags}, data={"max_length": 32})
    check = check_window(context_of(Artifacts(settings), ["train"]))
    assert (check.status, (fix or "") in check.fix) == ("warn" if fix else "pass", True)
