"""What rounding and routing may explain, on states with the cosines that a deep random Kimi gave."""

from types import SimpleNamespace

import numpy as np
import pytest

from eagle3pipe.engine.tolerance import Comparison, StateTolerance

LAYERS = [2, 30, 58, 61]
KIMI, DENSE = (
    StateTolerance.of(SimpleNamespace(dense_layers=n, num_layers=61), LAYERS, 0.99) for n in (1, 61)
)
ROUTED, QUIET = [1, 0.985, 0.84, 0.83], [1, 1, 1, 1]


def compared(cosines, lengths=1, tokens=128):
    """`cosines` is for each layer, or for each token and layer."""
    first, noise = np.random.default_rng(0).standard_normal((2, tokens, 4, 512))
    cosines = np.array(cosines, float)[..., None]
    second = (cosines * first + np.sqrt(1 - cosines**2) * noise) * np.array(lengths)[..., None]
    bits = [(each.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16) for each in (first, second)]
    return Comparison.of([tuple(bits)])


@pytest.mark.parametrize("cosines", [QUIET, ROUTED, [0.999, 0.9, 0.6, 0.6]])
def test_routing_is_allowed_for_where_there_is_any(cosines):
    assert KIMI.fault(compared(cosines)) is None
    assert KIMI.fault(compared(cosines), own=compared(cosines)) is None
    assert KIMI.fault_in_sample(compared(cosines), 64) is None
    assert (DENSE.fault(compared(cosines)) is None) == (cosines == QUIET)


@pytest.mark.parametrize(
    ("cosines", "layer"),
    [([0.95, 0.95, 0.84, 0.83], 2), ([1, 0.5, 0.5, 0.5], 30), ([1, 0.985, 0.1, 0.83], 58)],
)
def test_more_than_the_routers_before_a_layer_can_explain_is_a_fault(cosines, layer):
    assert f"at layer {layer} (median cosine" in KIMI.fault(compared(cosines))


def test_stored_states_may_differ_only_by_as_much_as_routing_is_seen_to_do():
    neighbour = compared([1, 1, 0.97, 1])
    assert "at layer 58" in KIMI.fault(neighbour, own=compared(QUIET))
    assert KIMI.fault(neighbour, own=compared([1, 1, 0.97, 1])) is None  # this layer is the most sensitive
    assert KIMI.fault(compared(ROUTED), own=compared(QUIET)) is None  # stored by noisier kernels


def test_another_layer_is_known_by_its_length_where_routing_hides_its_direction():
    assert "at layer 58 (their lengths differ" in KIMI.fault(compared(ROUTED, [1, 1, 0.88, 1]))


def test_a_block_of_other_tokens_states_shows_in_a_long_sample():
    cosines = np.tile(ROUTED, (1000, 1))
    cosines[500] = 0.7  # a flipped expert
    assert KIMI.fault_in_sample(compared(cosines, tokens=1000), 40) is None
    cosines[640:656] = 0.3
    assert "at layer 2 from token 6" in KIMI.fault_in_sample(compared(cosines, tokens=1000), 640)


def test_a_few_tokens_are_not_judged_by_their_median():
    assert KIMI.fault_in_sample(compared([0.9, 0.5, 0.2, 0.2], tokens=3), 2) is None


@pytest.mark.parametrize(("at", "layer"), list(enumerate(LAYERS)))
def test_a_short_answer_is_not_hidden_by_its_long_prompt(at, layer):
    cosines = np.tile(ROUTED, (1000, 1))
    cosines[993:, at] = 0
    assert f"at layer {layer} from token 993" in KIMI.fault_in_sample(compared(cosines, tokens=1000), 993)
