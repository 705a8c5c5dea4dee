"""Runs inside the CPU build of vLLM, and mends its speculative sampler.

That sampler leaves each token's temperature and top_p unset, so sampled answers are nonsense.
"""

import torch
from vllm.v1.sample import rejection_sampler


def for_each_token(values, cu_num_tokens, num_tokens, replace_from=0, replace_to=0):
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return torch.where(values == replace_from, replace_to, values).repeat_interleave(counts)


rejection_sampler.expand_batch_to_tokens = for_each_token


class Mended:
    """For --worker-extension-cls, which makes a server without our connector import this module."""
