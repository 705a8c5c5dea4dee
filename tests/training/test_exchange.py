"""When gradients may leave. That two ranks then agree with one is in test_optimizer.py."""

import pytest
import torch

from eagle3pipe.settings.train import StepSettings
from eagle3pipe.training.step import TrainStep
from tests.drafts.models import conversations, make_llama, make_mla

DRAFTS = {
    "llama": make_llama,
    "llama with a trained head and norms": lambda: make_llama(
        train_head=True, fc_norm=True, layer={"model_type": "qwen3"}
    ),
    "mla": make_mla,
    "mla with a trained head and norms": lambda: make_mla(train_head=True, fc_norm=True),
}


@pytest.mark.parametrize("positions", [1, 3])
@pytest.mark.parametrize("draft", DRAFTS)
def test_each_gradient_is_offered_during_the_backward_pass_and_never_changes_after(draft, positions):
    train_step = TrainStep(DRAFTS[draft](), StepSettings(ttt_steps=positions))
    trained, order = train_step.weights.trained, train_step.weights.completion_order()
    assert sorted(order) == sorted(trained)
    matrices = [name for name in order if trained[name].value.ndim == 2]
    offered, moments = {}, {}

    def note(complete):
        now = len(offered)
        for name in complete - offered.keys():
            offered[name], moments[name] = trained[name].grad.clone(), now

    train_step.optimizer.exchange.send, train_step.optimizer.exchange.collect = note, lambda: None
    for step in range(2):
        train_step.measure([conversations(9)])  # forward passes that nothing goes back through
        offered.clear()
        moments.clear()
        train_step.backward([conversations(step), conversations(step + 2)])
        assert offered.keys() == set(matrices)
        assert all(torch.equal(grad, trained[name].grad) and grad.any() for name, grad in offered.items())
        large = [moments[name] for name in matrices if "self_attn" not in name or "o_proj" in name]
        assert large == sorted(large) and large[0] == 0 and matrices[-1] == "fc.weight"
