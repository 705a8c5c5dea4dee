"""The tensors that every kind of draft has, under these names."""

EMBEDDING, FINAL_NORM, HEAD = "embed_tokens.weight", "norm.weight", "lm_head.weight"
OFFSETS, CHOSEN = "d2t", "t2d"  # the vocabulary's maps, unless it is the target's whole
