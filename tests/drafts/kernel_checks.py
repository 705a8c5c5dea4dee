"""Each kernel against its plain version in float32.

On a GPU the kernels run in bf16, else in float32 in Triton's interpreter. That is chosen before Triton is
imported, so `test_kernels.py` runs this file in a process of its own.
"""

from functools import partial

import pytest
import torch

from eagle3pipe.drafts.eagle3.batch import find_rows
from eagle3pipe.drafts.ops import kernels, plain
from eagle3pipe.drafts.ops.kernels import attention, fp8, loss
from eagle3pipe.drafts.ops.plain import Rows
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.training import optimizer
from eagle3pipe.training.step import TrainStep
from tests.drafts.models import conversations, distance, make_batch, make_llama, make_mla, sliding

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 1e-2) if GPU else ("cpu", torch.float32, 1e-5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def agree(operation, inputs, *rest):
    """Outputs, and the gradients of all `inputs`. `operation` is a name, or a function of `ops` too."""
    results = []
    for ops in (kernels, plain):
        leaves = [
            (t if ops is kernels else t.float()).clone().requires_grad_() for t in inputs if t is not None
        ]
        copies = (leaf.clone() for leaf in leaves)
        function = getattr(ops, operation) if isinstance(operation, str) else partial(operation, ops)
        outputs = function(*(t if t is None else next(copies) for t in inputs), *rest)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        torch.autograd.backward(outputs, [random(*output.shape).to(output) for output in outputs])
        results.append([*(output.detach() for output in outputs), *(leaf.grad for leaf in leaves)])
    for i, (ours, expected) in enumerate(zip(*results, strict=True)):
        assert ours.shape == expected.shape
        assert distance(ours.float(), expected.float()) < TOLERANCE, f"result {i}"


@pytest.mark.parametrize("carry_norm", [False, True])
@pytest.mark.parametrize("updated", [False, True])
def test_the_streams_norm(updated, carry_norm):
    inputs = [random(11, 48, dtype=torch.float32), random(11, 48) if updated else None]
    agree("add_norm", [*inputs, random(48, dtype=torch.float32)], 0.1, DTYPE, carry_norm)


def test_the_norm_of_frozen_inputs():
    weight = random(48, dtype=torch.float32)
    for scale in (weight, None):
        x = random(3, 48)
        expected = plain.normalise(x.float(), scale, 16, 0.1)
        assert distance(kernels.normalise(x, scale, 16, 0.1).float(), expected) < TOLERANCE


def test_swiglu():
    agree("swiglu", [random(3, 2 * 2100)])


@pytest.mark.parametrize("added", [False, True])
def test_rope(added):
    inputs = [random(3, 18 * 12), random(3, 18 * 12) if added else None]
    agree("add_rotate", inputs, random(3, 12, dtype=torch.float32), 9)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (make_mla, {"num_attention_heads": 2}),
        (make_mla, {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "num_attention_heads": 1}),
        (make_llama, {"layer": {"model_type": "qwen3", "num_attention_heads": 2, "num_key_value_heads": 1}}),
    ],
)
def test_a_whole_step_that_slices_its_heads(make, sizes, monkeypatch):
    """The kernels need contiguous tensors, and the plain operations would not show a slip."""
    monkeypatch.setattr(attention, "shared_memory", lambda _: 0)
    model, results = make(**sizes), []
    for ops, device in ((kernels, DEVICE), (plain, "cpu")):
        train_step = TrainStep(model, StepSettings(ttt_steps=2), torch.device(device))
        train_step.ops = ops
        train_step.backward([make_batch([[0, 0, 1, 1, 1, 1], [0, 1, 1]])])
        results.append({name: each.grad.cpu() for name, each in train_step.weights.trained.items()})
    assert max(distance(grad, results[1][name]) for name, grad in results[0].items()) < 8 * TOLERANCE


@pytest.mark.parametrize(
    ("tiles", "heads", "kv_heads", "dim", "extra", "earlier", "window"),
    [
        ("large", 4, 1, 128, 0, 0, None),
        ("large", 4, 1, 128, 0, 1, 150),
        ("small", 6, 2, 24, 0, 2, None),
        ("small", 6, 2, 24, 0, 2, 3),
        ("small", 2, 1, 128, 0, 1, None),
        ("small", 2, 1, 128, 0, 0, 40),
        ("wide heads", 1, 1, 256, 0, 1, None),
        ("large", 2, 2, 128, 64, 2, None),
        ("small", 2, 2, 128, 64, 0, None),
        ("small", 2, 1, 24, 6, 1, None),
    ],
)
def test_attention(tiles, heads, kv_heads, dim, extra, earlier, window, monkeypatch):
    if tiles != "large" or not GPU:
        monkeypatch.setattr(attention, "shared_memory", lambda _: 2**20 if tiles == "large" else 0)
    masks = [[0] * 140 + [1] * 40 + [0] * 9 + [1] * 3, [1], [0] * 70, [1, 0, 0, 0, 0, 1, 1], [0] * 5]
    found = find_rows(make_batch(masks), 3)
    rows = Rows(**{name: tensor.to(DEVICE) for name, tensor in vars(found).items()}).within(window, earlier)
    count, tokens = len(rows.at), len(rows.positions)
    shapes = [(count, heads), (tokens, 2 * kv_heads), (earlier, count, 2 * kv_heads)]
    inputs = [random(*shape, dim) for shape in shapes]
    if extra:
        inputs += [random(*shape, extra) for shape in [(count, heads), (tokens,), (earlier, count)]]
    agree(
        lambda ops, *given: ops.attend(*given[:3], rows, 0.14 if extra else None, given[3:] or None), inputs
    )


@pytest.mark.parametrize("hybrid", [False, True])
def test_loss(hybrid):
    target = 3 * random(6, 2 * loss.COLUMNS + 50)
    logits, weights = target + 2 * random(*target.shape), random(6, dtype=torch.float32)
    logits[0, -1] = target[0, -1] = logits[1, 0] = 20
    expected = plain.loss_and_gradient(
        logits.float().clone(), plain.target_statistics(target.float()), weights, hybrid
    )
    losses, hits, gradient = kernels.loss_and_gradient(
        logits, kernels.target_statistics(target), weights, hybrid
    )
    assert distance(losses, expected[0]) < 1e-5
    assert hits.tolist() == expected[1].tolist() and hits[0] and not hits[1]
    assert distance(gradient.float(), expected[2]) < TOLERANCE


@pytest.mark.parametrize("add", [False, True])
def test_split_gradient(add):
    product, weight = random(40, 150, dtype=torch.float32), random(150, dtype=torch.float32)
    matrix, ours = random(40, 300), random(40, 300, dtype=torch.float32)
    expected = ours.clone()
    dweight = kernels.split_gradient(product, matrix[:, 150:], weight, ours[:, 150:], add)
    assert (
        distance(dweight, plain.split_gradient(product, matrix[:, 150:], weight, expected[:, 150:], add))
        < 1e-5
    )
    assert distance(ours, expected) < 1e-5


def test_adamw():
    master, grad, mean, root = random(4, 30, 50, dtype=torch.float32)
    results = []
    for ops in (kernels, plain):
        state = [master.to(DTYPE, copy=True), master.clone(), mean.clone(), root.square()]
        ops.adamw(*state[:2], grad.clone(), state[2:], 0.5, 0.1, 0.3, 7)
        assert torch.equal(state[0], state[1].to(DTYPE))
        results.append(state[1:])
    assert max(map(distance, *results)) < 1e-5


@pytest.mark.parametrize("shape", [(150, 170), (170, 150)])
def test_muon(shape, monkeypatch):
    monkeypatch.setattr(optimizer, "NARROWEST_BAND", 128)
    master, grad, momentum = random(3, *shape, dtype=torch.float32)
    results = []
    for ops, dtype in ((kernels, DTYPE), (plain, torch.float32)):
        state = [master.to(dtype, copy=True), master.clone(), momentum.clone()]
        optimizer.muon(*state[:2], grad.clone(), state[2], 0.5, 0.1, 0.3, ops)
        assert torch.equal(state[0], state[1].to(dtype))
        results.append([state[1] - master, state[2]])
    assert distance(results[0][0], results[1][0]) < 5 * TOLERANCE
    assert distance(results[0][1], results[1][1]) < 1e-5


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    ("make", "options", "settings"),
    [
        (make_llama, {"fc_norm": True, "norm_output": True, "train_head": True}, {"loss": "lk_hybrid"}),
        (
            make_llama,
            {"norm_before_fc": True, "norm_before_residual": True},
            {"optimizer": "adamw", "ttt_steps": 4},
        ),
        (make_llama, {"fc_norm": True, "layer": sliding(6)}, {"ttt_steps": 4}),
        (make_mla, {"fc_norm": True, "rope_scaling": None}, {"ttt_steps": 4}),
    ],
)
def test_a_gpu_follows_the_cpu_and_resumes_on_it(make, options, settings, tmp_path):
    model, settings = make(**options), StepSettings(**settings)
    cpu, gpu = (TrainStep(model, settings, torch.device(device)) for device in ("cpu", "cuda"))
    tolerance = 0.1 if settings.loss == "lk_hybrid" else 0.05  # its gradient jumps where q passes p
    for step in range(3):
        batches = [conversations(step), make_batch([[0, 0]]), conversations(step + 5)]
        assert gpu.backward(batches).loss == pytest.approx(cpu.backward(batches).loss, rel=0.01)
        for name, parameter in cpu.weights.trained.items():
            assert distance(gpu.weights.trained[name].grad.cpu(), parameter.grad) < tolerance, name
        gpu.step(batches, 0.01)
        gpu.optimizer.save(tmp_path)
        cpu.optimizer.load(tmp_path)
    assert gpu.measure(batches).loss == pytest.approx(cpu.measure(batches).loss, rel=0.01)


@pytest.mark.skipif(not GPU, reason="the interpreter does not round to FP8 as a GPU does")
def test_fp8_products():
    value, x, dy = random(160, 96)[:, 48:], 50 * random(133, 48), 1e-6 * random(133, 160)
    grad = random(160, 48, dtype=torch.float32)
    matrix = fp8.Fp8Matrix(value, grad)
    value *= 2
    matrix.begin_step()
    y, kept = matrix.forward(x)
    dx = [matrix.backward(dy, kept) for _ in range(2)][-1]
    x, dy, value = x.float(), dy.float(), value.float()
    assert distance(y.float(), x @ value.T) < 0.05
    assert distance(dx.float(), dy @ value) < 0.07
    assert distance(grad, 2 * dy.T @ x) < 0.07


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_an_mla_draft_learns_in_fp8_as_in_bf16():
    batches, losses = [conversations(0), conversations(1)], []
    for fp8_products in (False, True):
        train_step = TrainStep(make_mla(), StepSettings(fp8=fp8_products), torch.device("cuda"))
        first = train_step.measure(batches).loss
        assert not any(train_step.step(batches, 0.01).skipped for _ in range(20))
        losses.append(train_step.measure(batches).loss)
    assert type(train_step.weights.kv_up) is fp8.Fp8Matrix and losses[0] < 0.7 * first
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
