"""Tiny real models and data, made without a network."""

import json
import random
from functools import cache
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public files in ../shared are absent")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "blue", "cat", "dog", "sun", "moon", "tree", "fish", "one", "two", "runs", "sees"]


def save_tokenizer(folder, template=CHATML):
    """A byte-level tokenizer of 259 tokens; ids 0 to 2 are the special ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_llama(folder, seed=0, model_type="llama", **more):
    """A random Llama of 8 layers and width 64, whose final norm is not the identity."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        model_type,
        vocab_size=272,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=4096,
        initializer_range=0.1,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=2,
        **more,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.model.norm.weight.data.uniform_(0.2, 2.0)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@cache
def _loaded(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def reference_states(folder, token_ids, layer_ids):
    """By transformers alone: the states [T, layers, H], and the best token after each position."""
    import torch

    model, before_norm = _loaded(folder), []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0])):
        output = model(torch.tensor([token_ids]), output_hidden_states=True)
    states = [*output.hidden_states[:-1], *before_norm]
    return torch.stack([states[each][0] for each in layer_ids], 1), output.logits[0].argmax(-1).tolist()


def save_conversations(path, count, seed=0):
    """Distinct one-turn conversations; a larger count extends a smaller one."""
    rng = random.Random(seed)
    with path.open("w") as file:
        for number in range(count):
            prompt, answer = (" ".join(rng.choices(WORDS, k=rng.randint(2, 6))) for _ in range(2))
            turns = [
                {"role": "user", "content": f"{number} {prompt}"},
                {"role": "assistant", "content": answer},
            ]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path
