"""The measure that tells the target's tokens from another model's."""

import pytest
import torch

from eagle3pipe.engine.logits import Shortfall


def sample(logits, temperature, top_p):
    if not temperature:
        return logits.argmax(1)
    chances, order = (logits / temperature).softmax(1).sort(descending=True)
    return order.gather(1, torch.multinomial(chances * (chances.cumsum(1) - chances < top_p), 1))[:, 0]


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (0.6, 0.8), (1, 1)])
def test_own_tokens_fall_short_by_nothing_and_more_noise_than_the_engines_own_is_refused(temperature, top_p):
    torch.manual_seed(0)
    states, head = torch.randn(4096, 16), torch.randn(100, 16)

    def written_with(noise):
        tokens = sample(states @ head.T + noise * torch.randn(4096, 100), temperature, top_p)
        return Shortfall.of(states, head, tokens, temperature, top_p)

    exact, rounded, other = written_with(0), written_with(0.2), written_with(1.5)
    assert abs(exact.mean) <= 3 * exact.spread / 64
    assert rounded.mean < rounded.limit() and other.mean > other.limit(own=rounded)
    assert other.mean < other.limit(own=written_with(1.5))
