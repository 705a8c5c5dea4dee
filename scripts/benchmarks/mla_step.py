"""An MLA draft's whole training step beside a compiled plain one, at the size of the public Kimi draft.

    python -m scripts.benchmarks.mla_step [--supervised 0.9]

The plain step is the draft's readable modules under torch.compile, with flex attention, autocast and fused
AdamW. Both sides start from the same weights and get the same batch. Without a GPU the shape is small, and
the plain step runs uncompiled with a dense mask.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from eagle3pipe.drafts.eagle3.batch import find_rows
from eagle3pipe.drafts.eagle3.draft import assemble
from eagle3pipe.drafts.eagle3.mla import MlaShape
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.training.step import TrainStep
from scripts.benchmarks.step import (
    DEVICE,
    GPU,
    POSITIONS,
    SETTINGS,
    TOKENS,
    VOCABULARY,
    WIDTH,
    errors,
    make_batch,
    peak_rate,
    release,
    their_inputs,
    timed_autograd,
    timed_step,
)

YARN = {"type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}
PUBLIC = {
    "vocab_size": VOCABULARY,
    "intermediate_size": 18432,
    "num_attention_heads": 64,
    "rope_theta": 50000,
    "rope_scaling": YARN | {"beta_fast": 1, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1},
}
SMALL = {"intermediate_size": 256, "num_attention_heads": 2}
SHAPE = MlaShape.from_config(PUBLIC if GPU else PUBLIC | SMALL, VOCABULARY, WIDTH)


def make_model():
    release()
    torch.manual_seed(0)
    tensors = {
        name: torch.ones(size, device=DEVICE)
        if len(size) == 1
        else torch.randn(size, device=DEVICE).mul_(0.5 * size[1] ** -0.5)
        for name, size in SHAPE.tensors(WIDTH).items()
    }
    embedding, head = torch.randn(2, VOCABULARY, WIDTH, device=DEVICE).mul_(0.02).bfloat16()
    frozen = {"embed_tokens.weight": embedding, "lm_head.weight": head}
    model = assemble(SHAPE, tensors | frozen, TOKENS).requires_grad_()
    model.target_norm = torch.ones(WIDTH, device=DEVICE)
    model.target_head = head if GPU else head.float()
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model if GPU else model.float()


def masks_of(documents):
    """For each draft position: its document so far at the first one, and only itself at the later ones."""
    tokens = len(documents)

    def seen(_batch, _head, query, key):
        earlier = (key <= query) & (documents[query] == documents[key % tokens])
        return earlier | (key % tokens == query)

    create = create_block_mask if GPU else create_mask
    return [create(seen, None, None, tokens, tokens * (k + 1), device=DEVICE) for k in range(POSITIONS)]


def attend(query, key, value, mask, scale):
    if GPU:
        return flex_attention(query, key, value, block_mask=mask, scale=scale)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def plain_loss(model, inputs, masks):
    """On all tokens, as the other trainers do. The target's distribution is computed once."""
    layer, ids, documents = model.layers[0], inputs["input_ids"], inputs["document_ids"]
    last = F.rms_norm(
        inputs["verifier_last_hidden_states"].float(), (WIDTH,), model.target_norm, SHAPE.norm_eps
    )
    taught = F.linear(last, model.target_head).float().log_softmax(-1)
    hidden, keys, values, total = model.fc(inputs["hidden_states"]).float(), [], [], 0
    for k, mask in enumerate(masks):
        embedded = model.embed_tokens(F.pad(ids[k:], (0, k))).float()
        joined = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(hidden)], -1)
        query, key, value = (
            each.transpose(0, 1) for each in layer.self_attn.project(joined, inputs["position_ids"] + k)
        )
        keys.append(key)
        values.append(value)
        mixed = attend(query, torch.cat(keys, 2), torch.cat(values, 2), mask, layer.self_attn.scaling)
        hidden = hidden + layer.self_attn.o_proj(mixed[0].transpose(0, 1).flatten(1))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        drafted = model.lm_head(model.norm(hidden)).float().log_softmax(-1)
        end = len(ids) - k
        losses = F.kl_div(drafted[:end], taught[k:], reduction="none", log_target=True).sum(-1)
        scored = inputs["loss_mask"][k:] & (documents[k:] == documents[:end])
        total = total + (losses * scored).sum() / scored.sum()
    return total


def run_plain(batch):
    model = make_model()
    inputs = {name: each[0] for name, each in their_inputs(batch, model.lm_head.weight.dtype).items()}
    loss = partial(
        torch.compile(plain_loss, disable=not GPU), model, inputs, masks_of(inputs["document_ids"])
    )
    return timed_autograd(model, loss)


def make_step(**settings):
    return TrainStep(make_model(), StepSettings(**SETTINGS | settings))


def needed_flops(batch):
    """Of the products that no equal step can leave out."""
    rows = find_rows(batch, POSITIONS)
    tokens, count = len(batch.input_ids), len(rows.at)
    first_q, first_kv = WIDTH * SHAPE.q_lora_rank, WIDTH * (SHAPE.kv_lora_rank + SHAPE.qk_rope_head_dim)
    queries = first_q + SHAPE.q_lora_rank * SHAPE.heads * SHAPE.key_dim
    keys = first_kv + SHAPE.kv_lora_rank * SHAPE.heads * (SHAPE.qk_nope_head_dim + SHAPE.v_head_dim)
    rest = WIDTH * (SHAPE.heads * SHAPE.v_head_dim + 3 * SHAPE.mlp_size)
    frozen_input = tokens * (3 * WIDTH * WIDTH + first_kv) + count * first_q
    layer = POSITIONS * count * (queries + keys + rest) + (tokens - count) * keys
    pairs = int((rows.at - rows.start + 1).sum())
    attention = POSITIONS * SHAPE.heads * (SHAPE.key_dim + SHAPE.v_head_dim) * pairs
    head = (1 + 2 * POSITIONS) * count * WIDTH * VOCABULARY
    return 2 * (2 * frozen_input + 3 * (layer + attention) + head)


def long_sample():
    """The most that a rank of the Kimi fine-tune gets at once. Alone, it holds the whole optimizer too."""
    batch = make_batch(1, [4 * TOKENS])
    result = timed_step(make_step(optimizer="muon", ttt_steps=4), batch, 2)
    print(
        f"\nOne sample of {4 * TOKENS:,} tokens, all supervised, with Muon and 4 positions: "
        f"{1e3 * result.seconds:.0f} ms, {result.memory:.1f} GiB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--supervised", type=float, default=0.9)
    batch = make_batch(parser.parse_args().supervised)
    peak = peak_rate()
    print("The floor is the needed arithmetic at the peak rate. The difference is the largest of any")
    print("tensor's gradient from the plain step's.\n")
    print("| step | ms | speed | floor / time | GiB | difference |\n" + "| --- " * 6 + "|", flush=True)
    plain, floor = run_plain(batch), needed_flops(batch) / peak
    results = {"plain, compiled": plain, "ours": timed_step(make_step(), batch)}
    if GPU and torch.cuda.get_device_capability() >= (8, 9):
        results["ours, FP8"] = timed_step(make_step(fp8=True), batch)
    for name, result in results.items():
        print(
            f"| {name} | {1e3 * result.seconds:.1f} | {plain.seconds / result.seconds:.2f}x "
            f"| {floor / result.seconds:.0%} | {result.memory:.1f} "
            f"| {max(errors(result, plain.gradients).values()):.1e} |"
        )
    long_sample()


if __name__ == "__main__":
    main()
