import fcntl
import threading

import pytest
import torch
from safetensors.torch import save_file

from eagle3pipe.engine.handover import BadStates, take_states
from eagle3pipe.states import Layout, to_float

TOKENS, WIDTH = [5, 6, 7], 16
LAYOUT = Layout([2, 4, 5, 8], WIDTH)


def states(dtype=torch.bfloat16):
    return torch.randn(len(TOKENS), 4, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype)


def hand_over(path, values, tokens=TOKENS):
    save_file({"hidden_states": values.contiguous(), "token_ids": torch.tensor(tokens)}, path)
    return path


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_states_are_rounded_as_torch_rounds_and_the_file_goes(tmp_path, dtype):
    taken = take_states(hand_over(tmp_path / "a.safetensors", states(dtype)), TOKENS, LAYOUT, 1)
    assert torch.equal(torch.from_numpy(to_float(taken)), states(dtype).bfloat16().float())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ((1, 2, 3), float("nan"), "NaN"),
        ((1, 2, 3), -float("nan"), "NaN"),
        ((2, 3, 15), float("inf"), "infinity"),
        ((0, 0, 0), -float("inf"), "infinity"),
        ((1, 2), 0.0, "zero or constant"),
        ((1, 2), -0.0, "zero or constant"),
        ((2, 0), 1.5, "zero or constant"),
        ((0, 3), -1.5, "zero or constant"),
    ],
)
def test_one_impossible_value_or_vector_fails_the_sample(tmp_path, dtype, where, value, message):
    values = states(dtype)
    values[where] = value
    with pytest.raises(BadStates, match=message):
        take_states(hand_over(tmp_path / "a.safetensors", values), TOKENS, LAYOUT, 1)


def test_states_of_other_tokens_of_another_shape_or_of_nothing_fail(tmp_path):
    path = tmp_path / "a.safetensors"
    for plant, message in [
        (lambda: hand_over(path, states(), [5, 6, 8]), "other tokens"),
        (lambda: hand_over(path, states()[:, :3]), r"shape \[3, 3, 16\]"),
        (lambda: path.write_bytes(hand_over(path, states()).read_bytes()[:-1]), "cut short"),
        (lambda: None, "is not there"),
    ]:
        plant()
        with pytest.raises(BadStates, match=message):
            take_states(path, TOKENS, LAYOUT, 1)


def test_the_reader_waits_for_the_engines_lock_but_not_for_ever(tmp_path):
    path = tmp_path / "a.safetensors"
    with (tmp_path / "a.safetensors.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(BadStates, match="still holds"):
            take_states(path, TOKENS, LAYOUT, 0.05)
    with (tmp_path / "a.safetensors.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        threading.Timer(0.1, lambda: (hand_over(path, states()), fcntl.flock(lock, fcntl.LOCK_UN))).start()
        assert take_states(path, TOKENS, LAYOUT, 60).shape == (3, 4, WIDTH)
