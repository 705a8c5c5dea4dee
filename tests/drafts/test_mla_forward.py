"""The MLA draft's fast step against its readable pass, and that against transformers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3Attention,
    DeepseekV3RotaryEmbedding,
)

from eagle3pipe.drafts.eagle3.batch import find_rows
from eagle3pipe.drafts.eagle3.mla import MlaShape
from eagle3pipe.drafts.eagle3.mla_attention import softmax_scale
from eagle3pipe.drafts.ops import plain
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.training.step import COUNT_EPS, TrainStep
from tests.drafts.models import MLA_CONFIG, VOCABULARY, WIDTH, YARN, distance, make_batch, make_mla
from tests.drafts.test_forward import documents

PUBLIC_YARN = YARN | {"original_max_position_embeddings": 4096}
models = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 99),
        "vocabulary": st.sampled_from([48, 96]),
        "train_head": st.booleans(),
        "fc_norm": st.booleans(),
        "norm_before_residual": st.booleans(),
        "norm_output": st.booleans(),
        "num_attention_heads": st.sampled_from([1, 3]),
        "qk_nope_head_dim": st.sampled_from([6, 16]),
        "qk_rope_head_dim": st.sampled_from([4, 16]),
        "v_head_dim": st.sampled_from([10, 16]),
        "rope_scaling": st.sampled_from([None, YARN, YARN | {"mscale_all_dim": 0, "beta_fast": 4}]),
    }
)


def readable_loss(model, batch, settings):
    """One document at a time, by the readable pass and autograd."""
    steps, losses = settings.ttt_steps, []
    tensors = batch.states, batch.last_states.float(), batch.input_ids
    for states, last, ids in zip(*(each.split(batch.lengths) for each in tensors), strict=True):
        rows, tokens = torch.arange(len(ids)), F.pad(ids, (1, 0))  # a batch is shifted
        drafted = model.lm_head(model(states, tokens, rows + 1, steps)).log_softmax(-1)
        taught = (
            F.rms_norm(last, (WIDTH,), model.target_norm, model.shape.norm_eps) @ model.target_head.T
        ).log_softmax(-1)
        ahead = (rows[:, None] + torch.arange(steps)).clamp(max=len(ids) - 1)
        losses.append(F.kl_div(drafted, taught[ahead], reduction="none", log_target=True).sum(-1))
    rows = find_rows(batch, steps)
    means = (torch.cat(losses)[rows.at].T * rows.scored).sum(1) / (rows.scored.sum(1) + COUNT_EPS)
    return means @ settings.ttt_decay ** torch.arange(steps)


@given(
    masks=documents.filter(lambda masks: any(map(any, masks))),
    options=models,
    settings=st.builds(StepSettings, ttt_steps=st.integers(1, 5), ttt_decay=st.sampled_from([1.0, 0.7])),
)
def test_the_fast_steps_loss_and_gradients_equal_the_readable_pass(masks, options, settings):
    model, batch = make_mla(**options), make_batch(masks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "QUERIES_AT_ONCE", 11)
        train_step = TrainStep(model, settings)
        result = train_step.backward([batch])
    (loss := readable_loss(model, batch, settings)).backward()

    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert train_step.weights.trained.keys() == expected.keys()
    norm = float(torch.nn.utils.get_total_norm(expected.values()))
    for name, grad in expected.items():
        # With a single key, the gradients of queries and keys are zero but for rounding.
        assert (train_step.weights.trained[name].grad - grad).norm() < 1e-5 * max(grad.norm(), norm / 20), (
            name
        )


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        (None, 40),
        (PUBLIC_YARN, 4200),
        (PUBLIC_YARN | {"beta_fast": 32.0}, 300),  # Kimi's own
        (YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, 40),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}, 40),
    ],
)
@torch.no_grad()
def test_the_readable_attention_equals_deepseek_v3s_in_transformers(rope, length):
    """On what the layer itself gives its attention, and at the first draft position, which is causal."""
    sizes = {"rope_scaling": rope, "qk_rope_head_dim": 64, "v_head_dim": 10}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    model, seen = make_mla(**sizes), {"input": [], "output": []}
    ours = model.layers[0].self_attn
    ours.q_a_proj.register_forward_hook(lambda _, inputs, __: seen["input"].append(inputs[0]))
    ours.o_proj.register_forward_hook(lambda _, __, output: seen["output"].append(output))
    batch = make_batch([[1] * length])
    model(batch.states, F.pad(batch.input_ids, (1, 0)), torch.arange(length) + 1, 1)
    joined, positions = torch.cat(seen["input"])[None, :length], torch.arange(length)[None]

    stretched = rope["factor"] * rope["original_max_position_embeddings"] if rope else 4096
    content = MLA_CONFIG | sizes | {"max_position_embeddings": int(stretched), "attn_implementation": "sdpa"}
    config = DeepseekV3Config(**copy.deepcopy(content))
    theirs = DeepseekV3Attention(config, 0)
    for name, parameter in theirs.named_parameters():
        parameter.data = ours.get_parameter(name).data  # the first products are twice as wide in a draft
    expected, _ = theirs(joined, DeepseekV3RotaryEmbedding(config)(joined, positions), None)

    assert joined.shape == (1, length, 2 * WIDTH) and len(batch.input_ids.unique()) > VOCABULARY // 4
    assert distance(torch.cat(seen["output"]), expected[0]) < 1e-5


def test_the_public_drafts_softmax_scale():
    config = MLA_CONFIG | {"rope_scaling": PUBLIC_YARN, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    assert softmax_scale(MlaShape.from_config(config, VOCABULARY, WIDTH)) == pytest.approx(0.144680, abs=1e-6)
