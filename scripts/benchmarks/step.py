"""A whole training step (forward, backward, clipping, AdamW) beside speculators', at Kimi-K2.5's draft size.

    python -m scripts.benchmarks.step [--vocabularies 32000 163840] [--supervised 0.5 0.9]

Both sides start from the same weights and get the same batch. speculators runs compiled, with flex attention,
fused AdamW and the faster of its two losses, and its batch is on the card already; ours is copied there in
every step. Without a GPU the shape is small and the arithmetic float32.
"""

import argparse
import gc
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

import torch
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig

from eagle3pipe.drafts.eagle3.batch import Batch, find_rows
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.training.step import TrainStep
from tests.drafts.models import from_speculators

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
WIDTH, HEADS, KV_HEADS, HEAD_DIM, MLP = (7168, 64, 8, 128, 12288) if GPU else (128, 4, 2, 32, 256)
VOCABULARY, REDUCED, TOKENS = (163840, 32000, 8192) if GPU else (2048, 400, 512)
DOCUMENTS, POSITIONS, LR = 4, 3, 1e-5
WARM_UP, TIMED = (4, 10) if GPU else (1, 3)
SETTINGS = {"optimizer": "adamw", "loss": "kl_div", "ttt_steps": POSITIONS, "ttt_decay": 1, "input_noise": 0}


@dataclass(frozen=True)
class Result:
    seconds: float
    memory: float  # peak, GiB
    gradients: dict[str, torch.Tensor]  # of the first step


def make_model(vocabulary, attention="sdpa", **options):
    layer = LlamaConfig(
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        intermediate_size=MLP,
        vocab_size=VOCABULARY,
        num_hidden_layers=1,
        max_position_embeddings=4 * TOKENS,
    )
    layer._attn_implementation = attention
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=vocabulary,
        norm_before_residual=True,
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            default_proposal_method="greedy",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=POSITIONS)],
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        ),
        **options,
    )
    with DEVICE:
        model = Eagle3DraftModel(config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.fill_(1)
        elif parameter.requires_grad:
            parameter.data.normal_(0, 0.5 * parameter.shape[1] ** -0.5)
        else:  # a target's tensors come in bf16
            parameter.data.copy_(parameter.data.normal_(0, 0.02).bfloat16())
    model.verifier_lm_head.weight.data.copy_(model.lm_head.weight)
    return model


def make_batch(supervised, lengths=(TOKENS // DOCUMENTS,) * DOCUMENTS):
    """Each document is a prompt, then an answer that takes the `supervised` share of it."""
    torch.manual_seed(1)

    def states(width):
        made = torch.randn(sum(lengths), width, device=DEVICE, dtype=torch.bfloat16)
        return torch.empty(made.shape, dtype=made.dtype, pin_memory=GPU).copy_(made)

    mask = torch.cat([torch.arange(length) >= length * (1 - supervised) for length in lengths])
    return Batch(states(3 * WIDTH), states(WIDTH), torch.randint(VOCABULARY, mask.shape), mask, list(lengths))


def their_inputs(batch, dtype):
    lengths = torch.tensor(batch.lengths)
    inputs = {
        "hidden_states": batch.states.to(DEVICE).to(dtype),
        "verifier_last_hidden_states": batch.last_states.to(DEVICE).to(dtype),
        "input_ids": batch.input_ids,
        "loss_mask": batch.loss_mask,
        "document_ids": torch.arange(len(lengths)).repeat_interleave(lengths),
        "position_ids": torch.cat([torch.arange(1, length + 1) for length in batch.lengths]),
    }
    return {name: tensor[None].to(DEVICE) for name, tensor in inputs.items()}


def sample(gradients):
    """Few enough to keep on the CPU, out of the measured memory."""
    return {
        name: grad.flatten()[:: 61 if GPU and grad.ndim == 2 else 1].to("cpu", copy=True)
        for name, grad in gradients
        if grad is not None
    }


def now():
    return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if GPU else time.monotonic()


def timed(step, count=TIMED):
    """Median seconds of steps that follow one another at once, as in training, and the peak GiB."""
    gc.collect()
    for _ in range(min(WARM_UP, count)):
        step()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    marks = [now()]
    for _ in range(count):
        step()
        marks.append(now())
    if not GPU:
        return statistics.median(b - a for a, b in pairwise(marks)), float("nan")
    torch.cuda.synchronize()
    seconds = statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) / 1e3
    return seconds, torch.cuda.max_memory_allocated() / 2**30


def release():
    gc.collect()
    torch.cuda.empty_cache()


def timed_autograd(model, loss):
    """The usual step in PyTorch: autocast, clipping and fused AdamW."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR, fused=True)

    def backward():
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            total = loss()
        total.backward()

    def step():
        backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    backward()
    gradients = sample((name, p.grad) for name, p in model.named_parameters())
    return Result(*timed(step), gradients)


def run_speculators(vocabulary, batch, loss):
    release()
    model = make_model(vocabulary, "simple_flex_attention" if GPU else "sdpa")
    inputs = their_inputs(batch, torch.bfloat16 if GPU else torch.float32)
    return timed_autograd(model, lambda: model(**inputs, ttt_steps=POSITIONS, loss_config=loss)[1])


def their_losses():
    losses = {"compiled": resolve_loss_config("kl_div", "eager")}
    if GPU:  # torch 2.11 cannot trace the fused loss
        fused = resolve_loss_config("kl_div", "fused")["kl_div"][0]
        losses["fused"] = {"kl_div": (torch.compiler.disable(fused), 1.0)}
    return losses


@torch.compiler.set_stance("force_eager")
def exact_gradients(vocabulary, batch):
    """speculators in float32, a document at a time. They are equally long, so their means average."""
    release()
    model, inputs = make_model(vocabulary), their_inputs(batch, torch.float32)
    for document in zip(*(tensor.chunk(DOCUMENTS, 1) for tensor in inputs.values()), strict=True):
        named = dict(zip(inputs, document, strict=True))
        total = model(**named, ttt_steps=POSITIONS, loss_config=their_losses()["compiled"])[1]
        (total / DOCUMENTS).backward()
    return sample((name, p.grad) for name, p in model.named_parameters())


def make_step(vocabulary, train_head=False, **settings):
    release()
    model = make_model(vocabulary)
    model.lm_head.requires_grad_(train_head)
    return TrainStep(from_speculators(model), StepSettings(**SETTINGS | settings))


def run_ours(vocabulary, batch, count=TIMED, **options):
    return timed_step(make_step(vocabulary, **options), batch, count)


def timed_step(train_step, batch, count=TIMED):
    train_step.backward([batch])
    gradients = sample((name, p.grad) for name, p in train_step.weights.trained.items())

    def step():
        assert not train_step.step([batch], LR, upcoming=batch).skipped

    return Result(*timed(step, count), gradients)


def errors(result, exact):
    """Of each tensor's gradient, relative to its norm."""
    return {name: float((result.gradients[name] - grad).norm() / grad.norm()) for name, grad in exact.items()}


def needed_flops(vocabulary, batch):
    """Of the products that no equal step can leave out."""
    rows = find_rows(batch, POSITIONS)
    tokens, count = len(batch.input_ids), len(rows.at)
    queries, keys = WIDTH * HEADS * HEAD_DIM, 2 * WIDTH * KV_HEADS * HEAD_DIM
    frozen_input = tokens * (3 * WIDTH * WIDTH + keys) + count * queries
    layer = POSITIONS * count * (2 * queries + keys + 3 * WIDTH * MLP) + (tokens - count) * keys
    attention = POSITIONS * 2 * HEADS * HEAD_DIM * int((rows.at - rows.start + 1).sum())
    head = (1 + 2 * POSITIONS) * count * WIDTH * vocabulary
    return 2 * (2 * frozen_input + 3 * (layer + attention) + head)


def peak_rate():
    """FLOP/s of a large product on a rested card. It also prints the rate once the power limit binds."""
    size = 8192 if GPU else 512
    a, b = torch.randn(2, size, size, device=DEVICE, dtype=torch.bfloat16 if GPU else torch.float32)
    peak, sustained = (2 * size**3 / timed(lambda: a @ b.T, count)[0] for count in (10, 1500 if GPU else 10))
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, torch {torch.__version__}")
    print(f"A large product: {peak / 1e12:.3g} TFLOP/s at its peak, {sustained / 1e12:.3g} sustained.")
    return peak


def compare(vocabulary, supervised, peak):
    batch = make_batch(supervised)
    tried = {name: run_speculators(vocabulary, batch, loss) for name, loss in their_losses().items()}
    theirs = min(tried.values(), key=lambda result: result.seconds)
    results = {f"speculators, {name} loss": result for name, result in tried.items()}
    results["ours"] = run_ours(vocabulary, batch)
    if GPU and torch.cuda.get_device_capability() >= (8, 9):
        results["ours, FP8"] = run_ours(vocabulary, batch, fp8=True)
    exact = exact_gradients(vocabulary, batch)
    floor, their_errors = needed_flops(vocabulary, batch) / peak, errors(theirs, exact)
    for name, result in results.items():
        found = errors(result, exact)
        ratio = max(found[key] / max(their_errors[key], 1e-12) for key in exact)
        print(
            f"| {vocabulary:,} | {supervised:.0%} | {name} | {1e3 * result.seconds:.1f} "
            f"| {theirs.seconds / result.seconds:.2f}x | {floor / result.seconds:.0%} "
            f"| {result.memory:.1f} | {result.memory / theirs.memory:.2f}x "
            f"| {max(found.values()):.1e} | {ratio:.2f}x |",
            flush=True,
        )


def other_steps():
    """Ours alone, with a trained head: what Muon costs, and a long sample on a card of 80 GB."""
    if GPU:
        torch.cuda.set_per_process_memory_fraction(min(80e9 / torch.cuda.mem_get_info()[1], 1.0))
    usual, long = make_batch(0.9), make_batch(1, [4 * TOKENS])
    print("\n| vocabulary | tokens | optimizer | ms | GiB |\n" + "| --- " * 5 + "|")
    for vocabulary, batch, optimizer in (
        (REDUCED, usual, "adamw"),
        (REDUCED, usual, "muon"),
        (VOCABULARY, long, "adamw"),
    ):
        result = run_ours(vocabulary, batch, 3, train_head=True, optimizer=optimizer)
        cells = f"{vocabulary:,} | {sum(batch.lengths):,} | {optimizer}"
        print(f"| {cells} | {1e3 * result.seconds:.1f} | {result.memory:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vocabularies", type=int, nargs="+", default=[REDUCED, VOCABULARY])
    parser.add_argument("--supervised", type=float, nargs="+", default=[0.5, 0.9])
    arguments = parser.parse_args()
    torch._dynamo.config.recompile_limit = 64
    peak = peak_rate()
    print("The floor is the needed arithmetic at the peak rate. The error is the worst of any gradient")
    print("against float32, then the worst ratio of a gradient's error to that of the faster speculators.\n")
    print("| vocabulary | supervised | step | ms | speed | floor / time | GiB | memory | error | ratio |")
    print("| --- " * 10 + "|", flush=True)
    for vocabulary in arguments.vocabularies:
        torch.compiler.reset()  # else speculators would be compiled for any vocabulary, which is slower
        for supervised in arguments.supervised:
            compare(vocabulary, supervised, peak)
    other_steps()


if __name__ == "__main__":
    main()
