"""Does the check of a server's answers tell the target from other models, and let its quantizations pass?

    python -m scripts.benchmarks.authorship [--prompts 16] [--tokens 48]

Each writer answers the general prompts, greedily and sampled. The target, SmolLM2-135M-Instruct, then
prefills the answers, and the pipeline's own code judges them. It takes a few minutes on a CPU.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from eagle3pipe.engine.logits import Shortfall
from eagle3pipe.extraction.authorship import SAMPLES, TOKENS_EACH

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = {
    "its base model": "HuggingFaceTB/SmolLM2-135M",
    "a larger sibling": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
SAMPLINGS = [(0.0, 1.0), (1.0, 0.95)]


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def quantized(bits: str) -> Any:
    """Every matrix of the layers is rounded to the nearest, without calibration, in groups of 32."""
    model = load(TARGET)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            groups = module.weight.data.view(-1, 32)
            scale = groups.abs().amax(1, keepdim=True) / (448 if bits == "FP8" else 7.5)
            scaled = groups / scale
            rounded = scaled.to(torch.float8_e4m3fn).float() if bits == "FP8" else scaled.round().clamp(-8, 7)
            groups.copy_(rounded * scale)
    return model


def writers(target: Any) -> Iterator[tuple[str, Any]]:
    yield "the target", target
    for bits in ("FP8", "INT4"):
        yield f"the target in {bits}", quantized(bits)
    for label, name in OTHERS.items():
        yield label, load(name)


@torch.no_grad()
def shortfall(
    target: Any, writer: Any, prompts: Any, tokens: int, end: int, sampling: tuple[float, float]
) -> Shortfall:
    temperature, top_p = sampling
    options = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    ids = writer.generate(
        **prompts,
        max_new_tokens=tokens,
        eos_token_id=end,
        pad_token_id=end,
        do_sample=bool(temperature),
        **options,
    )
    length = prompts["input_ids"].shape[1]
    answers = ids[:, length:]
    mask = torch.cat([prompts["attention_mask"], torch.ones_like(answers)], dim=1)
    states = target.model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    ends = (answers == end).int()
    written = ends.cumsum(1) == ends  # up to and with the first end
    normed = states.last_hidden_state[:, length - 1 : -1][written]
    return Shortfall.of(normed, target.lm_head.weight, answers[written], temperature, top_p)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokenizer, target = AutoTokenizer.from_pretrained(TARGET, padding_side="left"), load(TARGET)
    lines = files("eagle3pipe.data").joinpath("prompts.jsonl").read_text().splitlines()[: options.prompts]
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    for label, writer in writers(target):
        for sampling in SAMPLINGS:
            found = shortfall(target, writer, prompts, options.tokens, tokenizer.eos_token_id, sampling)
            limit = replace(found, tokens=SAMPLES * TOKENS_EACH).limit()
            print(
                f"{label}, at temperature {sampling[0]:g}: {found.mean:.3f} nats over {found.tokens} tokens; "
                f"the limit is {found.limit():.3f}, and {limit:.3f} for as many as a run checks",
                flush=True,
            )


if __name__ == "__main__":
    main()
