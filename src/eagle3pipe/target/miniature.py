"""The target's own architecture, small and with random weights: to try out what its code does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

VOCABULARY = 64
_INNER_SIZE = 32
WINDOW = 8
# Beyond these numbers of tokens, a model attends or rotates in another way.
_LENGTHS = (
    "sliding_window",
    "sliding_window_size",
    "attention_chunk_size",
    "original_max_position_embeddings",
)


@contextmanager
def quietly() -> Iterator[None]:
    """Run seeded and without gradients, and mute transformers: its remarks would seem to be on the target."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(before)


def decoder_of(model: Any) -> Any:
    """The module that holds the layers and the final norm."""
    for module in model.get_decoder().modules():
        if hasattr(module, "layers") and hasattr(module, "norm"):
            return module
    raise TypeError(f"{type(model).__name__} has no `layers` that end in a `norm`, as a Llama has")


def miniature(config: Any, trust_remote_code: bool, length: int | None) -> Any:
    """A tiny model on the CPU in float32, with the target's width and every kind of layer that it has.

    Lengths that a sequence of `length` tokens would outgrow are made so short that any does.
    Without a `length` it has no layers at all, which leaves the way from the last state to the logits.
    """
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        small = _smaller(key, value, length or 0)
        if small != value:
            setattr(text, key, small)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
        )
    decoder = decoder_of(model)
    types = getattr(text, "layer_types", None) or [None] * len(decoder.layers)
    kinds = [(kind, list(layer.state_dict())) for kind, layer in zip(types, decoder.layers, strict=False)]
    needed = 1 + max(map(kinds.index, kinds)) if length else 0  # up to the first layer of the last kind
    decoder.layers = decoder.layers[:needed]
    model.to_empty(device="cpu").initialize_weights()
    for parameter in model.parameters():  # a gate or a bias that starts at zero would hide what it does
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.eval()


def _smaller(key: str, value: Any, length: int) -> Any:
    if key == "rope_parameters" and value:
        return {name: _smaller(name, each, length) for name, each in value.items()}
    if type(value) is not int or value <= 0:
        return value
    if key.startswith("vocab_size"):
        return VOCABULARY
    if key == "pad_token_id":
        return 0
    if "intermediate_size" in key:
        return _INNER_SIZE
    return WINDOW if key in _LENGTHS and value < length else value
