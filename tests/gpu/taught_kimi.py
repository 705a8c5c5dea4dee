"""A tiny Kimi that has learnt to continue a text. A random one's layers all hold much the same: the token."""

import json
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import DeepseekV3ForCausalLM

from tests.data.tiktoken_tokenizer import IDS
from tests.vllm.tiny_kimi import build_kimi

# Python's own help. In capitals and on one line, each character is a token whose id is its code.
TEXT = " ".join(" ".join(topics.values()).upper().split()).encode("ascii", "ignore")[:150_000]
PROMPT, ANSWER, BATCH = 48, 200, 48
BEFORE = [IDS["<|im_user|>"], *b"user", IDS["<|im_middle|>"]]
BETWEEN = [IDS["<|im_end|>"], IDS["<|im_assistant|>"], *b"assistant", IDS["<|im_middle|>"], IDS["<think>"]]


def all_at_once(experts, states, chosen, weights):
    """The same result as transformers' loop, which waits for the GPU at every expert."""
    shares = weights.new_zeros(len(states), len(experts.down_proj)).scatter(1, chosen, weights)
    gate, up = torch.einsum("th,eih->tei", states, experts.gate_up_proj).chunk(2, dim=-1)
    inner = torch.nn.functional.silu(gate) * up * shares[..., None]
    return torch.einsum("tei,ehi->th", inner, experts.down_proj)


def teach_kimi(device="cuda", steps=600, long_prompt=None):
    """With `long_prompt`, every third step has prompts of that length."""
    config = build_kimi().config
    config.initializer_range = 0.02
    model = DeepseekV3ForCausalLM(config).to(device)
    for layer in model.model.layers[config.first_k_dense_replace :]:
        layer.mlp.experts.forward = partial(all_at_once, layer.mlp.experts)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False
    )
    text, before, between = (torch.tensor(list(each), device=device) for each in (TEXT, BEFORE, BETWEEN))
    for step in range(steps):
        prompt, batch = (long_prompt, 3) if long_prompt and step % 3 == 0 else (PROMPT, BATCH)
        windows = text.unfold(0, prompt + ANSWER, 1)
        prompts, answers = windows[torch.randint(len(windows), (batch,))].split([prompt, ANSWER], dim=1)
        tokens = torch.cat([before.expand(batch, -1), prompts, between.expand(batch, -1), answers], dim=1)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"The tiny Kimi's loss is {loss.item():.2f}.")
    return model.cpu().eval()


def save_prompts(path, count, length=PROMPT, first=0):
    """Adds to the file."""
    starts = range(first, len(TEXT) - length, (len(TEXT) - length) // count)
    with path.open("a") as file:
        file.writelines(json.dumps({"prompt": TEXT[at : at + length].decode()}) + "\n" for at in starts)
    return path
