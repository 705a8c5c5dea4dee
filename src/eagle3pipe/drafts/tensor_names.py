"""The tensors that every kind of draft has, under these names."""

EMBEDDING, FINAL_NORM, HEAD = "embed_tokens.weight", "norm.weight", "lm_head.weight"
OFFSETS, CHOSEN = "d2t", "t2d"  # the vocabulary's maps, unless it is the target's whole
_NEVER_READ = ("verifier_", "rotary_emb", "mask_hidden")


def our_name(stored: str) -> str | None:
    """Our name for a tensor of a stored draft. None if no server reads it."""
    name = stored.removeprefix("model.").replace("midlayer.", "layers.0.")
    return None if any(part in name for part in _NEVER_READ) else name
