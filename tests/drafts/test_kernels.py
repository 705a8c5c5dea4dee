"""What can be known of the Triton kernels without a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from eagle3pipe.drafts.eagle3.batch import find_rows  # noqa: E402
from eagle3pipe.drafts.ops import kernels  # noqa: E402
from eagle3pipe.drafts.ops.kernels import attention, fp8  # noqa: E402
from eagle3pipe.settings.train import StepSettings  # noqa: E402
from eagle3pipe.training.step import TrainStep  # noqa: E402
from tests.drafts.models import conversations, make_batch, make_llama, make_mla  # noqa: E402

pytestmark = pytest.mark.slow

SM120_SHARED_MEMORY = 101_376


def test_kernels_equal_their_plain_versions():
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("kernel_checks.py"))]
    done = subprocess.run(command, env=os.environ | interpret, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def compiled(monkeypatch, request):
    """Stands in for an SM120 card: kernels are compiled for it and listed here, but not launched."""
    card = SimpleNamespace(
        get_current_device=lambda: request.node.name,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 120, 32),
    )
    run, found = triton.JITFunction.run, []

    def compile_only(self, *arguments, warmup, **options):
        found.append(run(self, *arguments, warmup=True, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(attention, "shared_memory", lambda _: SM120_SHARED_MEMORY)
    return found


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def backward(output):
    output.backward(torch.empty_like(output))


def test_every_kernel_fits_sm120_at_kimis_size(compiled):
    width, vocabulary = 7168, 163840
    rows, weight = find_rows(make_batch([[1, 1]]), 3), empty(width, dtype=torch.float32)
    backward(kernels.attend(empty(2, 64, 128), empty(2, 16, 128), empty(1, 2, 16, 128), rows))
    shared = empty(2, 64, 64), empty(2, 64), empty(1, 2, 64)  # an MLA draft's keys of 192 and values of 128
    backward(kernels.attend(empty(2, 64, 128), empty(2, 128, 128), empty(1, 2, 128, 128), rows, 0.14, shared))
    backward(kernels.add_rotate(empty(2, 8192), empty(2, 8192), torch.empty(2, 128), 64))
    for carry_norm in (False, True):
        stream, update = empty(2, width, dtype=torch.float32), empty(2, width)
        backward(sum(kernels.add_norm(stream, update, weight, 1e-5, torch.bfloat16, carry_norm)))
    backward(kernels.swiglu(empty(2, 2 * 12288)))
    kernels.normalise(empty(2, 3 * width), torch.empty(3 * width), 3 * width, 1e-5)
    target = kernels.target_statistics(empty(2, vocabulary))
    kernels.loss_and_gradient(empty(2, vocabulary), target, torch.empty(2), hybrid=True)
    matrix, (master, grad, *moments) = empty(16, width), torch.empty(4, 16, width)
    kernels.split_gradient(master, matrix, weight, grad, add=True)
    kernels.adamw(matrix, master, grad, moments, 1.0, 1e-3, 0.1, 1)
    kernels.descend(matrix, master, kernels.nesterov(grad, master, 1.0, 0.95, matrix.dtype), 1.0, 1e-3)
    kernels.mirror(empty(width, width), 896)
    fp8.quantise(matrix, fp8.GRADIENTS, transpose=True)

    needs = [(kernel.name, kernel.metadata.shared) for kernel in compiled]
    print("bytes of shared memory:", [each for each in needs if each[1] > 32_768])
    assert all(kernel.asm["cubin"] and "sm_120" in kernel.asm["ptx"] for kernel in compiled)
    assert 32_768 < max(size for _, size in needs) <= SM120_SHARED_MEMORY, needs


@pytest.mark.parametrize("make", [make_llama, make_mla])
def test_batches_of_other_shapes_compile_nothing(compiled, monkeypatch, make):
    asked = set()

    def note_and_skip(*, fn, key, **_):
        asked.add((fn.module, fn.name, str(key)))
        return True

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note_and_skip)
    train_step = TrainStep(make(train_head=True, fc_norm=True), StepSettings())
    train_step.ops = kernels

    def train(*batches):
        train_step.backward(batches)
        train_step.measure(batches)
        for batch in batches:
            fp8.quantise(batch.states, fp8.VALUES, transpose=True)

    train(conversations(0), conversations(1))
    at_first = set(asked)
    for length in (1, 2, 15, 16, 17, 128, 300):
        train(make_batch([[1] * length]), make_batch([[0] * 16 + [1] * length, [1] * 16]))
    assert len(at_first) > 15
    assert asked == at_first
