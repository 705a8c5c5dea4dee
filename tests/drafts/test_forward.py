from dataclasses import replace

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from eagle3pipe.drafts.eagle3.batch import find_rows
from eagle3pipe.drafts.ops import plain
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.training.step import TrainStep
from tests.drafts.models import (
    conversations,
    distance,
    from_speculators,
    make_batch,
    make_llama,
    make_model,
    sliding,
    speculators_step,
)

runs = st.lists(st.tuples(st.booleans(), st.integers(1, 7)), min_size=1, max_size=5)
documents = st.lists(runs.map(lambda runs: [on for on, n in runs for _ in range(n)]), min_size=1, max_size=4)
models = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 99),
        "vocabulary": st.sampled_from([48, 96]),
        "train_head": st.booleans(),
        "norm_before_residual": st.booleans(),
        "norm_output": st.booleans(),
        "layer": st.sampled_from(
            [
                {},
                {"num_attention_heads": 2},
                {"num_key_value_heads": 1, "head_dim": 6},
                {"model_type": "qwen3"},
            ]
        ),
    }
)
steps = st.builds(
    StepSettings,
    ttt_steps=st.integers(1, 5),
    ttt_decay=st.sampled_from([1.0, 0.7]),
    loss=st.sampled_from(["kl_div", "lk_hybrid"]),
    input_noise=st.just(0.0),
)


def gradients(train_step):
    return {name: parameter.grad.clone() for name, parameter in train_step.weights.trained.items()}


@pytest.mark.parametrize("input_norm", [{}, {"norm_before_fc": True}, {"fc_norm": True}], ids=str)
@given(masks=documents.filter(lambda masks: any(map(any, masks))), options=models, settings=steps)
def test_loss_and_gradients_equal_speculators(input_norm, masks, options, settings):
    # speculators scores a document's last rows against the next one's first tokens, if those are supervised.
    masks = [masks[0], *([False] * (settings.ttt_steps - 1) + mask for mask in masks[1:])]
    model, batch = make_model(**options, **input_norm), make_batch(masks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "LOGITS_AT_ONCE", 500)
        patch.setattr(plain, "QUERIES_AT_ONCE", 11)
        train_step = TrainStep(from_speculators(model), settings)
        result = train_step.backward([batch])
    metrics = speculators_step(model, batch, settings)

    assert result.loss == pytest.approx(metrics["loss_sum"], rel=1e-5)
    for k, loss in enumerate(result.loss_by_position):
        assert loss * settings.ttt_decay**k == pytest.approx(metrics[f"loss_{k}_sum"], rel=1e-5)
    accuracy = metrics["full_acc_0_sum"] / metrics["full_acc_0_total"]
    assert result.accuracy_by_position[0] == pytest.approx(accuracy, rel=2e-5)
    theirs = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    ours = gradients(train_step)
    assert ours.keys() == theirs.keys()
    norm = float(torch.nn.utils.get_total_norm(theirs.values()))
    assert result.grad_norm == pytest.approx(norm, rel=1e-5)
    for name, grad in theirs.items():
        # With a single key, the gradients of queries and keys are zero but for rounding.
        assert (ours[name] - grad).norm() < 1e-5 * max(grad.norm(), norm / 20), name


def test_packed_documents_train_as_if_each_were_alone():
    """Every document starts and ends supervised, so a shift across their ends would show."""
    packed = make_batch([[1] * 5, [1], [1, 1, 0, 0, 1, 1], [0, 0], [1, 1]])
    parts = (t.split(packed.lengths) for t in (packed.states, packed.last_states, packed.input_ids))
    alone = [
        replace(packed, states=s, last_states=last, input_ids=ids, loss_mask=mask, lengths=[len(ids)])
        for s, last, ids, mask in zip(*parts, packed.loss_mask.split(packed.lengths), strict=True)
    ]
    train_step = TrainStep(make_llama(norm_before_fc=True, train_head=True), StepSettings(input_noise=0))
    together, expected = train_step.backward([packed]), gradients(train_step)
    apart = train_step.backward(alone)

    assert apart.loss_by_position == pytest.approx(together.loss_by_position, rel=1e-5)
    assert apart.accuracy_by_position == pytest.approx(together.accuracy_by_position)
    assert max(distance(grad, expected[name]) for name, grad in gradients(train_step).items()) < 1e-5


def test_unsupervised_tokens_save_arithmetic():
    train_step = TrainStep(make_llama(), StepSettings())
    work = []
    for supervised in (16, 64):
        with FlopCounterMode(display=False) as counter:
            train_step.backward([make_batch([[0] * (64 - supervised) + [1] * supervised])])
        work.append(counter.get_total_flops())
    assert work[0] < 0.4 * work[1]


def test_measuring_gives_the_training_loss_without_noise():
    batches, model = [conversations(0), conversations(1)], make_model()
    clean = TrainStep(from_speculators(model), StepSettings(input_noise=0)).backward(batches)
    noisy = TrainStep(from_speculators(model), StepSettings(input_noise=0.5))

    assert noisy.measure(iter(batches)).loss == pytest.approx(clean.loss, rel=1e-6)
    assert noisy.backward(batches).loss != pytest.approx(clean.loss, rel=1e-4)
    assert torch.equal(batches[0].states, conversations(0).states)


def test_fp8_is_refused_without_a_gpu():
    with pytest.raises(Refusal, match=r"train\.fp8=false"):
        TrainStep(make_llama(), StepSettings(fp8=True))


@pytest.mark.parametrize("input_norm", [{}, {"norm_before_fc": True}, {"fc_norm": True}], ids=str)
@given(options=models, window=st.sampled_from([None, 3, 4, 7]))
@hypothesis.settings(max_examples=8)
def test_the_fast_step_equals_the_readable_pass(input_norm, options, window):
    options = options | {"layer": options["layer"] | sliding(window)}
    model, batch, count = make_llama(**options, **input_norm), make_batch([[0] * 4 + [1] * 8]), 3
    rows, weights = find_rows(batch, count), TrainStep(model, StepSettings()).weights
    fast = torch.stack(weights.unroll(plain, batch.states.float(), batch.input_ids, rows, 12), dim=1)
    tokens = torch.cat([torch.zeros(1, dtype=torch.long), batch.input_ids])  # the batch is shifted
    readable = model(batch.states, tokens, rows.at + 1, count)
    assert distance(fast.detach()[rows.scored.T], readable[rows.scored.T]) < 1e-5
