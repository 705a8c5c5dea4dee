"""A small batching server on transformers, for targets that fit on a CPU or one GPU."""
